"""Device functions for a product's tiles. Each element takes its terms in order, so no tile shape moves a bit."""

from __future__ import annotations

import triton
import triton.language as tl

from samebits.ops._core.kernels.arithmetic import aligned, to_tf32, widen

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Tiles are taken down this many rows before the next column, so that those in flight share operands in the L2 cache.
_GROUP = tl.constexpr(8)


@triton.jit
def place(tile: tl.tensor, down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A tile's row and column, in a grid of `down` by `across`."""
    first = tile // (across * _GROUP) * _GROUP
    height, within = tl.minimum(down - first, _GROUP), tile % (across * _GROUP)
    return first + within % height, within // height


@triton.jit
def start_of(index: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, MOVES: tl.constexpr) -> tl.tensor:
    """The copy engine is slow to fill in zeros, so a last tile that MOVES repeats rows of the one before it instead."""
    start = index * BLOCK
    if MOVES:
        start = tl.maximum(tl.minimum(start, size.to(tl.int32) - BLOCK), 0)
    return start


@triton.jit
def accumulate(a: tl.tensor, b: tl.tensor, total: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """`total + a @ b`. With "fma" and "scalar", one fused multiply-add for each term; "scalar" takes a single term."""
    if UNIT == "scalar":
        total = tl.fma(widen(a), widen(b), total)
    elif UNIT == "tf32":
        total = tl.dot(to_tf32(a), to_tf32(b), total, input_precision="tf32")
    elif _INTERPRETED:
        total = tl.dot(widen(a), widen(b), total, input_precision="ieee")
    elif UNIT == "fma":
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def sum_terms(
    left: tl.tensor, in_a: tl.tensor, a_count: tl.tensor, a_step: tl.tensor,
    right: tl.tensor, in_b: tl.tensor, b_count: tl.tensor, b_step: tl.tensor,
    count: tl.tensor, KIND: tl.constexpr, UNIT: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The product over `count` terms, from tiles of pointers to the first few. Past its own count an operand is 0."""
    STEP: tl.constexpr = left.shape[1]
    total, k = tl.zeros((left.shape[0], right.shape[1]), KIND), tl.arange(0, STEP)
    for done in tl.range(0, count, STEP, num_stages=STAGES):
        x = tl.load(left, in_a & (k[None, :] < a_count - done), other=0)
        y = tl.load(right, in_b & (k[:, None] < b_count - done), other=0)
        total = accumulate(x, y, total, UNIT)
        left += STEP * a_step
        right += STEP * b_step
    return total


@triton.jit
def narrow(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Rounded to nearest even, in the type that the pointer `like` points to."""
    if _INTERPRETED and like.dtype.element_ty == tl.bfloat16:
        bits = x.to(tl.int32, bitcast=True)
        upper = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        x = upper.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        x = x.to(like.dtype.element_ty)
    return x


@triton.jit
def with_bias(total: tl.tensor, bias: tl.tensor, out: tl.tensor) -> tl.tensor:
    """The product is rounded first, as it is where PyTorch adds the bias with an op of its own."""
    return widen(narrow(total, out)) + widen(bias)


@triton.jit
def finish_tile(
    out: tl.tensor, total: tl.tensor, bias: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    top: tl.tensor, first: tl.tensor, TRANSPOSED: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """Store a tile in a dense matrix, or in its transpose. The bias lies along the side that is dense in memory."""
    ROWS: tl.constexpr = total.shape[0]
    COLUMNS: tl.constexpr = total.shape[1]
    height, width = tl.minimum(rows - top, ROWS).to(tl.int32), tl.minimum(columns - first, COLUMNS).to(tl.int32)
    r, c = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    if TRANSPOSED:
        if bias is not None:
            total = with_bias(total, tl.load(bias + top + r, r < height), out)
        at = out + (first + c) * aligned(rows, VECTOR) + (top + r)
        tl.store(at, narrow(total, out), (r < aligned(height, VECTOR)) & (c < width))
    else:
        if bias is not None:
            total = with_bias(total, tl.load(bias + first + c, c < width), out)
        at = out + (top + r) * aligned(columns, VECTOR) + (first + c)
        tl.store(at, narrow(total, out), (r < height) & (c < aligned(width, VECTOR)))
