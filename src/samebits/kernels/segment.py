"""Ordered segment reduction. `reference.segment` states the order.

One launch finds every chunk but each segment's first, and one reduces them. The last reduces the first chunks, adds
those totals and stores. No more than one later chunk starts in any aligned window of CHUNK positions, so the window's
number names the chunk and no count has to reach the host.

A tile has one row for each accumulator: LANES neighbouring rows serve one segment.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels.arithmetic import combine, finish, identity, widen
from samebits.kernels.launch import Kernel, block_for, blocks
from samebits.kernels.terms import assert_in_range
from samebits.reference.order import CHUNK, Old, Reduce, Segments, accumulator


@triton.jit
def _fold(
    acc: tl.tensor, first: tl.tensor, count: tl.tensor,
    columns: tl.tensor, in_row: tl.tensor, stride: tl.tensor, size: tl.tensor,
    order: tl.tensor, source: tl.tensor, weights: tl.tensor, weight_stride: tl.tensor,
    REDUCE: tl.constexpr, LANES: tl.constexpr, UNROLL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Fold every LANES-th of the `count` terms from position `first` into each row of `acc`."""
    sound = count == count
    for step in range(0, tl.max(count), UNROLL * LANES):
        # Stage by stage, so that UNROLL loads are in flight before the first is needed.
        left = count - step
        terms, rows, addends = (), (), ()
        for u in tl.static_range(UNROLL):
            t = first + step + u * LANES
            if order is not None:
                t = tl.load(order + t, left > u * LANES)
            terms += (t,)
        for u in tl.static_range(UNROLL):
            if source is None:
                rows += (terms[u],)
            else:
                rows += (tl.load(source + terms[u], left > u * LANES, other=0),)
        for u in tl.static_range(UNROLL):
            live = left > u * LANES
            if source is not None:
                inside = rows[u].to(tl.int64).to(tl.uint64) < size.to(tl.uint64)
                sound &= inside
                live &= inside
            x = widen(tl.load(columns + rows[u].to(tl.int64) * stride, live & in_row))
            if weights is not None:
                x *= widen(tl.load(weights + terms[u] * weight_stride, left > u * LANES))
            addends += (x,)
        for u in tl.static_range(UNROLL):
            acc = tl.where(left > u * LANES, combine(acc, addends[u], REDUCE), acc)
    if source is not None:
        assert_in_range(sound, True)
    return acc


