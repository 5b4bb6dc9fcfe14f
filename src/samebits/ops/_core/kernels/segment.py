"""Ordered segment reduction. `reference.segment` states the order.

The first launch reduces every chunk, and stores the segments that have only one. The second joins the chunks of the
others. No more than one later chunk starts in any aligned window of CHUNK positions, so the window's number names the
chunk and no count has to reach the host.

A tile has one row for each accumulator: LANES neighbouring rows serve one segment.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.deferral import side_by_side
from samebits.ops._core.kernels.arithmetic import add_pairs, combine, finish, identity, widen
from samebits.ops._core.kernels.launch import Kernel, block_for, blocks, vector_for
from samebits.ops._core.kernels.terms import assert_in_range
from samebits.ops._core.reference import segment as reference
from samebits.ops._core.reference.order import Old, Reduce, Segments, accumulator, chunk_length


@triton.jit
def fold(
    acc: tl.tensor, first: tl.tensor, count: tl.tensor,
    columns: tl.tensor, in_row: tl.tensor, stride: tl.tensor, size: tl.tensor,
    order: tl.tensor, source: tl.tensor, weights: tl.tensor, weight_stride: tl.tensor,
    REDUCE: tl.constexpr, LANES: tl.constexpr, UNROLL: tl.constexpr, chosen: tl.tensor = None, width: tl.tensor = None,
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
                t = tl.load(order + t, left > u * LANES).to(tl.int64)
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
            if chosen is not None:
                x = tl.where(tl.load(chosen + rows[u].to(tl.int64) * width, live & in_row) == terms[u], x, 0)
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
        acc = add_pairs(acc, ROWS // LANES, LANES)
        acc = tl.reshape(tl.broadcast_to(acc, (ROWS // LANES, LANES)), (ROWS, 1))
    return acc


@triton.jit
def bounds(offsets: tl.tensor, s: tl.tensor, live: tl.tensor, terms: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # Clamped, because PyTorch does not check a sparse tensor's offsets.
    first = tl.minimum(tl.maximum(tl.load(offsets + s, live, other=0).to(tl.int64), 0), terms)
    end = tl.minimum(tl.load(offsets + s + 1, live, other=0).to(tl.int64), terms)
    return first, tl.maximum(end - first, 0)


@triton.jit
def _note_owners(
    owners: tl.tensor, window: tl.tensor, windows: tl.tensor, offsets: tl.tensor, segments: tl.tensor, steps: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Store the segment that holds each window's first position. Programs that share a window store the same."""
    s, above = window * 0, window * 0 + segments
    for _ in range(steps):
        middle = (s + above) >> 1
        reached = tl.load(offsets + middle) <= window * CHUNK
        s, above = tl.where(reached, middle, s), tl.where(reached, above, middle)
    tl.store(owners + window, s, window < windows)
    tl.debug_barrier()


