"""Launches the CPU's backward of max pooling."""

from collections.abc import Sequence
from math import prod

from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.native import native
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.reference.terms import in_range
from samebits.ops._core.sizes import blocks
from samebits.ops.pooling.reference import maxima as reference
from samebits.ops.pooling.reference.maxima import Placing
from samebits.ops.pooling.reference.windows import Axis

_to_winners = CpuKernel(__file__, "to_winners")
_PROGRAM_TERMS, _CHANNELS = 1 << 13, 64


@cpu_kernel_for(reference.to_winners)
def to_winners(grad: Tensor, winners: Tensor, placing: Placing, axes: Sequence[Axis], reach: Sequence[int]) -> Tensor:
    outer, size, inner = grad.size(0), prod(axis.size for axis in axes), grad.size(-1)
    if placing != "sliding":
        native(in_range, winners, size, False)
    out = grad.new_zeros(outer, size, inner, dtype=accumulator(grad.dtype))
    step = blocks(_PROGRAM_TERMS * outer, grad.numel())
    numbers = [number for axis in (*[Axis(1, 1)] * (3 - len(axes)), *axes) for number in axis[:5]]
    _to_winners(
        blocks(outer, step) * blocks(inner, _CHANNELS), out, grad, winners, outer, step, inner, _CHANNELS,
        placing == "sliding", *numbers,
    )  # fmt: skip
    return out.to(grad.dtype)
