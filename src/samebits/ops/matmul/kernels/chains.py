"""`reference/chains.py` on a GPU. A float32 `tl.dot` with IEEE's precision is a chain of fused multiply-adds."""

from __future__ import annotations

import triton.language as tl
from torch import Tensor
from triton import jit, knobs

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import aligned, widen
from samebits.ops._core.kernels.launch import ROCM, DotKernel
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.sizes import blocks, float_bits
from samebits.ops.matmul.kernels import tiled, tiles
from samebits.ops.matmul.kernels.lines import tile_takes_chain
from samebits.ops.matmul.kernels.product import swaps, vector_of
from samebits.ops.matmul.kernels.steps import accumulate, finish_tile, place
from samebits.ops.matmul.operands import batch_of, broadcast_strides, lines_of
from samebits.ops.matmul.reference import chains as reference
from samebits.ops.matmul.reference.chains import CHAIN, GROUP

_CHAIN, _GROUP = tl.constexpr(CHAIN), tl.constexpr(GROUP)
_INTERPRETED = tl.constexpr(knobs.runtime.interpret)
_FINISH_BLOCK = 256
# As in `product.py`.
_MOST_APART, _ENOUGH, _MOST_COPIED = 64 << 20, 12_000, 96 << 20


@jit
def _add_in_a_branch(a: tl.tensor, b: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """`a + b`, which the compiler would otherwise compute in every round of the loop, and then select."""
    if UNIT == "fma" and not _INTERPRETED:
        a = tl.inline_asm_elementwise("add.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, is_pure=False, pack=1)
    else:
        a += b
    return a


@jit
def _sum_chains(
    left: tl.tensor, in_a: tl.tensor, a_count: tl.tensor, a_step: tl.tensor,
    right: tl.tensor, in_b: tl.tensor, b_count: tl.tensor, b_step: tl.tensor,
    count: tl.tensor, KIND: tl.constexpr, UNIT: tl.constexpr, UNBROKEN: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The product over `count` terms, from tiles of pointers to the first few. Past its own count an operand is 0."""
    STEP: tl.constexpr = left.shape[1]
    total, k = tl.zeros((left.shape[0], right.shape[1]), KIND), tl.arange(0, STEP)
    chain = tl.zeros((left.shape[0], right.shape[1]), KIND)
    for done in tl.range(0, count, STEP, num_stages=STAGES):
        x = tl.load(left, in_a & (k[None, :] < a_count - done), other=0)
        y = tl.load(right, in_b & (k[:, None] < b_count - done), other=0)
        chain = chain + x * y if x.dtype == tl.float64 else accumulate(x, y, chain, UNIT)
        if not UNBROKEN:  # noqa: SIM102  Only the first test is a constant.
            if (done + STEP) % _CHAIN == 0:
                total = _add_in_a_branch(total, chain, UNIT)
                chain = tl.zeros((left.shape[0], right.shape[1]), KIND)
        left += STEP * a_step
        right += STEP * b_step
    return total + chain


@DotKernel
def chained_tiles(
    out: tl.tensor, a: tl.tensor, b: tl.tensor, bias: tl.tensor, a_lines: tl.tensor, b_lines: tl.tensor,
    rows: tl.int64, columns: tl.int64, inner: tl.int64, span: tl.int64, skip: tl.int64,
    a_batch: tl.int64, a_line: tl.int64, b_batch: tl.int64, b_line: tl.int64,
    A_INNER_LAST: tl.constexpr, A_VECTOR: tl.constexpr, B_INNER_LAST: tl.constexpr, B_VECTOR: tl.constexpr,
    TRANSPOSED: tl.constexpr, OUT_VECTOR: tl.constexpr, UNIT: tl.constexpr, ORDER: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """As `tiled.product_tiles`. The ORDER is one "chain", one "group" of chains, or several "groups".

    Given the lines of slices, it skips a tile in which no element takes a chain.
    """
    down, across = tl.cdiv(rows, ROWS).to(tl.int32), tl.cdiv(columns, COLUMNS).to(tl.int32)
    matrix = (tl.program_id(0) // (down * across)).to(tl.int64)
    row, column = place(tl.program_id(0) % (down * across), down, across)
    top, first = row.to(tl.int64) * ROWS, column.to(tl.int64) * COLUMNS
    height, width = tl.minimum(rows - top, ROWS).to(tl.int32), tl.minimum(columns - first, COLUMNS).to(tl.int32)
    count = tl.minimum(inner - matrix * skip, span).to(tl.int32)
    r, c, k = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :], tl.arange(0, STEP)
    if a_lines is not None:
        a_lines, b_lines = a_lines + matrix * 4 * rows, b_lines + matrix * 4 * columns
        if not tile_takes_chain(a_lines, rows, top, b_lines, columns, first, ROWS, COLUMNS, False):
            return

    a_line, b_line = aligned(a_line, A_VECTOR), aligned(b_line, B_VECTOR)
    a, b = a + matrix * aligned(a_batch, A_VECTOR), b + matrix * aligned(b_batch, B_VECTOR)
    if A_INNER_LAST:
        left, in_a, a_count = a + (top + r) * a_line + k[None, :], r < height, aligned(count, A_VECTOR)
    else:
        left, in_a, a_count = a + k[None, :] * a_line + (top + r), r < aligned(height, A_VECTOR), count
    if B_INNER_LAST:
        right, in_b, b_count = b + (first + c) * b_line + k[:, None], c < width, aligned(count, B_VECTOR)
    else:
        right, in_b, b_count = b + k[:, None] * b_line + (first + c), c < aligned(width, B_VECTOR), count

    a_step, b_step = 1 if A_INNER_LAST else a_line, 1 if B_INNER_LAST else b_line
    KIND: tl.constexpr = tl.float64 if a.dtype.element_ty == tl.float64 else tl.float32
    if ORDER == "groups":
        total = tl.zeros((ROWS, COLUMNS), KIND)
        for start in range(0, count, _GROUP):
            total += _sum_chains(
                left + start * a_step, in_a, a_count - start, a_step,
                right + start * b_step, in_b, b_count - start, b_step,
                tl.minimum(count - start, _GROUP), KIND, UNIT, False, STAGES,
            )  # fmt: skip
    else:
        total = _sum_chains(
            left, in_a, a_count, a_step, right, in_b, b_count, b_step, count, KIND, UNIT, ORDER == "chain", STAGES
        )

    if bias is not None:
        total += widen(tl.load(bias + top + r, r < height) if TRANSPOSED else tl.load(bias + first + c, c < width))
    out += matrix * aligned(rows * columns, OUT_VECTOR)
    finish_tile(out, total, None, rows, columns, top, first, TRANSPOSED, OUT_VECTOR)


def is_bias(addend: Tensor | None, beta: float, alpha: float) -> bool:
    """Whether the kernel that multiplies can finish the product too."""
    return beta == 1 and alpha == 1 and (addend is None or broadcast_strides(addend) == (0, 0, 1))


def add_parts(out: Tensor, parts: Tensor, addend: Tensor | None, beta: float, alpha: float) -> None:
    # Asked to scale, it rounds once.
    tiled.finish_product(
        blocks(out.numel(), _FINISH_BLOCK), 4, out, parts, addend, out.numel(), parts.size(0), *out.shape[-2:],
        *broadcast_strides(addend), float_bits(beta), float_bits(alpha), True, _FINISH_BLOCK,
    )  # fmt: skip


@kernel_for(reference.product)
def product(out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None, beta: float, alpha: float) -> None:
    (rows, inner), columns, wide = a.shape[-2:], b.size(-1), accumulator(a.dtype)
    groups, enough = blocks(inner, GROUP), tiles.gpu_of(a.device).multiprocessors * _ENOUGH
    apart = a.dim() == 2 and groups > 1 and out.numel() <= enough
    apart = apart and groups * out.numel() * wide.itemsize <= _MOST_APART
    if apart or not is_bias(addend, beta, alpha):
        parts = a.new_empty((groups if apart else 1, *out.shape), dtype=wide)
        multiply(parts, a, b.mT, None, GROUP if apart else 0)
        return add_parts(out, parts, addend, beta, alpha)
    # The smaller factor may be copied, so where both are large the rows go a slab at a time.
    slab = max(_MOST_COPIED // (inner * a.element_size()) // 256, 1) * 256
    if a.dim() == 3 or b.stride(-1) == 1 or min(rows, columns) <= slab:
        return multiply(out, a, b.mT, addend)
    for results, some in zip(out.split(slab), a.split(slab), strict=True):
        multiply(results, some, b.mT, addend)
    return None


def multiply(
    out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, part: int = 0,
    a_lines: Tensor | None = None, b_lines: Tensor | None = None,
) -> None:  # fmt: skip
    """`a @ b.mT` into a dense `out`, or into each of its matrices the product over one `part` of the terms."""
    unit = "scalar" if a.element_size() == 8 or ROCM else "fma"
    if transposed := swaps(a, b, unit):
        a, b, a_lines, b_lines = b, a, b_lines, a_lines
    (rows, inner), columns = a.shape[-2:], b.size(-2)
    if unit == "fma" and columns > 4 and b.stride(-2) != 1 and a_lines is None:
        # Neighbouring threads take neighbouring columns, and would queue for one bank of shared memory.
        b = b.mT.contiguous().mT
    (a, a_inner_last, a_line), (b, b_inner_last, b_line) = lines_of(a), lines_of(b)

    (matrices, a_batch), b_batch, span, skip = batch_of(a), batch_of(b)[1], inner, 0
    if part:
        matrices, span, skip = blocks(inner, part), part, part
        a_batch, b_batch = span * (1 if a_inner_last else a_line), span * (1 if b_inner_last else b_line)
    order = "chain" if a.dim() == 3 else "group" if min(span, inner) <= GROUP else "groups"
    tile = tiles.tile_for(unit, tiles.gpu_of(a.device), matrices, rows, columns)
    down, across, along = (rows, tile.rows), (columns, tile.columns), (inner, tile.step)
    chained_tiles(
        matrices * tiles.count(tile, rows, columns), tile.warps, out, a, b, bias, a_lines, b_lines,
        rows, columns, inner, span, skip, a_batch, a_line, b_batch, b_line,
        a_inner_last, vector_of(a, *along if a_inner_last else down, a_line, a_batch),
        b_inner_last, vector_of(b, *along if b_inner_last else across, b_line, b_batch),
        transposed, vector_of(out, *down if transposed else across), unit, order, *tile[:4],
    )  # fmt: skip