@triton.jit
def _tree(acc: tl.tensor, ROWS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Each segment's lanes added in pairs, with the total in all of them."""
    if LANES > 1:
        for level in tl.static_range(1, 6):
            if LANES >> level > 0:
                # A sum of two has one order, whatever the layout.
                acc = tl.sum(tl.reshape(acc, (ROWS // LANES, LANES >> level, 2)), 2)
        acc = tl.reshape(tl.broadcast_to(acc, (ROWS // LANES, LANES)), (ROWS, 1))
    return acc


@triton.jit
def _bounds(offsets: tl.tensor, s: tl.tensor, live: tl.tensor, terms: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # Clamped, because PyTorch does not check a sparse tensor's offsets.
    first = tl.minimum(tl.maximum(tl.load(offsets + s, live, other=0).to(tl.int64), 0), terms)
    end = tl.minimum(tl.load(offsets + s + 1, live, other=0).to(tl.int64), terms)
    return first, tl.maximum(end - first, 0)


@Kernel
def _find_chunks(
    chunks: tl.tensor, offsets: tl.tensor, segments: tl.int64, terms: tl.int64, search_steps: tl.int64,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """For each window, where its later chunk starts in it and that chunk's length (0 for none), in one word."""
    window = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = window * CHUNK < terms
    s, above = window * 0, window * 0 + segments
    for _ in range(search_steps):
        middle = (s + above) // 2
        reached = tl.load(offsets + middle) <= window * CHUNK
        s, above = tl.where(reached, middle, s), tl.where(reached, above, middle)
    first, count = _bounds(offsets, s, live, terms)
    skipped = (window - first // CHUNK) * CHUNK
    length = tl.where(skipped > 0, tl.minimum(tl.maximum(count - skipped, 0), CHUNK), 0)
    tl.store(chunks + window, (length * CHUNK + first % CHUNK).to(tl.int32), live)


@Kernel
def _reduce(
    out: tl.tensor, values: tl.tensor, totals: tl.tensor, chunks: tl.tensor,
    offsets: tl.tensor, order: tl.tensor, rows: tl.tensor, source: tl.tensor, weights: tl.tensor,
    segments: tl.int64, terms: tl.int64, size: tl.int64, vectors: tl.int64,
    out_o: tl.int64, out_n: tl.int64, out_w: tl.int64, values_o: tl.int64, values_e: tl.int64, values_w: tl.int64,
    weights_o: tl.int64, weights_e: tl.int64,
    LATER: tl.constexpr, REDUCE: tl.constexpr, OLD: tl.constexpr, CHUNK: tl.constexpr, LANES: tl.constexpr,
    VECTOR: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    # The width and the row strides arrive in units of VECTOR, which shows the compiler that wide loads are aligned.
    width = vectors * VECTOR
    windows = tl.cdiv(terms, CHUNK)
    down = tl.cdiv(windows if LATER else segments, ROWS // LANES).to(tl.int32)
    across = tl.cdiv(width, COLUMNS).to(tl.int32)
    program = tl.program_id(0)
    lane = tl.arange(0, ROWS)[:, None] % LANES
    r = (program % down).to(tl.int64) * (ROWS // LANES) + tl.arange(0, ROWS)[:, None] // LANES
    w = (program // down % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    o = (program // down // across).to(tl.int64)
    in_row = w < width
    columns = values + o * values_o * VECTOR + (w if VECTOR > 1 else w * values_w)
    if weights is not None:
        weights += o * weights_o

    if LATER:
        chunk = tl.load(chunks + r, r < windows, other=0)
        first, count = r * CHUNK + chunk % CHUNK, chunk // CHUNK
    else:
        first, count = _bounds(offsets, r, r < segments, terms)
        n = r if rows is None else tl.load(rows + r, count > 0, other=0).to(tl.int64)
        target = out + (o * out_o + n * out_n) * VECTOR + (w if VECTOR > 1 else w * out_w)

    if REDUCE == "last":
        live = (count > 0) & in_row
        t = tl.load(order + first + count - 1, count > 0, other=0)
        tl.store(target, tl.load(columns + t * (values_e * VECTOR), live), live)
    else:
        acc = _fold(
            identity(values, ROWS, COLUMNS, REDUCE), first + lane, tl.minimum(count, CHUNK).to(tl.int32) - lane,
            columns, in_row, values_e * VECTOR, size, order, source, weights, weights_e, REDUCE, LANES, UNROLL,
        )  # fmt: skip
        stores = (lane == 0) & in_row
        if LATER:
            tl.store(totals + (o * windows + r) * width + w, _tree(acc, ROWS, LANES), stores & (count > 0))
        else:
            if totals is not None:
                acc = _fold(
                    acc, first // CHUNK + 1 + lane, (tl.maximum(count - 1, 0) // CHUNK).to(tl.int32) - lane,
                    totals + o * windows * width + w, in_row, width, size, None, None, None, 0, REDUCE, LANES, UNROLL,
                )  # fmt: skip
            finish(target, _tree(acc, ROWS, LANES), count, stores & (r < segments), REDUCE, OLD)


def _vector(out: Tensor, values: Tensor, width: int) -> int:
    """Elements in the widest load that every row's alignment allows."""
    (out_o, out_n, out_w), (values_o, values_e, values_w) = out.stride(), values.stride()
    if out_w != 1 or values_w != 1:
        return 1
    factors = width | out_o | out_n | values_o | values_e | min(16 // values.element_size(), 8)
    return factors & -factors


def tile(width: int, vector: int, lanes: int, later: bool) -> tuple[int, int, int, int]:
    """Warps, rows, columns and unrolling. They change the speed, never the bits."""
    if lanes > 1:
        return 2, 64, 1, 4
    columns = block_for(width, 32 * vector)
    return 1, 32 * vector // columns, columns, 8


def segment_reduce(
    out: Tensor,
    values: Tensor,
    segments: Segments,
    reduce: Reduce,
    old: Old,
    source: Tensor | None = None,
    weights: Tensor | None = None,
    lanes: int = 1,
) -> None:
    """Reduce each segment in registers, to the bits of `reference.segment_reduce`. Lanes are for sums of width 1."""
    outer, _, width = out.shape
    offsets, terms, order, rows = segments
    count, windows = offsets.size(0) - 1, blocks(terms, CHUNK)
    if old == "zero" and rows is not None:
        out.zero_()
        old = "exclude"
    totals = chunks = None
    if windows > 1 and reduce != "last":
        chunks = out.new_empty(windows, dtype=torch.int32)
        _find_chunks(blocks(windows, 128), 4, chunks, offsets, count, terms, count.bit_length(), CHUNK, 128)
        totals = out.new_empty(outer * windows * width, dtype=accumulator(out.dtype))
    vector = _vector(out, values, width)
    (out_o, out_n, out_w), (values_o, values_e, values_w) = out.stride(), values.stride()
    weight_strides = (0, 0) if weights is None else (weights.stride(0) if weights.size(0) > 1 else 0, weights.stride(1))
    args = (
        out, values, totals, chunks, offsets, order, rows, source, weights,
        count, terms, values.size(1), width // vector,
        out_o // vector, out_n // vector, out_w, values_o // vector, values_e // vector, values_w, *weight_strides,
    )  # fmt: skip
    for later in (False,) if totals is None else (True, False):
        warps, down, columns, unroll = tile(width, vector, lanes, later)
        programs = outer * blocks(width, columns) * blocks(windows if later else count, down // lanes)
        _reduce(programs, warps, *args, later, reduce, old, CHUNK, lanes, vector, down, columns, unroll)
