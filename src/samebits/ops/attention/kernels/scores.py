"""Device functions that the kernels across hardware share. Their operands come from `packing.py`."""

from __future__ import annotations

import triton
import triton.language as tl

from samebits.ops._core.kernels.arithmetic import aligned, split_four, store_quickly
from samebits.ops._core.kernels.elementary import exp
from samebits.ops.attention.kernels.spans import is_visible, load_bias
from samebits.ops.attention.reference import portable as reference
from samebits.ops.random.kernels.philox import words_in_order

_LEAST = tl.constexpr(reference.LEAST)
# Terms of one `tl.dot`. All of them pass through a thread's registers.
STEP = tl.constexpr(16)


@triton.jit
def chain(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + a @ b`, by one fused multiply-add for each term, in order."""
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def load_rows(start: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, LINE: tl.constexpr) -> tl.tensor:
    return tl.load(start + tl.arange(0, ROWS)[:, None] * LINE + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def weigh(weights: tl.tensor, rows: tl.tensor, total: tl.tensor, LINE: tl.constexpr) -> tl.tensor:
    """Goes on with the chains in `total`, through 16, 32 or 64 rows that are LINE apart.

    In a loop, since with all terms in a row the compiler loads more of them than the registers hold.
    """
    ROWS: tl.constexpr = weights.shape[0]
    PIECES: tl.constexpr = weights.shape[1] // STEP
    pieces = tl.permute(tl.reshape(weights, (ROWS, PIECES, STEP)), (0, 2, 1))
    if PIECES == 4:
        first, second, third, fourth = split_four(tl.reshape(pieces, (ROWS * STEP, 4)))
    elif PIECES == 2:
        first, second = tl.split(pieces)
        third, fourth = first, second
    else:
        first, second, third, fourth = weights, weights, weights, weights
    for at in tl.range(PIECES, num_stages=2):
        piece = tl.where(at < 2, tl.where(at == 0, first, second), tl.where(at == 2, third, fourth))
        total = chain(
            tl.reshape(piece, (ROWS, STEP)), load_rows(rows + at * STEP * LINE, STEP, total.shape[1], LINE), total
        )
    return total


@triton.jit
def products(
    rows: tl.tensor, columns: tl.tensor, length: tl.tensor,
    ROWS: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, LINE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of rows that are LINE apart, with columns whose terms are `length` apart."""
    total = tl.zeros((ROWS, KEYS), tl.float32)
    right = tl.arange(0, STEP)[:, None] * length + tl.arange(0, KEYS)[None, :]
    for at in tl.range(0, WIDTH, STEP, num_stages=3):
        total = chain(load_rows(rows + at, ROWS, STEP, LINE), tl.load(columns + at * length + right), total)
    return total


@triton.jit
def sight_of(masking: tl.tuple, sample: tl.tensor, head: tl.tensor, index: tl.tensor, GAP: tl.constexpr) -> tl.tuple:
    """What `visible_among` needs for these queries, and the keys from `low` to `high` that some of them may see."""
    spans, queries, keys, diagonal, mask_steps, span_steps = masking
    inside = index < queries
    if GAP is None:
        end = tl.where(inside, tl.minimum(keys, index + diagonal + 1), 0).to(tl.int32)
        low, sight = 0, (end, end, end)
    else:
        span = spans + sample * span_steps[0] + head * span_steps[1] + index * span_steps[2]
        end, highest = tl.load(span + 4, inside, 0), tl.load(span + 6, inside, 0).to(tl.float32, bitcast=True)
        low = tl.min(tl.load(span, inside, 2**30))
        mask_rows = sample * mask_steps[0] + head * mask_steps[1] + index * mask_steps[2]
        sight = end, highest - GAP, aligned(mask_rows, 4)
    return sight, low, tl.max(end)


@triton.jit
def visible_among(scores: tl.tensor, mask: tl.tensor, sight: tl.tuple, first: tl.tensor) -> tl.tuple:
    """The scores of the keys from `first` on, with their bias, and which of them are visible."""
    end, floor, mask_rows = sight
    key = first + tl.arange(0, scores.shape[1])[None, :]
    visible = key < end[:, None]
    if mask is not None:
        # Four at a time, as the product's threads hold the scores.
        bias = load_bias(mask + mask_rows[:, None] + key, key < aligned(end + 3, 4)[:, None])
        scores, visible = scores + bias, visible & is_visible(bias, floor[:, None])
    return scores, visible


@triton.jit
def weights_of(below: tl.tensor) -> tl.tensor:
    return exp(tl.where(below < _LEAST, float("-inf"), below))


@triton.jit
def kept(dropout: tl.tuple, number: tl.tensor, first: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """Which weights dropout keeps, of the queries with these numbers and the keys from `first` on."""
    threshold, _, seed, call, keys = dropout
    group = number[:, None] * tl.cdiv(keys, 4) + (first // 4 + tl.arange(0, KEYS // 4)[None, :])
    return words_in_order(seed, call, group) >= threshold.to(tl.uint32)


@triton.jit
def pointers_to(place: tl.tuple, x: tl.tensor) -> tl.tuple:
    """Where a tile lies in a matrix of `count` rows, from the row `first` and from `column` on, and what is inside."""
    start, step, first, count, column, width = place
    row, columns = first + tl.arange(0, x.shape[0])[:, None], column + tl.arange(0, x.shape[1])[None, :]
    return start + row * step + columns, (row < count) & (columns < width)


@triton.jit
def store_rows(place: tl.tuple, x: tl.tensor) -> None:
    """With every zero made positive."""
    pointers, inside = pointers_to(place, x)
    store_quickly(pointers, tl.where(x == 0, 0.0, x), inside)
