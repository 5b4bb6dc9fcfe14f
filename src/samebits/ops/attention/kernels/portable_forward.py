"""The forward pass across hardware. A program has some queries of one head, and some columns of their results."""

from __future__ import annotations

import triton
import triton.language as tl

from samebits.ops._core.kernels.arithmetic import accumulator_of, aligned, divide, widen
from samebits.ops._core.kernels.launch import DotKernel
from samebits.ops.attention.kernels.packing import UNIT
from samebits.ops.attention.kernels.scores import (
    kept,
    products,
    sight_of,
    store_rows,
    visible_among,
    weigh,
    weights_of,
)
from samebits.ops.attention.reference import portable as reference

_UNITS = tl.constexpr(reference.UNITS)
# Keys whose marks are read at a time.
_MARKS = tl.constexpr(512)


@triton.jit
def _add_segments(
    state: tl.tuple,
    weights: tl.tensor,
    counted: tl.tensor,
    values: tl.tensor,
    LINE: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> tl.tuple:
    """A row's segment ends at its own key, and at most once in a block. The block is then taken in two turns."""
    ended, sums, count = state
    after = count + tl.sum(counted, 1)
    if tl.max(after) > SEGMENT:
        early = count[:, None] + tl.cumsum(counted, 1) <= SEGMENT
        sums = weigh(tl.where(early, weights, 0.0), values, sums, LINE)
        weights, full = tl.where(early, 0.0, weights), after > SEGMENT
        ended, sums = tl.where(full[:, None], ended + sums, ended), tl.where(full[:, None], 0.0, sums)
        after = tl.where(full, after - SEGMENT, after)
    sums, full = weigh(weights, values, sums, LINE), after == SEGMENT
    ended, sums = tl.where(full[:, None], ended + sums, ended), tl.where(full[:, None], 0.0, sums)
    return ended, sums, tl.where(full, 0, after)


@triton.jit
def _add_specials(
    result: tl.tensor, mask: tl.tensor, sight: tl.tuple, low: tl.tensor, high: tl.tensor,
    spoiled: tl.tensor, value: tl.tensor, step: tl.tensor, inside: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The infinities and NaN of the values that each query sees."""
    for start in range(low, high, _MARKS):
        marks = start + tl.arange(0, _MARKS)
        if tl.max(tl.load(spoiled + marks, marks < high, 0)) > 0:
            for key in range(start, tl.minimum(high, start + _MARKS)):
                if tl.load(spoiled + key) > 0:
                    x = widen(tl.load(value + key * step, inside, 0.0))
                    visible = visible_among(tl.zeros((result.shape[0], 1), tl.float32), mask, sight, key)[1]
                    result += tl.where(visible & ~(tl.abs(x) < float("inf")), x, 0.0)
    return result


@DotKernel
def attend_in_chains(
    query_rows: tl.tensor, key_columns: tl.tensor, value_rows: tl.tensor, mask: tl.tensor, spans: tl.tensor,
    spoiled: tl.tensor, value: tl.tensor, out: tl.tensor, statistics: tl.tensor,
    scale: tl.int64, threshold: tl.int64, factor: tl.int64, seed: tl.int64, call: tl.int64,
    heads: tl.int64, group: tl.int64, queries: tl.int64, keys: tl.int64, diagonal: tl.int64,
    mask_sample: tl.int64, mask_head: tl.int64, mask_row: tl.int64,
    span_sample: tl.int64, span_head: tl.int64, span_row: tl.int64,
    value_sample: tl.int64, value_head: tl.int64, value_row: tl.int64, value_column: tl.int64,
    out_sample: tl.int64, out_head: tl.int64, out_row: tl.int64,
    WIDTH: tl.constexpr, LINE: tl.constexpr, VALUE_WIDTH: tl.constexpr, VALUE_LINE: tl.constexpr,
    GAP: tl.constexpr, DROPS: tl.constexpr, SEGMENT: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, MOST_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    COLUMNS: tl.constexpr = min(VALUE_LINE, MOST_COLUMNS)
    PARTS: tl.constexpr = VALUE_LINE // COLUMNS
    tiles, program, column = tl.cdiv(queries, ROWS), tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * COLUMNS
    # A causal head's longest tiles start first.
    own, first = program // tiles, (tiles - 1 - program % tiles) * ROWS
    sample, head, shared, index = own // heads, own % heads, own // group, first + tl.arange(0, ROWS)
    length, number = tl.cdiv(keys, UNIT) * UNIT, own * queries + index
    query_rows += (own * tl.cdiv(queries, UNIT) * UNIT + first) * LINE
    key_columns += shared * LINE * length
    value_rows += shared * length * VALUE_LINE + column
    masking = spans, queries, keys, diagonal, (mask_sample, mask_head, mask_row), (span_sample, span_head, span_row)
    sight, low, high = sight_of(masking, sample, head, index, GAP)
    scaling = accumulator_of(scale, statistics)

    highest = tl.full((ROWS,), float("-inf"), tl.float32)
    for block in range(low // KEYS, tl.cdiv(high, KEYS)):
        scores = products(query_rows, key_columns + block * KEYS, length, ROWS, KEYS, WIDTH, LINE) * scaling
        scores, visible = visible_among(scores, mask, sight, block * KEYS)
        scores = tl.where(visible, tl.where(scores != scores, float("inf"), scores), float("-inf"))
        highest = tl.maximum(highest, tl.max(scores, 1))
    usual = tl.abs(highest) < float("inf")

    ended, sums = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    units, count = tl.zeros((ROWS,), tl.int64), tl.zeros((ROWS,), tl.int32)
    for block in range(low // KEYS, tl.cdiv(high, KEYS)):
        scores = products(query_rows, key_columns + block * KEYS, length, ROWS, KEYS, WIDTH, LINE) * scaling
        scores, visible = visible_among(scores, mask, sight, block * KEYS)
        weights = weights_of(tl.where(visible & usual[:, None], scores - highest[:, None], float("-inf")))
        units += tl.sum((weights * _UNITS).to(tl.int64), 1)
        counted = (weights != 0).to(tl.int32)
        if DROPS:
            weights = tl.where(kept((threshold, factor, seed, call, keys), number, block * KEYS, KEYS), weights, 0.0)
        values = value_rows + tl.cast(block, tl.int64) * KEYS * VALUE_LINE
        if SEGMENT:
            ended, sums, count = _add_segments((ended, sums, count), weights, counted, values, VALUE_LINE, SEGMENT)
        else:
            sums = weigh(weights, values, sums, VALUE_LINE)

    total = (units.to(tl.float64) * (1 / _UNITS)).to(tl.float32)
    total = tl.where(usual, total, tl.where(highest > 0, float("nan"), 1.0))
    result = divide(ended + sums, tl.broadcast_to(total[:, None], (ROWS, COLUMNS))) * accumulator_of(factor, statistics)
    columns = column + tl.arange(0, COLUMNS)[None, :]
    value += sample * value_sample + head // group * value_head
    result = _add_specials(
        result, mask, sight, low, high, spoiled + shared * length, value + columns * value_column, value_row,
        columns < VALUE_WIDTH,
    )  # fmt: skip
    out += aligned(sample * out_sample + head * out_head, VALUE_WIDTH)
    store_rows((out, aligned(out_row, VALUE_WIDTH), first, queries, column, VALUE_WIDTH), result)
    noted = (index < queries) & (column == 0)
    tl.store(statistics + 2 * number, tl.where(usual, tl.where(highest == 0, 0.0, highest), float("inf")), noted)
    tl.store(statistics + 2 * number + 1, total, noted)
