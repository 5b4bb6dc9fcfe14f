"""The continuous distributions. `rand`, `randn` and their kin end in these."""

import functools
import math

import torch
from torch import Generator, Tensor

from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.elementary.terms import Formula
from samebits.ops._core.native import native
from samebits.ops._core.registry import Served, implements
from samebits.ops._core.results import fits, resized
from samebits.ops.random import drawing, formulas
from samebits.ops.random.drawing import RANDOM, fillable, suits
from samebits.ops.random.keys import draw_key


def _filled(out: Tensor, generator: Generator | None, formula: Formula, *parameters: Tensor | float) -> Served:
    if out.dtype not in FLOATS or not fillable(out, generator):
        return None
    if out.numel():
        drawing.fill(out, draw_key(out.device, generator), formula, *parameters)
    return out, "philox"


def _as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x) if x.is_complex() else x


@functools.lru_cache(256)
def _ends(low: float, high: float, dtype: torch.dtype) -> tuple[float, float]:
    """The least and the greatest number of this dtype in [low, high), or else the nearest to `low`."""
    ends = torch.tensor([low, high], dtype=torch.float64, device="cpu")
    ends = ends if dtype == torch.float64 else ends.float().to(dtype)
    inward = torch.nextafter(ends, ends.new_tensor([math.inf, -math.inf])).tolist()
    nearest = ends[0].item()
    # The upper end is left out however it was rounded.
    least, most = inward[0] if nearest < low else nearest, inward[1]
    return (least, most) if least <= most else (nearest, nearest)


@implements("uniform_", **RANDOM)
def uniform_(x: Tensor, low: float = 0.0, high: float = 1.0, *, generator: Generator | None = None) -> Served:
    real = _as_real(x)
    if real.dtype not in FLOATS or not (low <= high and max(-low, high, high - low) <= torch.finfo(real.dtype).max):
        return None
    ends = native(_ends, low + 0.0, high, real.dtype)
    return _filled(real, generator, formulas.uniform, low, high - low, *ends) and (x, "philox")


@implements("normal_", **RANDOM)
def normal_(x: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None) -> Served:
    if not std >= 0:
        return None
    std = std / math.sqrt(2) if x.is_complex() else std
    return _filled(_as_real(x), generator, formulas.normal, mean, std) and (x, "philox")


@implements("normal.Tensor_float", **RANDOM)
@implements("normal.float_Tensor", **RANDOM)
@implements("normal.Tensor_Tensor", **RANDOM)
def normal(mean: Tensor | float, std: Tensor | float = 1.0, *, generator: Generator | None = None) -> Served:
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    like = tensors[0]
    if any(x.device != like.device and (x.dim() or not x.is_cpu) for x in tensors):
        return None
    if isinstance(std, Tensor):
        if std.is_complex():
            return None
        torch._assert_async((std >= 0).all(), "normal expects all elements of std >= 0.0")
    elif not std >= 0:
        return None
    out = like.new_empty(torch.broadcast_shapes(*(x.shape for x in tensors)))
    if out.is_complex():
        return normal_(out, generator=generator) and (out * std + mean, "philox")
    return _filled(out, generator, formulas.normal, mean, std)


@implements("log_normal_", **RANDOM)
def log_normal_(x: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None) -> Served:
    return _filled(x, generator, formulas.log_normal, mean, std) if std > 0 else None


@implements("exponential_", **RANDOM)
def exponential_(x: Tensor, rate: float = 1.0, *, generator: Generator | None = None) -> Served:
    # Programs take its logarithm, or divide by it. Only float16 would round a draw to 0.
    least = 1 / 2**24 if x.dtype == torch.float16 and rate < math.inf else 0.0
    return _filled(x, generator, formulas.exponential, rate, least) if rate > 0 else None


@implements("cauchy_", **RANDOM)
def cauchy_(x: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Generator | None = None) -> Served:
    return _filled(x, generator, formulas.cauchy, median, sigma) if sigma > 0 else None


def _gammas(alpha: Tensor, generator: Generator | None, dtype: torch.dtype) -> Tensor:
    """In float64, and no smaller than the dtype's least normal number."""
    drawn = drawing.by_rejection(draw_key(alpha.device, generator), formulas.gamma, alpha)
    return drawn.masked_fill_(drawn < torch.finfo(dtype).tiny, torch.finfo(dtype).tiny)


@implements("_standard_gamma", **RANDOM)
def standard_gamma(alpha: Tensor, generator: Generator | None = None) -> Served:
    if alpha.dtype not in FLOATS or not suits(generator, alpha):
        return None
    return drawing.rounded(_gammas(alpha, generator, alpha.dtype), alpha.dtype), "philox"


@implements("_sample_dirichlet", **RANDOM)
def sample_dirichlet(alpha: Tensor, generator: Generator | None = None) -> Served:
    if alpha.dtype not in FLOATS or not suits(generator, alpha):
        return None
    gammas, info = _gammas(alpha, generator, torch.float64), torch.finfo(alpha.dtype)
    shares = native(lambda total: (gammas / total).clamp(info.tiny, 1 - info.eps / 2), gammas.sum(-1, keepdim=True))
    return drawing.rounded(shares, alpha.dtype), "philox"


@implements("rrelu_with_noise", **RANDOM, all_forms=False)
@implements("rrelu_with_noise.out", **RANDOM, all_forms=False)
@implements("rrelu_with_noise_", **RANDOM, all_forms=False, given={"in_place": True})
def rrelu(
    x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False,
    generator: Generator | None = None, *, out: Tensor | None = None, in_place: bool = False,
) -> Served:  # fmt: skip
    out = x if in_place else out
    if x.dtype not in FLOATS or not (fits(noise, x) and noise.shape == x.shape and (out is None or fits(out, x))):
        return None
    if training and not _filled(noise, generator, formulas.slope, x, lower, upper):
        return None
    result = x * noise if training else torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
    return result.contiguous() if out is None else resized(out, x.shape).copy_(result), "philox"