@Kernel
def _reduce(
    out: tl.tensor, values: tl.tensor, work: tl.tensor,
    offsets: tl.tensor, order: tl.tensor, rows: tl.tensor, source: tl.tensor, weights: tl.tensor, chosen: tl.tensor,
    segments: tl.int64, terms: tl.int64, windows: tl.int64, search_steps: tl.int64, size: tl.int64, vectors: tl.int64,
    out_o: tl.int64, out_n: tl.int64, out_w: tl.int64, values_o: tl.int64, values_e: tl.int64, values_w: tl.int64,
    weights_o: tl.int64, weights_e: tl.int64, down: tl.int64, across: tl.int64,
    JOIN: tl.constexpr, REDUCE: tl.constexpr, OLD: tl.constexpr, CHUNK: tl.constexpr, LANES: tl.constexpr,
    VECTOR: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    # The width and the row strides arrive in units of VECTOR, which shows the compiler that wide loads are aligned.
    width = vectors * VECTOR
    EACH: tl.constexpr = ROWS // LANES
    program = tl.program_id(0)
    block = program // across.to(tl.int32)
    o = block // down.to(tl.int32)
    w = (program - block * across.to(tl.int32)).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    top = (block - o * down.to(tl.int32)).to(tl.int64) * EACH
    o = o.to(tl.int64)
    lane, r = tl.arange(0, ROWS)[:, None] % LANES, top + tl.arange(0, ROWS)[:, None] // LANES
    in_row = w < width

    # Windows come first in the grid, since their chunks take longest. Segments follow, from the next whole tile.
    window_rows = tl.cdiv(windows, EACH) * EACH
    is_window = top < window_rows
    # The workspace holds each window's owner, then for each o and window the totals of its chunk and the first chunk.
    owners = work.to(tl.pointer_type(tl.int64))
    totals = work + tl.cdiv(windows, 4) * 8 + o * windows * 2 * width + w
    if not JOIN and is_window:
        _note_owners(owners, top + tl.arange(0, EACH), windows, offsets, segments, search_steps, CHUNK)
    exists = tl.where(is_window, r < windows, r - window_rows < segments)
    s = tl.where(is_window, tl.load(owners + r, is_window & exists, other=0), r - window_rows)
    first, count = bounds(offsets, s, exists, terms)
    second = first // CHUNK + 1  # the window of the segment's second chunk
    long = count > CHUNK

    acc = identity(values, ROWS, COLUMNS, REDUCE)
    columns = values + o * values_o * VECTOR + (w if VECTOR > 1 else w * values_w)
    if JOIN:
        done = long & (r == second)
        head = done & (lane == 0) & in_row
        acc = tl.where(head, tl.load(totals + (r * 2 + 1) * width, head), acc)
        later = tl.where(done, (count - 1) // CHUNK, 0).to(tl.int32)
        acc = fold(
            acc, r + lane, later - lane, totals, in_row, 2 * width, size, None, None, None, 0, REDUCE, LANES, UNROLL
        )  # fmt: skip
        acc = _tree(acc, ROWS, LANES)
    elif REDUCE == "last":
        done = count > 0
        acc = tl.load(
            columns + tl.load(order + first + count - 1, done).to(tl.int64) * (values_e * VECTOR), done & in_row
        )
    else:
        skipped = tl.where(is_window, (r + 1 - second) * CHUNK, 0)
        length = tl.where(is_window & (skipped <= 0), 0, tl.maximum(tl.minimum(count - skipped, CHUNK), 0))
        if weights is not None:
            weights += o * weights_o
        if chosen is not None:
            chosen += w
        acc = fold(
            acc, first + skipped + lane, length.to(tl.int32) - lane, columns, in_row, values_e * VECTOR, size,
            order, source, weights, weights_e, REDUCE, LANES, UNROLL, chosen, width,
        )  # fmt: skip
        acc = _tree(acc, ROWS, LANES)
        slot = tl.where(is_window, r * 2, second * 2 + 1)
        tl.store(totals + slot * width, acc, long & (length > 0) & (lane == 0) & in_row)
        done = exists & ~long & ~is_window

    n = s if rows is None else tl.load(rows + s, done, other=0).to(tl.int64)
    target = out + (o * out_o + n * out_n) * VECTOR + (w if VECTOR > 1 else w * out_w)
    if REDUCE == "last":
        tl.store(target, acc, done & in_row)
    else:
        finish(target, acc, count, done & (lane == 0) & in_row, REDUCE, OLD)


def vectorised(out: Tensor, values: Tensor) -> tuple[int, tuple[int, ...]]:
    """The elements in one load, and the strides of both tensors, with those of whole rows in units of it."""
    (out_o, out_n, out_w), (values_o, values_e, values_w) = out.stride(), values.stride()
    vector = vector_for(values, out.size(2), out_o, out_n, values_o, values_e) if out_w == values_w == 1 else 1
    return vector, (out_o // vector, out_n // vector, out_w, values_o // vector, values_e // vector, values_w)


def tile(width: int, vector: int, lanes: int, join: bool) -> tuple[int, int, int, int]:
    """Warps, rows, columns and unrolling. They change the speed, never the bits."""
    if join:
        # Few windows have anything to join, and each that does is one long chain: keep many loads in flight.
        # Twice as many would take seconds to compile.
        columns = block_for(width, 256)
        return 8, 256 // columns, columns, 16 if lanes == 1 else 8
    if lanes > 1:
        return 4, 128, 1, 2
    columns = block_for(width, 64 * vector)
    return 1, max(32 * vector // columns, 1), columns, 4


@kernel_for(reference.segment_reduce)
@side_by_side
def segment_reduce(
    out: Tensor,
    values: Tensor,
    segments: Segments,
    reduce: Reduce,
    old: Old,
    source: Tensor | None = None,
    weights: Tensor | None = None,
    lanes: int = 1,
    chosen: Tensor | None = None,
    chunk: int | None = None,
) -> None:
    """Reduce each segment in registers, to the bits of `reference.segment_reduce`. Lanes are for sums of width 1."""
    outer, _, width = out.shape
    offsets, terms, order, rows = segments
    if old == "zero" and rows is not None:
        out.zero_()
        old = "exclude"
    count, chunk = offsets.size(0) - 1, chunk or chunk_length(lanes)
    windows = blocks(terms, chunk) if terms > chunk and reduce != "last" else 0
    work = out.new_empty(blocks(windows, 4) * 8 + outer * windows * 2 * width + 1, dtype=accumulator(out.dtype))
    vector, strides = vectorised(out, values)
    weight_strides = (0, 0) if weights is None else (weights.stride(0) if weights.size(0) > 1 else 0, weights.stride(1))
    args = (
        out, values, work, offsets, order, rows, source, weights, chosen,
        count, terms, windows, count.bit_length(), values.size(1), width // vector,
        *strides, *weight_strides,
    )  # fmt: skip
    for join in (False, True) if windows else (False,):
        warps, height, columns, unroll = tile(width, vector, lanes, join)
        each, across = height // lanes, blocks(width, columns)
        down = blocks(windows, each) + (0 if join else blocks(count, each))
        _reduce(
            outer * down * across, warps, *args, down, across,
            join, reduce, old, chunk, lanes, vector, height, columns, unroll,
        )  # fmt: skip
