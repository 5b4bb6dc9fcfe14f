"""Divides a product of chains among programs. The division moves no bit."""

from collections.abc import Sequence

from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.sizes import blocks, float_bits
from samebits.ops.matmul.operands import batch_of, broadcast_strides, steps_of
from samebits.ops.matmul.reference import chains as reference
from samebits.ops.matmul.reference.chains import GROUP

_chained = CpuKernel(__file__, "chained")
_streamed = CpuKernel(__file__, "streamed")
add_parts = CpuKernel(__file__, "add_parts")

# As in the C file.
_TILE_ROWS, _PANEL, _MOST_ROWS, _MOST_COLUMNS = 6, 64, 192, 384
# Larger blocks copy less, and smaller ones keep more threads busy.
_ENOUGH_PROGRAMS = 12
_MOST_APART = 16 << 20
# A few rows stream a right factor that is too large for the cache, in runs of this many columns.
_STREAMED_ROWS, _STREAMED_COLUMNS, _LEAST_STREAMED = 4, 1024, 1 << 18


@cpu_kernel_for(reference.product)
def product(out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None, beta: float, alpha: float) -> None:
    a, b, addend, strides = arranged(a, b, addend)
    (rows, inner), columns, wide = a.shape[-2:], b.size(-1), accumulator(a.dtype)
    few, groups = blocks(rows, _MOST_ROWS) * blocks(columns, _MOST_COLUMNS) < _ENOUGH_PROGRAMS, blocks(inner, GROUP)
    streams = rows <= _STREAMED_ROWS and b.stride(-1) == 1 and b.numel() >= _LEAST_STREAMED
    if a.dim() == 3 or not (streams or (groups > 3 and few and groups * out.numel() * wide.itemsize <= _MOST_APART)):
        return multiply(out, a, b, addend, strides, beta, alpha)
    parts = a.new_empty((groups, rows, columns), dtype=wide)
    if streams:
        programs = groups * blocks(columns, _STREAMED_COLUMNS)
        _streamed(programs, parts, a, b, rows, columns, inner, _STREAMED_COLUMNS, *a.stride(), b.stride(0))
    else:
        multiply(parts, a, b, None, (0, 0, 0), 1, 1, apart=True)
    return add_parts(rows, out, parts, addend, groups, rows, columns, *strides[1:], float_bits(beta), float_bits(alpha))


def arranged(a: Tensor, b: Tensor, addend: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None, Sequence[int]]:
    """The operands as the kernels take them, and the addend's strides along the result's matrices, rows and columns."""
    if addend is not None and broadcast_strides(addend)[2] > 1:
        addend = addend.contiguous()
    batch, row, column = broadcast_strides(addend)
    if b.size(-1) == 1 and row <= 1:
        # One column lies in memory as one row does, and a row fills the vectors.
        return b.mT, a.mT, addend, (batch, 0, row)
    return a, b, addend, (batch, row, column)


def multiply(
    out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None, strides: Sequence[int], beta: float, alpha: float,
    a_lines: Tensor | None = None, b_lines: Tensor | None = None, *, apart: bool = False,
) -> None:  # fmt: skip
    """If `apart`, `out` takes each group's product. Given the lines of slices, only what they leave to a chain."""
    (a, a_row, a_term), (b, b_column, b_term) = steps_of(a), steps_of(b.mT)
    (count, a_batch), b_batch, (rows, inner), columns = batch_of(a), batch_of(b)[1], a.shape[-2:], b.size(-2)
    span, skip = inner, 0
    if apart:
        count, span, skip, a_batch, b_batch = blocks(inner, GROUP), GROUP, GROUP, GROUP * a_term, GROUP * b_term

    down, across = blocks(rows, _MOST_ROWS), blocks(columns, _MOST_COLUMNS)
    if rows < 2 * _TILE_ROWS:
        # Memory sets the pace, and is quickest read in long runs.
        across = blocks(columns, _PANEL) if b_term == 1 else across
    elif count * down * across < _ENOUGH_PROGRAMS:
        down, across = blocks(rows, _MOST_ROWS // 2), blocks(columns, _MOST_COLUMNS // 2)
    height, width = _TILE_ROWS * blocks(rows, _TILE_ROWS * down), _PANEL * blocks(columns, _PANEL * across)
    _chained(
        count * blocks(rows, height) * blocks(columns, width), out, a, b, addend, a_lines, b_lines,
        rows, columns, inner, span, skip, a.dim() - 2, height, width,
        a_batch, a_row, a_term, b_batch, b_column, b_term, 0 if a_lines is None else a_lines.size(1),
        *strides, float_bits(beta), float_bits(alpha),
    )  # fmt: skip
