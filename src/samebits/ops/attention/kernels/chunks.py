"""The inner loop of attention: an online softmax over chunks of keys, whose bits no other row of the tile affects."""

from __future__ import annotations

import triton
import triton.language as tl

from samebits.ops._core.kernels.arithmetic import widen
from samebits.ops.attention.kernels.spans import is_visible, load_bias

LOG2_E = tl.constexpr(1.4426950408889634)
# The order of `tl.sum` depends on the layout. So a row's weights are added by a product with this many columns of ones.
SUMS = tl.constexpr(8)
# Times LOG2_E it is still finite.
_LOWEST_BIAS = tl.constexpr(-2e38)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if _INTERPRETED:
        # The interpreter can't multiply bfloat16, and NumPy's order of addition depends on the shape.
        product = tl.sum(widen(a).to(tl.float64)[:, :, None] * widen(b).to(tl.float64)[None, :, :], 1)
        total = (total + product).to(tl.float32)
    else:
        total = tl.dot(a, b, total, input_precision=PRECISION)
    return total


@triton.jit
def _add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if b.dtype == tl.float32:
        # Tensor cores round toward zero, which over many keys would show. Triton would fold a plain sum into the dot.
        total = tl.fma(_dot(a, b, tl.zeros_like(total), PRECISION), 1.0, total)
    else:
        total = _dot(a, b, total, PRECISION)
    return total


@triton.jit
def load_tile(
    base: tl.tensor, rows: tl.tensor, inside: tl.tensor, start: tl.tensor, COLUMNS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    column = start + tl.arange(0, COLUMNS)[None, :]
    if WIDTH // COLUMNS * COLUMNS == WIDTH:
        tile = tl.load(base + (rows[:, None] + column), inside[:, None], 0.0)
    else:
        tile = tl.load(base + (rows[:, None] + column), inside[:, None] & (column < WIDTH), 0.0)
    return tile


@triton.jit
def _load_mask(rows: tl.tensor, at: tl.tensor, low: tl.tensor, high: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """In strips of 8 keys. As one unaligned tile, every thread would hold the addresses of half of the rows."""
    place = tl.arange(0, CHUNK // 8)[None, :, None] * 8 + tl.arange(0, 8)[None, None, :]
    strips = tl.load((rows + at)[:, None, None] + place, (place >= low - at) & (place < high - at), 0)
    return tl.reshape(strips, (rows.shape[0], CHUNK))


@triton.jit
def add_chunks(
    state: tl.tuple, queries: tl.tuple, keys: tl.tuple, spans: tl.tuple, masks: tl.tuple,
    start: tl.tensor, stop: tl.tensor,
    WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Take in the keys from `start` to `stop`. A chunk that a row can't see leaves its state as it is.

    `masks` is None if the rows' spans say all.
    """
    weighted, sums, highest = state
    q, query, query_rows, active, scale = queries
    key, key_step, value, value_step, value_start, low, high = keys
    first, end, common_end = spans
    COLUMNS: tl.constexpr = q.shape[1]
    place, ones = tl.arange(0, CHUNK), tl.full((CHUNK, SUMS), 1, tl.float32).to(q.dtype)
    key_rows, value_rows = place * key_step.to(tl.int32), place * value_step.to(tl.int32)
    # Triton 3.8 doesn't load ahead in a loop whose start comes from a reduction.
    for offset in tl.range(0, stop - start, CHUNK, num_stages=STAGES):
        at = start + offset
        key_chunk, value_chunk = key + at * key_step, value + at * value_step
        inside = (place >= low - at) & (place < high - at)
        if masks is not None:
            mask_rows, floors, only_row, only_floor, alone = masks
            entries = _load_mask(mask_rows, at, low, high, CHUNK)

        scores = tl.zeros((q.shape[0], CHUNK), tl.float32)
        if WIDTH <= COLUMNS:
            k = load_tile(key_chunk, key_rows, inside, 0, COLUMNS, WIDTH)
            scores = _dot(q, tl.trans(k), scores, PRECISION)
        else:
            for column in tl.range(0, WIDTH, COLUMNS, num_stages=1):
                k = load_tile(key_chunk, key_rows, inside, column, COLUMNS, WIDTH)
                part = load_tile(query, query_rows, active, column, COLUMNS, WIDTH)
                scores = _dot(part, tl.trans(k), scores, PRECISION)
        scores *= scale

        if masks is not None:
            if entries.dtype.is_floating():
                bias = widen(entries)
                visible = is_visible(bias, floors.to(tl.float32, bitcast=True)[:, None])
                scores += tl.where(bias < _LOWEST_BIAS, _LOWEST_BIAS, bias) * LOG2_E
            else:
                visible = entries != 0
            scores = tl.where(visible, scores, float("-inf"))
            inside &= ~alone | is_visible(load_bias(only_row + at + place, inside & alone), only_floor)
        # A branch is quicker than a loop of its own for the last chunks, whose loads would start late.
        if at + CHUNK > common_end:
            from_first = (place[None, :] + (at - first)[:, None]).to(tl.uint32)
            scores = tl.where(from_first < tl.maximum(end - first, 0).to(tl.uint32)[:, None], scores, float("-inf"))

        before, highest = highest, tl.maximum(highest, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - highest[:, None]), tl.exp2(before - highest)[:, None]
        v = load_tile(value_chunk, value_rows, inside, value_start, weighted.shape[1], VALUE_WIDTH)
        if not _INTERPRETED:
            weights = weights.to(v.dtype)
        sums = _add_product(sums * shrink, weights, ones, PRECISION)
        weighted = _add_product(weighted * shrink, weights, v, PRECISION)
    return weighted, sums, highest
