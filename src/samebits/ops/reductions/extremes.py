"""Least and greatest elements across hardware. Each takes ATen's arguments.

PyTorch finds the same number everywhere, but which zero it returns depends on the layout and the device. Here -0 is
less than +0. An op that also returns a place takes the element at that place, and needs no such rule.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.dtypes import BITS, FLOATS
from samebits.ops._core.native import native
from samebits.ops._core.registry import Served, implements
from samebits.ops.reductions.rows import HARDWARE


def _has_signed_zeros(x: Tensor, *_: object, **__: object) -> bool:
    return x.dtype in FLOATS and x.numel() > 0


_OURS: dict[str, Any] = {"name": "amax", "only_if": _has_signed_zeros, "planned": False, **HARDWARE}


def _signed(pick: Callable[..., Tensor], x: Tensor, dims: Sequence[int], keepdim: bool) -> Tensor:
    """Among integers with the same bits, the extreme has the right sign."""
    return pick(x, dims, keepdim).copysign_(pick(x.view(BITS[x.element_size()]), dims, keepdim).view(x.dtype))


@implements("amax", given={"pick": torch.amax}, **_OURS)
@implements("max", given={"pick": torch.amax}, **_OURS)
@implements("amin", given={"pick": torch.amin}, **_OURS)
@implements("min", given={"pick": torch.amin}, **_OURS)
def extreme(x: Tensor, dims: Sequence[int] = (), keepdim: bool = False, *, pick: Callable[..., Tensor]) -> Served:
    return native(_signed, pick, x, dims, keepdim), "signed"


@implements("aminmax", **_OURS)
def both(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Served:
    dims = () if dim is None else (dim,)
    return tuple(native(_signed, pick, x, dims, keepdim) for pick in (torch.amin, torch.amax)), "signed"
