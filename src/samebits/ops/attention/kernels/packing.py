"""Prepares the operands of attention across hardware, in time and memory that are linear in the lengths.

A product without tensor cores reads shared memory quickly only if its right factor has dense rows, so keys are
transposed first. Copies are in float32 and padded with zeros, which spares the products all masks and conversions.
"""

from __future__ import annotations

import triton.language as tl
from torch import Tensor, float32, int32

from samebits.ops._core.kernels.arithmetic import divide, split_four, widen
from samebits.ops._core.kernels.launch import Kernel, blocks

# Copies have a multiple of this many rows, which every tile divides.
UNIT = tl.constexpr(64)


@Kernel
def _pack_heads(
    source: tl.tensor, copy: tl.tensor, transposed: tl.tensor, spoiled: tl.tensor,
    heads: tl.int64, length: tl.int64, width: tl.int64,
    sample_step: tl.int64, head_step: tl.int64, row_step: tl.int64, column_step: tl.int64,
    LINE: tl.constexpr, FINITE: tl.constexpr,
) -> None:  # fmt: skip
    COLUMNS: tl.constexpr = min(LINE, 32)
    units = tl.cdiv(length, UNIT)
    head, row = tl.program_id(0) // units, tl.program_id(0) % units * UNIT + tl.arange(0, UNIT)
    source += head // heads * sample_step + head % heads * head_step
    found = tl.zeros((UNIT, COLUMNS), tl.int32)
    for start in range(0, LINE, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = (row[:, None] < length) & (column < width)
        x = widen(tl.load(source + row[:, None] * row_step + column * column_step, inside, 0.0))
        finite = tl.abs(x) < float("inf")
        found |= (~finite).to(tl.int32)
        if transposed is not None:
            tl.store(transposed + (head * LINE + column) * units * UNIT + row[:, None], x)
        if copy is not None:
            tl.store(
                copy + (head * units * UNIT + row[:, None]) * LINE + column, tl.where(finite, x, 0.0) if FINITE else x
            )
    if spoiled is not None:
        tl.store(spoiled + head * units * UNIT + row, tl.max(found, 1))


def _new(x: Tensor, line: int) -> Tensor:
    return x.new_empty(x.shape[0] * x.shape[1] * blocks(x.shape[2], UNIT.value) * UNIT.value * line, dtype=float32)


def _pack(x: Tensor, line: int, finite: bool, *targets: Tensor | None) -> None:
    samples, heads, length, width = x.shape
    programs = samples * heads * blocks(length, UNIT.value)
    _pack_heads(programs, 4, x, *targets, heads, length, width, *x.stride(), line, finite)


def as_rows(x: Tensor, line: int, finite: bool) -> Tensor:
    """Each head as [rows, `line`]. If `finite`, with zeros for its infinities and NaN."""
    _pack(x, line, finite, copy := _new(x, line), None, None)
    return copy


def as_columns(x: Tensor, line: int) -> Tensor:
    """Each head as [`line`, rows]."""
    _pack(x, line, False, None, transposed := _new(x, line), None)
    return transposed


def both_ways(x: Tensor, line: int) -> tuple[Tensor, Tensor]:
    """As finite rows, and as columns."""
    _pack(x, line, True, copy := _new(x, line), transposed := _new(x, line), None)
    return copy, transposed


def as_marked_rows(x: Tensor, line: int) -> tuple[Tensor, Tensor]:
    """As finite rows, and which of them were not."""
    _pack(x, line, True, copy := _new(x, line), None, spoiled := _new(x, 1).view(int32))
    return copy, spoiled


@Kernel
def _sum_up_queries(
    grad: tl.tensor, out: tl.tensor, statistics: tl.tensor, summaries: tl.tensor,
    heads: tl.int64, queries: tl.int64, width: tl.int64,
    grad_sample: tl.int64, grad_head: tl.int64, grad_row: tl.int64, grad_column: tl.int64,
    out_sample: tl.int64, out_head: tl.int64, out_row: tl.int64, out_column: tl.int64,
) -> None:  # fmt: skip
    units = tl.cdiv(queries, UNIT)
    head, row = tl.program_id(0) // units, tl.program_id(0) % units * UNIT + tl.arange(0, UNIT)
    grad += head // heads * grad_sample + head % heads * grad_head
    out += head // heads * out_sample + head % heads * out_head
    mean, spoiled = tl.zeros((UNIT,), tl.float32), tl.zeros((UNIT, 4), tl.int32)
    for start in range(0, width, 4):
        column = start + tl.arange(0, 4)[None, :]
        inside = (row[:, None] < queries) & (column < width)
        upstream = widen(tl.load(grad + row[:, None] * grad_row + column * grad_column, inside, 0.0))
        results = split_four(widen(tl.load(out + row[:, None] * out_row + column * out_column, inside, 0.0)))
        spoiled |= (~(tl.abs(upstream) < float("inf"))).to(tl.int32)
        slopes = split_four(upstream)
        for at in tl.static_range(4):
            mean = tl.fma(slopes[at], results[at], mean)
    statistics += (head * queries + row) * 2
    total = tl.load(statistics + 1, row < queries, 1.0)
    inverse = divide(tl.full((UNIT,), 1, tl.float32), total)
    summaries += (head * units * UNIT + row) * 3
    tl.store(summaries, tl.load(statistics, row < queries, 0.0))
    tl.store(summaries + 1, tl.where(tl.max(spoiled, 1) > 0, float("nan"), inverse))
    tl.store(summaries + 2, mean)


def summaries_of(grad: Tensor, out: Tensor, statistics: Tensor) -> Tensor:
    """For each query: its highest score, the inverse of its weights' total, and its result times its gradient."""
    (samples, heads, queries, width), summaries = out.shape, _new(out, 3)
    programs = samples * heads * blocks(queries, UNIT.value)
    _sum_up_queries(programs, 2, grad, out, statistics, summaries, heads, queries, width, *grad.stride(), *out.stride())
    return summaries
