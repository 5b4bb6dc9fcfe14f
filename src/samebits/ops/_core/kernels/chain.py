"""Reduces each segment in one chain. `reference.chain` states the order.

A chain can't be shared between programs, so long ones get a second launch, which keeps many loads in flight. It finds
them as `segment.py` does: a long segment belongs to the first aligned window of LONG positions that starts inside it.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.deferral import side_by_side
from samebits.ops._core.kernels.arithmetic import finish, identity, widen
from samebits.ops._core.kernels.launch import ROCM, DotKernel, block_for, blocks
from samebits.ops._core.kernels.segment import bounds, fold, tile, vectorised
from samebits.ops._core.kernels.terms import assert_in_range
from samebits.ops._core.reference import chain as reference
from samebits.ops._core.reference.order import Old, Reduce, Segments

LONG, LONG_COLUMNS, LONG_STEP = 512, 32, 128


@triton.jit
def _long_sum(
    first: tl.tensor, count: tl.tensor, columns: tl.tensor, in_row: tl.tensor, stride: tl.tensor, size: tl.tensor,
    order: tl.tensor, source: tl.tensor, weights: tl.tensor, weight_stride: tl.tensor, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`fold` for one sum in float32. An IEEE product with ones adds in order, and all threads share in its loads."""
    total = identity(columns, 16, columns.shape[1], "sum")
    nothing, ones = identity(columns, STEP, columns.shape[1], "sum"), tl.full((16, STEP), 1, tl.float32)
    for done in tl.range(0, count, STEP, num_stages=3):
        at = done + tl.arange(0, STEP)[:, None]
        live, term = at < count, first + at
        if order is not None:
            term = tl.load(order + term, live, other=0).to(tl.int64)
        row = term
        if source is not None:
            row = tl.load(source + term, live, other=0).to(tl.int64)
            inside = row.to(tl.uint64) < size.to(tl.uint64)
            assert_in_range(inside, True)
            live &= inside
        x = widen(tl.load(columns + row * stride, live & in_row, other=0))
        if weights is not None:
            x *= widen(tl.load(weights + term * weight_stride, live, other=0))
        total = tl.dot(ones, tl.where(live, x, nothing), total, input_precision="ieee")
    return total


@DotKernel
def _chains(
    out: tl.tensor, values: tl.tensor,
    offsets: tl.tensor, order: tl.tensor, rows: tl.tensor, source: tl.tensor, weights: tl.tensor,
    segments: tl.int64, terms: tl.int64, search_steps: tl.int64, size: tl.int64, vectors: tl.int64,
    out_o: tl.int64, out_n: tl.int64, out_w: tl.int64, values_o: tl.int64, values_e: tl.int64, values_w: tl.int64,
    weights_o: tl.int64, weights_e: tl.int64, down: tl.int64, across: tl.int64,
    BY_WINDOW: tl.constexpr, BY_PRODUCT: tl.constexpr, REDUCE: tl.constexpr, OLD: tl.constexpr, LONG: tl.constexpr,
    VECTOR: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    block = program // across.to(tl.int32)
    o = (block // down.to(tl.int32)).to(tl.int64)
    w = (program % across.to(tl.int32)).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    s = (block - o * down) * ROWS + tl.arange(0, ROWS)[:, None]
    if BY_WINDOW:
        start, s, above = s * LONG, s * 0, s * 0 + segments
        for _ in range(search_steps):
            middle = (s + above) >> 1
            reached = tl.load(offsets + middle) <= start
            s, above = tl.where(reached, middle, s), tl.where(reached, above, middle)
        first, count = bounds(offsets, s, s < segments, terms)
        mine = (count > LONG) & (first <= start) & (start - first < LONG)
    else:
        first, count = bounds(offsets, s, s < segments, terms)
        mine = (s < segments) & (count <= LONG)

    in_row = w < vectors * VECTOR
    columns = values + o * values_o * VECTOR + (w if VECTOR > 1 else w * values_w)
    if weights is not None:
        weights += o * weights_o
    length = tl.where(mine, count, 0).to(tl.int32)
    if BY_PRODUCT:
        total = _long_sum(
            first, tl.max(length), columns, in_row, values_e * VECTOR, size,
            order, source, weights, weights_e, UNROLL,
        )  # fmt: skip
        # Its rows are all the same.
        line = tl.arange(0, 16)[:, None]
        mine, w = mine & (line == 0), w + 0 * line
    else:
        total = fold(
            identity(values, ROWS, COLUMNS, REDUCE), first, length, columns, in_row, values_e * VECTOR, size,
            order, source, weights, weights_e, REDUCE, 1, UNROLL,
        )  # fmt: skip
    n = s if rows is None else tl.load(rows + s, mine, other=0).to(tl.int64)
    target = out + (o * out_o + n * out_n) * VECTOR + (w if VECTOR > 1 else w * out_w)
    finish(target, total, count, mine & in_row, REDUCE, OLD)


@kernel_for(reference.chain_reduce)
@side_by_side
def chain_reduce(
    out: Tensor, values: Tensor, segments: Segments, reduce: Reduce, old: Old,
    source: Tensor | None = None, weights: Tensor | None = None,
) -> None:  # fmt: skip
    outer, _, width = out.shape
    offsets, terms, order, rows = segments
    if old == "zero" and rows is not None:
        out.zero_()
        old = "exclude"
    count = offsets.size(0) - 1
    weight_strides = (0, 0) if weights is None else (weights.stride(0) if weights.size(0) > 1 else 0, weights.stride(1))
    vector, strides = vectorised(out, values)
    # The interpreter's products have another order, and AMD's go through matrix cores.
    adds = reduce in ("sum", "mean") and values.dtype != torch.float64 and not (ROCM or triton.knobs.runtime.interpret)
    for by_window in (False, True) if terms > LONG else (False,):
        warps, height, columns, unroll = tile(width, vector, 1, False)
        if by_window:
            height, columns = 1, max(block_for(width, LONG_COLUMNS), 16)
            warps, unroll = (4, LONG_STEP) if adds else (1, 16)
        down, across = blocks(terms, LONG) if by_window else blocks(count, height), blocks(width, columns)
        _chains(
            outer * down * across, warps, out, values, offsets, order, rows, source, weights,
            count, terms, count.bit_length(), values.size(1), width // vector, *strides, *weight_strides, down, across,
            by_window, by_window and adds, reduce, old, LONG, vector, height, columns, unroll,
        )  # fmt: skip
