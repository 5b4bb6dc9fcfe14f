"""A product on a GPU. Each element takes its terms in order, in a way that only dtypes and the rank choose.

Batches of matrices are usually two activations, such as attention's weights and values, whose summed dimension may be
padded. They get one chain of fused multiply-adds, which zeros anywhere leave as it is. In two matrices that dimension
is a width of the model. They get tensor cores where PyTorch would use them, and a long sum is cut into segments.
"""

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.kernels.launch import ROCM
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.sizes import blocks, float_bits
from samebits.ops.matmul.kernels import tiled, tiles
from samebits.ops.matmul.kernels.tiles import Tile
from samebits.ops.matmul.operands import batch_of, broadcast_strides, lines_of
from samebits.ops.matmul.reference import product as reference
from samebits.runtime import tf32

# Terms in a segment. These define bits. Tensor cores' is longer than most widths, since a second sum costs registers.
SEGMENTS = {"half": 32768, "tf32": 32768, "fma": 512, "scalar": 512}
_FINISH_BLOCK = 256
# Bytes of segments' sums that may be set aside, so that each segment can have programs of its own.
_MOST_APART = 32 << 20


def unit_for(a: Tensor) -> str:
    """What multiplies. AMD's matrix cores group the terms by the tile's shape, so they are not used."""
    if a.dtype == torch.float64 or ROCM:
        return "scalar"
    if a.dim() == 3 or backend.before_ampere(a.device):
        return "fma"
    return "half" if a.dtype != torch.float32 else "tf32" if tf32.allowed("matmul") else "fma"


@backend.kernel_for(reference.product)
def product(a: Tensor, b: Tensor, addend: Tensor | None, beta: float, alpha: float, dtype: torch.dtype) -> Tensor:
    out = a.new_empty((*a.shape[:-1], b.size(-1)), dtype=dtype)
    (rows, inner), columns, matrices = a.shape[-2:], b.size(-1), batch_of(a)[0]
    unit, gpu, wide = unit_for(a), tiles.gpu_of(a.device), accumulator(dtype)
    segment = SEGMENTS[unit] if a.dim() == 2 and inner > SEGMENTS[unit] else 0
    segments = blocks(inner, segment) if segment else 1
    if segments * rows * columns * wide.itemsize > _MOST_APART:
        segments = 1
    left, right, transposed = _arranged(a, b.mT, unit)
    tile = tiles.tile_for(unit, gpu, matrices * segments, left.size(-2), right.size(-2))

    scaled, strides = beta != 1 or alpha != 1, broadcast_strides(addend)
    if segments == 1 and not scaled and (addend is None or strides == (0, 0, 1)):
        multiply(out, left, right, addend, transposed, unit, segment, False, tile)
        return out
    parts = a.new_empty((segments, *out.shape), dtype=wide)
    multiply(parts, left, right, None, transposed, unit, segment, segments > 1, tile)
    tiled.finish_product(
        blocks(out.numel(), _FINISH_BLOCK), 4, out, parts, addend, out.numel(), segments, rows, columns,
        *strides, float_bits(beta), float_bits(alpha), scaled, _FINISH_BLOCK,
    )  # fmt: skip
    return out


def _arranged(a: Tensor, b: Tensor, unit: str) -> tuple[Tensor, Tensor, bool]:
    """The factors as the kernel should take them, both with the summed dimension last, and whether they swapped."""
    if unit != "fma":
        return (b, a, True) if b.size(-2) < 16 < a.size(-2) else (a, b, False)
    # Neighbouring threads take neighbouring columns. Unless those are neighbours in memory, they queue for one bank of
    # shared memory. So the factor with fewer rows goes on the right, transposed if it has more than a few.
    swap = a.size(-2) < b.size(-2) and (a.size(-2) < 64 or b.stride(-2) != 1)
    left, right = (b, a) if swap else (a, b)
    return left, right.mT.contiguous().mT if right.size(-2) > 4 and right.stride(-2) != 1 else right, swap


def multiply(
    out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None,
    transposed: bool, unit: str, segment: int, apart: bool, tile: Tile,
) -> None:  # fmt: skip
    """`left @ right.mT`, or its transpose, into a dense `out`. If `apart`, `out` takes each segment's product."""
    (rows, inner), columns = left.shape[-2:], right.size(-2)
    (left, a_inner_last, a_line), (right, b_inner_last, b_line) = lines_of(left), lines_of(right)
    (matrices, a_batch), b_batch, span, skip = batch_of(left), batch_of(right)[1], inner, 0
    if apart:
        matrices, span, skip = blocks(inner, segment), segment, segment
        a_batch, b_batch = span * (1 if a_inner_last else a_line), span * (1 if b_inner_last else b_line)
    down, across, along = (rows, tile.rows), (columns, tile.columns), (inner, tile.step)
    a_vector = _vector(left, *along if a_inner_last else down, a_line, a_batch)
    b_vector = _vector(right, *along if b_inner_last else across, b_line, b_batch)
    tiled.product_tiles(
        matrices * tiles.count(tile, rows, columns), tile.warps, out, left, right, bias,
        rows, columns, inner, span, skip, a_batch, a_line, b_batch, b_line,
        a_inner_last, a_vector, b_inner_last, b_vector, transposed, _vector(out, *down if transposed else across),
        unit, 0 if apart else segment, tile.rows, tile.columns, tile.step, tile.stages,
    )  # fmt: skip


def _vector(x: Tensor, *sizes: int) -> int:
    """Elements in each load or store: 16 bytes of them, or else one."""
    most, bits = 16 // x.element_size(), 0
    for size in sizes:
        bits |= size
    return 1 if bits % most else most
