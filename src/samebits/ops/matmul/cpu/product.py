"""Divides a product among programs. The division moves no bit."""

from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.sizes import blocks, float_bits
from samebits.ops.matmul.operands import batch_of, broadcast_strides, lines_of
from samebits.ops.matmul.reference import product as reference

_by_panels = CpuKernel(__file__, "by_panels", ["INNER_LAST"])
_by_streams = CpuKernel(__file__, "by_streams")
_in_one_chain = CpuKernel(__file__, "in_one_chain")

# As in the C files: rows in a tile, tiles in a program, and the bytes of results that a streaming program holds.
_TILE_ROWS, _MOST_TILES, _STREAMED_BYTES = 3, 32, 8192
_MOST_STREAMED_ROWS = 8
# A program's rows should stay in the L2 cache.
_ROW_BYTES = 600 << 10
_COLUMNS = 64


@cpu_kernel_for(reference.product)
def product(out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None, beta: float, alpha: float) -> None:
    if addend is not None and broadcast_strides(addend)[2] > 1:
        addend = addend.contiguous()
    addend_batch, addend_row, addend_column = broadcast_strides(addend)
    if b.size(-1) == 1 and addend_row <= 1:
        # One column lies in memory as one row does, and a row fills the tiles.
        a, b, addend_row, addend_column = b.mT, a.mT, 0, addend_row
    (count, a_batch), rows, (inner, columns) = batch_of(a), a.size(-2), b.shape[-2:]
    wide = accumulator(a.dtype)
    if a.dtype != wide or (a.stride(-1) != 1 and inner > 1):
        a = a.new_empty(a.shape, dtype=wide).copy_(a)
        a_batch = rows * inner
    b, inner_last, b_line = lines_of(b.mT)

    constants: tuple[bool, ...]
    if a.dim() == 3:
        if inner_last and columns > 1:
            b, b_line = b[: count if batch_of(b)[1] else 1].mT.contiguous(), columns
        elif inner_last:
            b_line = 1
        kernel, constants, height, width = _in_one_chain, (), _COLUMNS, 4 * _COLUMNS
    elif not inner_last and rows <= _MOST_STREAMED_ROWS:
        kernel, constants, height = _by_streams, (), rows
        width = min(_STREAMED_BYTES // rows, 2048) // 64 * 64 // a.element_size()
    else:
        tiles = min(max(_ROW_BYTES // (_TILE_ROWS * inner * a.element_size()), 8), _MOST_TILES)
        tiles = blocks(rows, _TILE_ROWS * blocks(rows, _TILE_ROWS * tiles))
        kernel, constants, height, width = _by_panels, (inner_last,), _TILE_ROWS * tiles, _COLUMNS
    kernel(
        count * blocks(rows, height) * blocks(columns, width), out, a, b, addend,
        rows, columns, inner, height, width, a_batch, a.stride(-2), batch_of(b)[1], b_line,
        addend_batch, addend_row, addend_column, float_bits(beta), float_bits(alpha), *constants,
    )  # fmt: skip
