"""Evenly spaced numbers, computed in float64. PyTorch checks the arguments and sizes the result."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.elementary import powers
from samebits.ops._core.elementary.terms import Term, where
from samebits.ops._core.elementwise import apply
from samebits.ops._core.native import native
from samebits.ops._core.registry import Served
from samebits.ops.pointwise.hardware.declaring import everywhere, is_float

_range = partial(everywhere, name="range", all_forms=False, planned=False)


def _spaced(place: Term, start: Term, end: Term, step: Term, middle: Term, last: Term) -> Term:
    """From the middle on it counts back from the end, which is then exact."""
    return where(place < middle, start + step * place, end - step * (last - place))


def _places(out: Tensor) -> Tensor:
    return native(torch.arange, out.numel(), device=out.device).view(out.shape)


@_range("arange.start_out", only_if=lambda *_, out: is_float(out), given={"op": torch.ops.aten.arange.start_out})
@_range("range.out", only_if=lambda *_, out: is_float(out), given={"op": torch.ops.aten.range.out})
def arange(start: Any, end: Any, step: Any = 1, *, op: Any, out: Tensor) -> Served:
    native(op, start, end, step, out=out)
    if out.dtype not in FLOATS:
        return None
    return apply(_spaced, _places(out), start, end, step, math.inf, 0, wide=True, out=out), "formula"


def _evenly(start: Any, end: Any, steps: int, out: Tensor) -> Tensor:
    """PyTorch cuts the ends to whole numbers for a result of integers."""
    start, end = (start, end) if is_float(out) else (int(start), int(end))
    step, middle = ((end - start) / (steps - 1), steps // 2) if steps > 1 else (0, 1)
    return apply(_spaced, _places(out), start, end, step, middle, steps - 1, dtype=torch.float64)  # type: ignore[no-any-return]


@_range("linspace.out")
def linspace(start: Any, end: Any, steps: int, *, out: Tensor) -> Served:
    if out.is_complex() or isinstance(start + end, complex):
        return None
    native(torch.ops.aten.linspace.out, start, end, steps, out=out)
    return out.copy_(_evenly(start, end, steps, out)), "formula"


@_range("logspace.out")
def logspace(start: Any, end: Any, steps: int, base: float = 10, *, out: Tensor) -> Served:
    if out.is_complex() or isinstance(start + end, complex):
        return None
    native(torch.ops.aten.logspace.out, start, end, steps, base, out=out)
    return out.copy_(apply(powers.power, base, _evenly(start, end, steps, out))), "formula"
