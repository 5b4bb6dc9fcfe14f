"""Divides a product of chains among programs. The division moves no bit."""

from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.sizes import blocks, float_bits
from samebits.ops.matmul.operands import batch_of, broadcast_strides, steps_of
from samebits.ops.matmul.reference import chains as reference
from samebits.ops.matmul.reference.chains import GROUP

_chained = CpuKernel(__file__, "chained")
_add_parts = CpuKernel(__file__, "add_parts")

# As in the C file.
_TILE_ROWS, _PANEL, _MOST_ROWS, _MOST_COLUMNS = 6, 64, 192, 384
# Larger blocks copy less, and smaller ones keep more threads busy.
_ENOUGH_PROGRAMS = 12
_MOST_APART = 16 << 20


@cpu_kernel_for(reference.product)
def product(out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None, beta: float, alpha: float) -> None:
    addend = with_dense_rows(addend)
    addend_batch, addend_row, addend_column = broadcast_strides(addend)
    if b.size(-1) == 1 and addend_row <= 1:
        # One column lies in memory as one row does, and a row fills the vectors.
        a, b, addend_row, addend_column = b.mT, a.mT, 0, addend_row
    (a, a_row, a_term), (b, b_column, b_term) = steps_of(a), steps_of(b.mT)
    (count, a_batch), (rows, inner), columns = batch_of(a), a.shape[-2:], b.size(-2)
    scales, wide = (float_bits(beta), float_bits(alpha)), accumulator(a.dtype)

    few = blocks(rows, _MOST_ROWS) * blocks(columns, _MOST_COLUMNS) < _ENOUGH_PROGRAMS
    groups = blocks(inner, GROUP)
    if a.dim() == 2 and few and groups > 3 and groups * out.numel() * wide.itemsize <= _MOST_APART:
        parts = a.new_empty((groups, rows, columns), dtype=wide)
        programs, height, width = _blocks_for(groups, rows, columns, b_term)
        _chained(
            programs, parts, a, b, None, rows, columns, inner, GROUP, GROUP, 0, height, width,
            GROUP * a_term, a_row, a_term, GROUP * b_term, b_column, b_term, 0, 0, 0, float_bits(1), float_bits(1),
        )  # fmt: skip
        return _add_parts(rows, out, parts, addend, groups, rows, columns, addend_row, addend_column, *scales)
    programs, height, width = _blocks_for(count, rows, columns, b_term)
    return _chained(
        programs, out, a, b, addend, rows, columns, inner, inner, 0, a.dim() - 2, height, width,
        a_batch, a_row, a_term, batch_of(b)[1], b_column, b_term, addend_batch, addend_row, addend_column, *scales,
    )  # fmt: skip


def with_dense_rows(addend: Tensor | None) -> Tensor | None:
    return addend.contiguous() if addend is not None and broadcast_strides(addend)[2] > 1 else addend


def _blocks_for(count: int, rows: int, columns: int, b_term: int) -> tuple[int, int, int]:
    """The number of programs, and the rows and columns that each takes."""
    down, across = blocks(rows, _MOST_ROWS), blocks(columns, _MOST_COLUMNS)
    if rows < 2 * _TILE_ROWS and b_term == 1:
        # Memory sets the pace, and is quickest read from one end of a column to the other.
        across = blocks(columns, _PANEL)
    elif count * down * across < _ENOUGH_PROGRAMS:
        down, across = blocks(rows, _MOST_ROWS // 2), blocks(columns, _MOST_COLUMNS // 2)
    height, width = _TILE_ROWS * blocks(rows, _TILE_ROWS * down), _PANEL * blocks(columns, _PANEL * across)
    return count * blocks(rows, height) * blocks(columns, width), height, width
