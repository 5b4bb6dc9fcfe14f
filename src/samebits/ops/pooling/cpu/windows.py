"""The CPU's backward of resizing, average pooling and padding: a resampling by the transposed weights."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

import torch
from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.native import native
from samebits.ops._core.reference.order import accumulator
from samebits.ops.pooling.cpu.resample import resample
from samebits.ops.pooling.reference import windows as reference
from samebits.ops.pooling.reference.windows import Axis, Kind
from samebits.runtime.plans.sizes import needs_python


@cpu_kernel_for(reference.adjoint)
def adjoint(grad: Tensor, kind: Kind, axes: Sequence[Axis]) -> Tensor:
    needs_python("a stored table of weights")
    dtype, wide = grad.dtype, accumulator(grad.dtype)
    for dim, axis in enumerate(axes, 1):
        before, after = grad.shape[:dim], grad.shape[dim + 1 :]
        lines = grad.view(prod(before), axis.outputs, prod(after))
        out = grad.new_empty(prod(before), axis.size, prod(after), dtype=dtype if dim == len(axes) else wide)
        if kind == "reflect":
            native(_unfold_mirrors, out, lines, axis)
        else:
            resample(out, lines, *native(_transposed, kind, axis, wide))
        grad = out.view(*before, axis.size, *after)
    return grad


def _unfold_mirrors(out: Tensor, lines: Tensor, axis: Axis) -> None:
    """Output j lies at `j - before`: in the mirror image before the input, in the input, or in the image after."""
    total, last = out.new_zeros(out.shape, dtype=accumulator(out.dtype)), axis.size - 1
    for low, high, mirror in ((-last, 0, 0), (0, axis.size, None), (axis.size, 2 * last + 1, 2 * last)):
        start, end = max(low, -axis.before), min(high, axis.outputs - axis.before)
        if start < end:
            part = lines[:, start + axis.before : end + axis.before]
            first = start if mirror is None else mirror - end + 1
            total[:, first : first + end - start] += part if mirror is None else part.flip(1)
    out.copy_(total)


@lru_cache(maxsize=64)
def _transposed(kind: Kind, axis: Axis, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """For each input, the first output that read it, how many did, and with what weights. Windows never move back."""
    first, count, weights = reference.windows(kind, axis, dtype)
    i = torch.arange(axis.size, device="cpu")
    start, end = (torch.searchsorted(bounds, i, right=True) for bounds in (first + count, first.contiguous()))
    readers = (start[:, None] + torch.arange(max(int((end - start).max()), 1), device="cpu")).clamp(max=len(first) - 1)
    return (
        start,
        end - start,
        weights[readers, (i[:, None] - first[readers]).clamp(0, weights.size(1) - 1)].contiguous(),
    )
