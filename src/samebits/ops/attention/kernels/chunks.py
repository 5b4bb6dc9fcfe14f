"""The inner loop of attention: an online softmax over chunks of keys, whose bits no other row of the tile affects."""

from __future__ import annotations

import triton
import triton.language as tl

from samebits.ops._core.kernels.arithmetic import store_quickly, widen
from samebits.ops.attention.kernels.spans import is_visible, load_bias
from samebits.ops.attention.reference.forward import LOWEST_LOGSUMEXP

LOG2_E = tl.constexpr(1.4426950408889634)
# The order of `tl.sum` depends on the layout. So a row's weights are added by a product with this many columns of ones.
_SUMS = tl.constexpr(8)
# Times LOG2_E it is still finite.
_LOWEST_BIAS = tl.constexpr(-2e38)
_LOWEST = tl.constexpr(-3.4028234663852886e38)
_LOWEST_LOGSUMEXP = tl.constexpr(LOWEST_LOGSUMEXP)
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
def _strips(CHUNK: tl.constexpr) -> tl.tensor:
    """A chunk's places, 8 at a time. In one unaligned tile, every thread would hold half of the rows' addresses."""
    return tl.arange(0, CHUNK // 8)[None, :, None] * 8 + tl.arange(0, 8)[None, None, :]


@triton.jit
def _load_mask(rows: tl.tensor, at: tl.tensor, low: tl.tensor, high: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    place = _strips(CHUNK)
    strips = tl.load((rows + at)[:, None, None] + place, (place >= low - at) & (place < high - at), 0)
    return tl.reshape(strips, (rows.shape[0], CHUNK))


@triton.jit
def _gather_bias(rows: tl.tensor, listing: tl.tensor, at: tl.tensor, high: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    place = at + _strips(CHUNK)
    chosen = tl.load(listing + place, (place >= 0) & (place < high), 0)
    return widen(tl.reshape(tl.load(rows[:, None, None] + chosen), (rows.shape[0], CHUNK)))


@triton.jit
def _add_bias(scores: tl.tensor, bias: tl.tensor) -> tl.tensor:
    return scores + tl.where(bias < _LOWEST_BIAS, _LOWEST_BIAS, bias) * LOG2_E


@triton.jit
def empty_state(ROWS: tl.constexpr, VALUE_COLUMNS: tl.constexpr) -> tl.tuple:
    """Each row's weighted values, the sum of its weights, and its highest score."""
    weighted, sums = tl.zeros((ROWS, VALUE_COLUMNS), tl.float32), tl.zeros((ROWS, _SUMS), tl.float32)
    return weighted, sums, tl.full((ROWS,), _LOWEST, tl.float32)


@triton.jit
def add_chunks(
    state: tl.tuple, queries: tl.tuple, keys: tl.tuple, spans: tl.tuple, masks: tl.tuple, listed: tl.tuple,
    start: tl.tensor, stop: tl.tensor,
    WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Take in the keys from `start` to `stop`. A chunk that a row can't see leaves its state as it is.

    `masks` is None if the rows' spans say all. With `listed`, all places are those in a list of keys.
    """
    weighted, sums, highest = state
    q, query, query_rows, active, scale = queries
    key, key_step, value, value_step, value_start, low, high = keys
    first, end, common_end = spans
    COLUMNS: tl.constexpr = q.shape[1]
    place, ones = tl.arange(0, CHUNK), tl.full((CHUNK, _SUMS), 1, tl.float32).to(q.dtype)
    key_offsets, value_offsets = place * key_step.to(tl.int32), place * value_step.to(tl.int32)
    # Triton 3.8 doesn't load ahead in a loop whose start comes from a reduction.
    for offset in tl.range(0, stop - start, CHUNK, num_stages=STAGES):
        at = start + offset
        key_chunk, value_chunk = key + at * key_step, value + at * value_step
        key_rows, value_rows = key_offsets, value_offsets
        inside = (place >= low - at) & (place < high - at)
        if listed is not None:
            listing, bias_rows, biased = listed
            chosen = tl.load(listing + at + place, inside, 0)
            key_chunk, value_chunk, key_rows, value_rows = key, value, chosen * key_step, chosen * value_step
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
                scores = _add_bias(scores, bias)
            else:
                visible = entries != 0
            scores = tl.where(visible, scores, float("-inf"))
            inside &= ~alone | is_visible(load_bias(only_row + at + place, inside & alone), only_floor)
        if listed is not None and bias_rows.dtype.element_ty.is_floating() and biased:
            scores = _add_bias(scores, _gather_bias(bias_rows, listing, at, high, CHUNK))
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


@triton.jit
def is_spoiled(state: tl.tuple) -> tl.tensor:
    """A hidden key's weight is 0, but times an infinity or a NaN that is NaN."""
    return tl.max((state[0] != state[0]).to(tl.int32), 1) > 0


@triton.jit
def store_results(
    state: tl.tuple, out_rows: tl.tensor, logsumexps: tl.tensor, done: tl.tensor, value_start: tl.tensor,
    VALUE_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    weighted, sums, highest = state
    total = tl.max(sums, 1)
    # Adding 0 drops the sign of a zero, which hidden keys can change.
    result = weighted * tl.div_rn(1.0, tl.where(total == 0, 1.0, total))[:, None] + 0.0
    column = value_start + tl.arange(0, weighted.shape[1])[None, :]
    store_quickly(out_rows[:, None] + column, result, done[:, None] & (column < VALUE_WIDTH))
    logarithm = (highest + tl.log2(tl.where(total == 0, 1.0, total))) * (1 / LOG2_E)
    tl.store(logsumexps, tl.where(logarithm < _LOWEST_LOGSUMEXP, 0.0, logarithm), done & (value_start == 0))
