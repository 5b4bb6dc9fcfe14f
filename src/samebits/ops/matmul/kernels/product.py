"""A product on a GPU. Each element takes its terms in order, in a way that only dtypes and the rank choose.

Batches of matrices are usually two activations, such as attention's weights and values, whose summed dimension may be
padded. They get one chain of fused multiply-adds, which zeros anywhere leave as it is. In two matrices that dimension
is a width of the model. They get tensor cores where PyTorch would use them, and a long sum is cut into segments.
"""

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from samebits.ops._core.backend import before_ampere, kernel_for
from samebits.ops._core.kernels.launch import ROCM
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.sizes import blocks, float_bits
from samebits.ops.matmul.kernels import tiled, tiles
from samebits.ops.matmul.kernels.tiles import Gpu
from samebits.ops.matmul.operands import batch_of, broadcast_strides, lines_of
from samebits.ops.matmul.reference import product as reference
from samebits.runtime import tf32

# Terms in a segment. These define bits. Tensor cores' is longer than most widths, since a second sum costs registers.
SEGMENTS = {"half": 32768, "tf32": 32768, "fma": 512, "scalar": 512}
_FINISH_BLOCK = 256
# Each segment gets programs of its own if their sums fit in so many bytes, unless there are ENOUGH results for each
# multiprocessor anyway.
_MOST_APART, _ENOUGH = 64 << 20, 12_000
_MOST_COPIED = 96 << 20


def unit_for(a: Tensor) -> str:
    """What multiplies. AMD's matrix cores group the terms by the tile's shape, so they are not used."""
    if a.dtype == torch.float64 or ROCM:
        return "scalar"
    if a.dim() == 3 or before_ampere(a.device):
        return "fma"
    return "half" if a.dtype != torch.float32 else "tf32" if tf32.allowed("matmul") else "fma"


@kernel_for(reference.product)
def product(out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None, beta: float, alpha: float) -> None:
    (rows, inner), columns = a.shape[-2:], b.size(-1)
    unit, gpu, wide = unit_for(a), tiles.gpu_of(a.device), accumulator(a.dtype)
    segment = SEGMENTS[unit] if a.dim() == 2 and inner > SEGMENTS[unit] else 0
    segments = blocks(inner, segment) if segment else 1
    if segment and (
        segments * out.numel() * wide.itemsize > _MOST_APART or out.numel() > gpu.multiprocessors * _ENOUGH
    ):
        segments = 1

    scaled, strides = beta != 1 or alpha != 1, broadcast_strides(addend)
    if segments == 1 and not scaled and (addend is None or strides == (0, 0, 1)):
        # Multiply-adds copy the smaller factor, so where both are large the rows go a slab at a time.
        slab = max(_MOST_COPIED // (inner * a.element_size()) // 256, 1) * 256
        if unit != "fma" or a.dim() == 3 or b.stride(-1) == 1 or min(rows, columns) <= slab:
            return _multiply(out, a, b.mT, addend, unit, gpu, segment, False)
        for results, some in zip(out.split(slab), a.split(slab), strict=True):
            _multiply(results, some, b.mT, addend, unit, gpu, segment, False)
        return None
    parts = a.new_empty((segments, *out.shape), dtype=wide)
    _multiply(parts, a, b.mT, None, unit, gpu, segment, segments > 1)
    return tiled.finish_product(
        blocks(out.numel(), _FINISH_BLOCK), 4, out, parts, addend, out.numel(), segments, rows, columns,
        *strides, float_bits(beta), float_bits(alpha), scaled, _FINISH_BLOCK,
    )  # fmt: skip


def swaps(a: Tensor, b: Tensor, unit: str) -> bool:
    """Whether to compute the transpose. Tiles are tall, so a factor of a few rows goes on the right.

    For multiply-adds the right factor may have to be copied, so there it is the smaller one.
    """
    return a.size(-2) < b.size(-2) and (a.size(-2) < 64 or (unit == "fma" and b.stride(-2) != 1))


def _multiply(
    out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, unit: str, gpu: Gpu, segment: int, apart: bool
) -> None:
    """`a @ b.mT` into a dense `out`. If `apart`, `out` takes each segment's product."""
    if transposed := swaps(a, b, unit):
        a, b = b, a
    (rows, inner), columns = a.shape[-2:], b.size(-2)
    if unit == "fma" and columns > 4 and b.stride(-2) != 1:
        # Neighbouring threads take neighbouring columns, and would queue for one bank of shared memory.
        b = b.mT.contiguous().mT
    (a, a_inner_last, a_line), (b, b_inner_last, b_line) = lines_of(a), lines_of(b)

    copies = unit == "half" and gpu.hopper and not segment
    if copies and _can_copy(a, a_inner_last, a_line) and _can_copy(b, b_inner_last, b_line):
        copies_out = not transposed and out.dtype == a.dtype and _can_copy(out, True, columns)
        tile = tiles.copied_tile_for(gpu, rows, columns, copies_out)
        copies_out, vector = copies_out and tile.rows > 64, vector_of(out, rows if transposed else columns)
        return tiled.copied_tiles(
            min(tiles.count(tile, rows, columns), gpu.multiprocessors), tile.warps, out,
            _described(a, a_inner_last, a_line, tile.rows, tile.step),
            _described(b, b_inner_last, b_line, tile.columns, tile.step),
            _described(out, True, columns, tile.rows, tile.columns // 2) if copies_out else None, bias,
            rows, columns, inner, a_inner_last, b_inner_last, transposed, vector, *tile[:4],
        )  # fmt: skip

    (matrices, a_batch), b_batch, span, skip = batch_of(a), batch_of(b)[1], inner, 0
    if apart:
        matrices, span, skip = blocks(inner, segment), segment, segment
        a_batch, b_batch = span * (1 if a_inner_last else a_line), span * (1 if b_inner_last else b_line)
    tile = tiles.tile_for(unit, gpu, matrices, rows, columns)
    down, across, along = (rows, tile.rows), (columns, tile.columns), (inner, tile.step)
    return tiled.product_tiles(
        matrices * tiles.count(tile, rows, columns), tile.warps, out, a, b, bias,
        rows, columns, inner, span, skip, a_batch, a_line, b_batch, b_line,
        a_inner_last, vector_of(a, *along if a_inner_last else down, a_line, a_batch),
        b_inner_last, vector_of(b, *along if b_inner_last else across, b_line, b_batch),
        transposed, vector_of(out, *down if transposed else across), unit, 0 if apart else segment, *tile[:4],
    )  # fmt: skip


def _can_copy(x: Tensor, inner_last: bool, line: int) -> bool:
    """The copy engine takes lines that are aligned and don't overlap, and counts in 32 bits."""
    rows, columns = x.shape[-2:]
    dense = columns if inner_last else rows
    return (x.data_ptr() | line * x.element_size()) % 16 == 0 and line >= dense and rows + columns < 1 << 30


def _described(x: Tensor, inner_last: bool, line: int, block: int, step: int) -> TensorDescriptor:
    order = 1 if inner_last else -1
    return TensorDescriptor(x, [*x.shape[::order]], [line, 1], [block, step][::order])


def vector_of(x: Tensor, *sizes: int) -> int:
    """Elements in each load or store: 16 bytes of them, or else one."""
    most, bits = 16 // x.element_size(), 0
    for size in sizes:
        bits |= size
    return 1 if bits % most else most
