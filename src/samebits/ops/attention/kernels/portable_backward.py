"""The backward pass across hardware. Both kernels compute the scores again, so that each sum has one owner."""

from __future__ import annotations

import triton
import triton.language as tl

from samebits.ops._core.kernels.arithmetic import accumulator_of, aligned
from samebits.ops._core.kernels.launch import DotKernel
from samebits.ops.attention.kernels.packing import UNIT
from samebits.ops.attention.kernels.scores import (
    kept,
    pointers_to,
    products,
    sight_of,
    store_rows,
    visible_among,
    weigh,
    weights_of,
)


@triton.jit
def _go_back(
    operands: tl.tuple, mask: tl.tensor, sight: tl.tuple, dropout: tl.tuple,
    row: tl.tensor, number: tl.tensor, first: tl.tensor,
    WIDTH: tl.constexpr, LINE: tl.constexpr, VALUE_WIDTH: tl.constexpr, VALUE_LINE: tl.constexpr,
    DROPS: tl.constexpr, KEYS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The probabilities after dropout and the scores' gradients, from a packed `row` and from the key `first` on."""
    ROWS: tl.constexpr = number.shape[0]
    query_rows, grad_rows, key_columns, value_columns, summaries, length, scale = operands
    summary = summaries + (row + tl.arange(0, ROWS)) * 3
    scores = products(query_rows + row * LINE, key_columns + first, length, ROWS, KEYS, WIDTH, LINE)
    scores, visible = visible_among(scores * scale, mask, sight, first)
    shares = weights_of(scores - tl.load(summary)[:, None]) * tl.load(summary + 1)[:, None]
    slopes = products(grad_rows + row * VALUE_LINE, value_columns + first, length, ROWS, KEYS, VALUE_WIDTH, VALUE_LINE)
    used = shares
    if DROPS:
        stays, factor = kept(dropout, number, first, KEYS), accumulator_of(dropout[1], summaries)
        slopes, used = tl.where(stays, slopes * factor, 0.0), tl.where(stays, used * factor, 0.0)
    return tl.where(visible, used, 0.0), tl.where(visible, shares * (slopes - tl.load(summary + 2)[:, None]), 0.0)


@DotKernel
def query_gradients(
    query_rows: tl.tensor, grad_rows: tl.tensor, key_columns: tl.tensor, value_columns: tl.tensor,
    summaries: tl.tensor, mask: tl.tensor, spans: tl.tensor,
    key_rows: tl.tensor, to_query: tl.tensor, to_scores: tl.tensor,
    scale: tl.int64, threshold: tl.int64, factor: tl.int64, seed: tl.int64, call: tl.int64,
    heads: tl.int64, group: tl.int64, queries: tl.int64, keys: tl.int64, diagonal: tl.int64,
    mask_sample: tl.int64, mask_head: tl.int64, mask_row: tl.int64,
    span_sample: tl.int64, span_head: tl.int64, span_row: tl.int64,
    query_sample: tl.int64, query_head: tl.int64, query_row: tl.int64,
    WIDTH: tl.constexpr, LINE: tl.constexpr, VALUE_WIDTH: tl.constexpr, VALUE_LINE: tl.constexpr,
    GAP: tl.constexpr, DROPS: tl.constexpr, SEGMENT: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, MOST_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    COLUMNS: tl.constexpr = min(LINE, MOST_COLUMNS)
    PARTS: tl.constexpr = LINE // COLUMNS
    tiles, program, column = tl.cdiv(queries, ROWS), tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * COLUMNS
    own, first = program // tiles, (tiles - 1 - program % tiles) * ROWS
    sample, head, shared, index = own // heads, own % heads, own // group, first + tl.arange(0, ROWS)
    length, row, scaling = (
        tl.cdiv(keys, UNIT) * UNIT,
        own * tl.cdiv(queries, UNIT) * UNIT + first,
        accumulator_of(scale, summaries),
    )
    key_columns += shared * LINE * length
    value_columns += shared * VALUE_LINE * length
    operands = query_rows, grad_rows, key_columns, value_columns, summaries, length, scaling
    masking = spans, queries, keys, diagonal, (mask_sample, mask_head, mask_row), (span_sample, span_head, span_row)
    sight, low, high = sight_of(masking, sample, head, index, GAP)

    ended, sums = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range(low // KEYS, tl.cdiv(high, KEYS)):
        slopes = _go_back(
            operands, mask, sight, (threshold, factor, seed, call, keys), row, own * queries + index, block * KEYS,
            WIDTH, LINE, VALUE_WIDTH, VALUE_LINE, DROPS, KEYS,
        )[1]  # fmt: skip
        if to_scores is not None:
            rows = tl.where(column == 0, queries, 0)
            store_rows((to_scores + own * queries * keys, keys, first, rows, block * KEYS, keys), slopes)
        sums = weigh(slopes, key_rows + (shared * length + block * KEYS) * LINE + column, sums, LINE)
        if SEGMENT:
            full = (block + 1) * KEYS % SEGMENT == 0
            ended, sums = tl.where(full, ended + sums, ended), tl.where(full, 0.0, sums)
    to_query += aligned(sample * query_sample + head * query_head, WIDTH)
    store_rows((to_query, aligned(query_row, WIDTH), first, queries, column, WIDTH), (ended + sums) * scaling)


@triton.jit
def _stored(place: tl.tuple, like: tl.tensor) -> tl.tensor:
    """Other threads of the program may have stored the old totals, and may store the new ones."""
    pointers, inside = pointers_to(place, like)
    tl.debug_barrier()
    total = tl.load(pointers, inside, 0.0)
    tl.debug_barrier()
    return total


@DotKernel
def key_gradients(
    query_rows: tl.tensor, grad_rows: tl.tensor, key_columns: tl.tensor, value_columns: tl.tensor,
    summaries: tl.tensor, mask: tl.tensor, spans: tl.tensor, to_key: tl.tensor, to_value: tl.tensor,
    scale: tl.int64, threshold: tl.int64, factor: tl.int64, seed: tl.int64, call: tl.int64,
    heads: tl.int64, group: tl.int64, queries: tl.int64, keys: tl.int64, diagonal: tl.int64,
    mask_sample: tl.int64, mask_head: tl.int64, mask_row: tl.int64,
    span_sample: tl.int64, span_head: tl.int64, span_row: tl.int64,
    key_sample: tl.int64, key_head: tl.int64, key_row: tl.int64,
    value_sample: tl.int64, value_head: tl.int64, value_row: tl.int64, segment: tl.int64,
    WIDTH: tl.constexpr, LINE: tl.constexpr, VALUE_WIDTH: tl.constexpr, VALUE_LINE: tl.constexpr,
    GAP: tl.constexpr, DROPS: tl.constexpr, SEGMENT: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, MOST_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """And the values'. Where the widths differ, programs past the last columns repeat those, and store nothing."""
    COLUMNS: tl.constexpr = min(LINE, MOST_COLUMNS)
    VALUE_COLUMNS: tl.constexpr = min(VALUE_LINE, MOST_COLUMNS)
    PARTS: tl.constexpr = max(LINE // COLUMNS, VALUE_LINE // VALUE_COLUMNS)
    tiles, program, part = tl.cdiv(keys, KEYS), tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    shared, first = program // tiles, (program % tiles).to(tl.int32) * KEYS
    sample, shared_head = shared * group // heads, shared % (heads // group)
    column, value_column = (
        tl.minimum(part * COLUMNS, LINE - COLUMNS),
        tl.minimum(part * VALUE_COLUMNS, VALUE_LINE - VALUE_COLUMNS),
    )
    length, scaling = tl.cdiv(keys, UNIT) * UNIT, accumulator_of(scale, summaries)
    key_columns += shared * LINE * length
    value_columns += shared * VALUE_LINE * length
    operands = query_rows, grad_rows, key_columns, value_columns, summaries, length, scaling
    masking = spans, queries, keys, diagonal, (mask_sample, mask_head, mask_row), (span_sample, span_head, span_row)

    to_key += aligned(sample * key_sample + shared_head * key_head, WIDTH)
    to_value += aligned(sample * value_sample + shared_head * value_head, VALUE_WIDTH)
    of_keys = to_key, aligned(key_row, WIDTH), first, keys, part * COLUMNS, WIDTH
    of_values = to_value, aligned(value_row, VALUE_WIDTH), first, keys, part * VALUE_COLUMNS, VALUE_WIDTH

    # Registers can't hold the totals of ended segments too, so those wait in the results, which are float32.
    sums, value_sums = tl.zeros((KEYS, COLUMNS), tl.float32), tl.zeros((KEYS, VALUE_COLUMNS), tl.float32)
    if SEGMENT:
        store_rows(of_keys, sums)
        store_rows(of_values, value_sums)
    # No query before `nearest` sees these keys. Without segments, a head's tiles are one stretch.
    nearest, end = (tl.maximum(first - diagonal, 0) // ROWS).to(tl.int32), tl.cdiv(queries, ROWS).to(tl.int32)
    stretch = segment.to(tl.int32) // ROWS if SEGMENT else end
    for member in range(group.to(tl.int32)):
        own = shared * group + member
        for start in range(nearest // stretch * stretch, end, stretch):
            if SEGMENT:
                sums, value_sums = tl.zeros_like(sums), tl.zeros_like(value_sums)
            for tile in range(tl.maximum(start, nearest), tl.minimum(start + stretch, end)):
                index, row = tile * ROWS + tl.arange(0, ROWS), own * tl.cdiv(queries, UNIT) * UNIT + tile * ROWS
                sight, low, high = sight_of(masking, sample, shared_head * group + member, index, GAP)
                if GAP is None or (low < first + KEYS) & (first < high):
                    used, slopes = _go_back(
                        operands, mask, sight, (threshold, factor, seed, call, keys), row, own * queries + index, first,
                        WIDTH, LINE, VALUE_WIDTH, VALUE_LINE, DROPS, KEYS,
                    )  # fmt: skip
                    upstream = grad_rows + row * VALUE_LINE + value_column
                    value_sums = weigh(tl.trans(used), upstream, value_sums, VALUE_LINE)
                    sums = weigh(tl.trans(slopes), query_rows + row * LINE + column, sums, LINE)
            if SEGMENT:
                store_rows(of_keys, _stored(of_keys, sums) + sums)
                store_rows(of_values, _stored(of_values, value_sums) + value_sums)
    if SEGMENT:
        store_rows(of_keys, _stored(of_keys, sums) * scaling)
    else:
        store_rows(of_keys, sums * scaling)
        store_rows(of_values, value_sums)
