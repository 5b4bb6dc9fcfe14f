"""Ops whose derivatives changed between releases of PyTorch, written in ops whose derivatives did not.

Before 2.14, `clamp` passed the whole gradient at a bound, and `fmax` gave a tie to its first operand.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.elementary import pairs
from samebits.ops._core.registry import Served
from samebits.ops.pointwise.hardware.declaring import everywhere, is_complex


def _is_differentiated(*args: Any, **_: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args)


def _in_float64(x: Tensor) -> bool:
    return x.dtype == torch.float64 and _is_differentiated(x)


_derivative = partial(everywhere, name="derivative", composite=True, only_if=_is_differentiated, planned=False)


def _placed(result: Tensor, x: Tensor, in_place: bool) -> Served:
    if in_place and (result.shape != x.shape or not torch.can_cast(result.dtype, x.dtype)):
        return None
    return x.copy_(result) if in_place else result, "composed"


@_derivative("clamp")
@_derivative("clamp_min")
@_derivative("clamp_", given={"in_place": True})
@_derivative("clamp_min_", given={"in_place": True})
def clamp(x: Tensor, low: Any = None, high: Any = None, *, in_place: bool = False) -> Served:
    value = torch.clamp(x.detach(), low, high)
    inside = x < high if low is None else x > low if high is None else (x > low) & (x < high)
    return _placed(torch.where(inside, x, value), x, in_place)


@_derivative("clamp_max")
@_derivative("clamp_max_", given={"in_place": True})
def clamp_max(x: Tensor, high: Any, *, in_place: bool = False) -> Served:
    return clamp(x, None, high, in_place=in_place)


@_derivative("clamp.Tensor")
@_derivative("clamp_min.Tensor")
@_derivative("clamp_.Tensor", given={"in_place": True})
@_derivative("clamp_min_.Tensor", given={"in_place": True})
def between(x: Tensor, low: Tensor | None = None, high: Tensor | None = None, *, in_place: bool = False) -> Served:
    if low is None and high is None:
        return None
    result = x.clone() if in_place else x
    result = result if low is None else torch.maximum(result, low)
    return _placed(result if high is None else torch.minimum(result, high), x, in_place)


@_derivative("clamp_max.Tensor")
@_derivative("clamp_max_.Tensor", given={"in_place": True})
def below(x: Tensor, high: Tensor, *, in_place: bool = False) -> Served:
    return between(x, None, high, in_place=in_place)


@_derivative("fmax", given={"pick": torch.maximum})
@_derivative("fmin", given={"pick": torch.minimum})
def of_numbers(a: Tensor, b: Tensor, *, pick: Any) -> Served:
    return torch.where(b.isnan(), a, torch.where(a.isnan(), b, pick(a, b))), "composed"


@_derivative("pow.Scalar")
def power_of_number(base: Any, exponent: Tensor) -> Served:
    """PyTorch's derivative takes the base's logarithm from the C library."""
    if is_complex(base) or is_complex(exponent):
        return None
    real = torch.float64 if exponent.dtype == torch.float64 else torch.float32
    return torch.pow(exponent.new_full((), base, dtype=real), exponent).to(exponent.dtype), "composed"


def _with_value(value: Tensor, like: Tensor) -> Tensor:
    """`value`, with the derivatives of `like`, which is next to it."""
    return torch.where(like.isfinite(), value - (like.detach() - like), like)


@_derivative("log10", only_if=_in_float64)
@_derivative("log10_", only_if=_in_float64, given={"in_place": True})
def log10(x: Tensor, *, in_place: bool = False) -> Served:
    """The constant in its derivative changed in the last place."""
    return _placed(_with_value(x.detach().log10(), x.clone().log() / float(pairs.LN10)), x, in_place)
