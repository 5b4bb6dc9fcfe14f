"""`nn.init.trunc_normal_` across hardware. PyTorch's method differs between releases, and calls the C library's erf."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from samebits.runtime import level
from samebits.runtime.level import Level

# Draws candidates, and says which of them are rejected.
_Propose = Callable[[], tuple[Tensor, Tensor]]


def trunc_normal_(
    original: Callable[..., Any], /, tensor: Tensor, mean: float, std: float, a: float, b: float,
    generator: Generator | None = None,
) -> Any:  # fmt: skip
    sound = std > 0 and a <= b and all(math.isfinite(x) for x in (mean, std, max(a, 0), min(b, 0)))
    if level.current < Level.HARDWARE or not (sound and tensor.is_floating_point()):
        return original(tensor, mean, std, a, b, generator=generator)
    if tensor.is_meta:
        return tensor
    with torch.no_grad():
        new = partial(torch.empty_like, tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
        propose = _proposal(new, float(mean), float(std), float(a), float(b), generator)
        result, waiting = propose()
        while waiting.any():
            candidates, rejected = propose()
            result, waiting = torch.where(waiting, candidates, result), waiting & rejected
        return tensor.copy_(result)


def _proposal(
    new: Callable[[], Tensor], mean: float, std: float, a: float, b: float, generator: Generator | None
) -> _Propose:
    """Robert, "Simulation of truncated normal variables" (1995). Each way keeps at least a fifth of its candidates."""
    near, width = max((a - mean) / std, (mean - b) / std, 0), (b - a) / std

    def normal() -> tuple[Tensor, Tensor]:
        x = new().normal_(mean, std, generator=generator)
        return x, (x < a) | (x > b)

    def uniform() -> tuple[Tensor, Tensor]:
        x = new().uniform_(a, b, generator=generator)
        beyond = (x - min(max(mean, a), b)).abs() / std
        return x, new().exponential_(generator=generator) < beyond * (beyond / 2 + near)

    def exponential() -> tuple[Tensor, Tensor]:
        rate = (near + math.sqrt(near * near + 4)) / 2
        beyond = new().exponential_(rate, generator=generator)
        off = beyond - 1 / rate
        rejected = (beyond > width) | (new().exponential_(generator=generator) < off * off / 2)
        return (beyond * std + a if a > mean else b - beyond * std).clamp(a, b), rejected

    return uniform if width * max(near, 1) < 1 else normal if near < 0.5 else exponential
