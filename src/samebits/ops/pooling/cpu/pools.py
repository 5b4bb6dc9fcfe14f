"""Launches the CPU's pooling."""

from collections.abc import Sequence
from math import prod

from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.sizes import blocks
from samebits.ops.pooling.reference import pools as reference
from samebits.ops.pooling.reference.pools import Pooling, Window

_pool = CpuKernel(__file__, "pool")
_PROGRAM_TERMS = 1 << 15


@cpu_kernel_for(reference.pool)
def pool(
    out: Tensor, winners: Tensor | None, x: Tensor,
    how: Pooling, adaptive: bool, windows: Sequence[Window], divisor: int,
) -> None:  # fmt: skip
    line = out.size(-2) * out.size(-1)
    lines, step = out.numel() // line, blocks(_PROGRAM_TERMS, line * prod(window.taps for window in windows))
    _pool(
        blocks(lines, step), out, winners, x, lines, step, out.size(-1), adaptive, how == "padded_average",
        divisor if how == "scaled" else 0, *reference.numbers(windows),
    )  # fmt: skip
