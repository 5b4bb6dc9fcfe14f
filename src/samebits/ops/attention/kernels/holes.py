"""Attention on a GPU for queries with *holes*: hidden or faint keys between the keys that count.

A hole would take up a place in a tensor core's group. So a program lists a query's visible keys, and takes its chunks
from that list, which gives the bits of a call without the holes. Faint keys after the origin go last in the list.
Queries share a pass if each one's list starts the next one's, as under padding. Others, as in a tree, take turns.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor, int32

from samebits.ops._core.kernels.arithmetic import accumulator_of
from samebits.ops._core.kernels.launch import DotKernel
from samebits.ops.attention.kernels.chunks import add_chunks, empty_state, is_spoiled, load_tile, store_results
from samebits.ops.attention.kernels.spans import BIASED, CONTINUED, HAS_FAINT, classify, load_bias

_MOST_PROGRAMS = 1024
# Keys that are listed at a time, and tiles that are searched for holes at a time.
_KEYS, _TILES = tl.constexpr(1024), tl.constexpr(8)


@triton.jit
def _locate(
    tile: tl.tensor, row: tl.tensor, samples: tl.tensor, heads: tl.tensor, queries: tl.tensor,
    PARTS: tl.constexpr, PACKED: tl.constexpr, QUERIES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The tile's sample and first head, its rows' queries, and which of them exist. The last queries come first."""
    packs = heads.to(tl.int32) // PACKED
    pack, later = tile // PARTS % (samples.to(tl.int32) * packs), tile // PARTS // (samples.to(tl.int32) * packs)
    index = (tl.cdiv(queries.to(tl.int32), QUERIES) - 1 - later) * QUERIES + row // PACKED
    return pack // packs, pack % packs * PACKED, index, (row < QUERIES * PACKED) & (index >= 0) & (index < queries)


@triton.jit
def _list_keys(listing: tl.tensor, mask_row: tl.tensor, span: tl.tensor, GAP: tl.constexpr) -> tl.tensor:
    """Write one row's list, and return its origin's place in it."""
    first, origin, end = tl.load(span), tl.load(span + 1), tl.load(span + 4)
    highest = tl.load(span + 6).to(tl.float32, bitcast=True)
    sweeps = tl.where((tl.load(span + 7) & HAS_FAINT) != 0, 2, 1)
    count, early = 0, 0
    # The program's threads read what the others write.
    tl.debug_barrier()
    for sweep in range(sweeps):
        for at in range(first, end, _KEYS):
            key = at + tl.arange(0, _KEYS)
            visible, strong = classify(load_bias(mask_row + key, key < end), highest, GAP)
            taken = (visible & ((strong | (key < origin)) == (sweep == 0))).to(tl.int32)
            tl.store(listing + count + tl.cumsum(taken, 0) - 1, key, taken != 0)
            count += tl.sum(taken)
            if at < origin:
                early += tl.sum(tl.where(key < origin, taken, 0))
    tl.debug_barrier()
    return early


@DotKernel
def attend_listed(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, mask: tl.tensor, spans: tl.tensor,
    out: tl.tensor, logsumexp: tl.tensor, lists: tl.tensor,
    scale: tl.int64, samples: tl.int64, heads: tl.int64, group: tl.int64, queries: tl.int64, keys: tl.int64,
    query_sample: tl.int64, query_head: tl.int64, query_row: tl.int64,
    key_sample: tl.int64, key_head: tl.int64, key_row: tl.int64,
    value_sample: tl.int64, value_head: tl.int64, value_row: tl.int64,
    out_sample: tl.int64, out_head: tl.int64, out_row: tl.int64,
    mask_sample: tl.int64, mask_head: tl.int64, mask_row: tl.int64,
    span_sample: tl.int64, span_head: tl.int64, span_row: tl.int64,
    WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, COLUMNS: tl.constexpr, VALUE_COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr, PRECISION: tl.constexpr, ROWS: tl.constexpr, PACKED: tl.constexpr, VECTOR: tl.constexpr,
    STAGES: tl.constexpr, GAP: tl.constexpr,
) -> None:  # fmt: skip
    QUERIES: tl.constexpr = ROWS // PACKED
    PARTS: tl.constexpr = (VALUE_WIDTH + VALUE_COLUMNS - 1) // VALUE_COLUMNS

    program, programs, row = tl.program_id(0), tl.num_programs(0), tl.arange(0, ROWS)
    tiles = samples.to(tl.int32) * (heads.to(tl.int32) // PACKED) * tl.cdiv(queries.to(tl.int32), QUERIES) * PARTS
    listing = lists + program * keys

    # Most masks have no holes, and then this is all that runs.
    found = tl.zeros((_TILES, ROWS), tl.int32)
    for nearest in range(program, tiles, programs * _TILES):
        some = nearest + tl.arange(0, _TILES)[:, None] * programs
        owners, first_heads, places, exist = _locate(
            some, row[None, :], samples, heads, queries, PARTS, PACKED, QUERIES
        )
        offsets = owners * span_sample + (first_heads + row[None, :] % PACKED) * span_head + places * span_row
        found |= tl.load(spans + offsets + 5, exist, 0)

    for tile in range(program, tl.where(tl.max(found) > 0, tiles, 0), programs):
        sample, first_head, index, exists = _locate(tile, row, samples, heads, queries, PARTS, PACKED, QUERIES)
        head, shared_head = first_head + row % PACKED, first_head // group.to(tl.int32)
        value_start = tile % PARTS * VALUE_COLUMNS
        own_key = key + (sample * key_sample + shared_head * key_head) * VECTOR
        own_value = value + (sample * value_sample + shared_head * value_head) * VECTOR
        own_spans, own_mask = spans + sample * span_sample, mask + sample * mask_sample
        span = own_spans + head * span_head + index * span_row
        count, flags = tl.load(span + 5, exists, 0), tl.load(span + 7, exists, 0)

        # The last row that waits leads a pass, through its own keys.
        leader = tl.max(tl.where(count > 0, row, -1))
        while leader >= 0:
            leading_head, leading_index = first_head + leader % PACKED, tl.sum(tl.where(row == leader, index, 0))
            leading_span = own_spans + leading_head * span_head + leading_index * span_row
            leading_mask = own_mask + leading_head * mask_head + leading_index * mask_row
            start = -(-_list_keys(listing, leading_mask, leading_span, GAP) & (CHUNK - 1))
            high = tl.load(leading_span + 5)

            alike = (row <= leader) & ((head == leading_head) | (span_head == 0))
            apart = tl.max(tl.where(alike & (index < leading_index) & ((flags & CONTINUED) == 0), index, -1))
            active = alike & (index > apart) & (count > 0)
            common_end = tl.where(start == 0, tl.min(tl.where(active, count, high)), 0)
            biased = tl.max(tl.where(active, flags & BIASED, 0)) > 0

            query_rows = (sample * query_sample + head * query_head + index * query_row) * VECTOR
            q = load_tile(query, query_rows, active, 0, COLUMNS, WIDTH)
            asking = q, query, query_rows, active, accumulator_of(scale, logsumexp)
            asked = own_key, key_row * VECTOR, own_value, value_row * VECTOR, value_start, 0, high
            listed = listing, own_mask + head * mask_head + tl.minimum(index, queries - 1) * mask_row, biased
            rows = tl.zeros((ROWS,), tl.int32), count, common_end
            # Triton divides the stages between the list and the keys.
            state = add_chunks(
                empty_state(ROWS, VALUE_COLUMNS), asking, asked, rows, None, listed, start, high,
                WIDTH, VALUE_WIDTH, CHUNK, PRECISION, 2 * STAGES - 1,
            )  # fmt: skip

            done = active & ((count == high) | ~is_spoiled(state))
            out_rows = out + (sample * out_sample + head * out_head + index * out_row) * VECTOR
            logsumexps = logsumexp + (sample * heads + head) * queries + index
            store_results(state, out_rows, logsumexps, done, value_start, VALUE_WIDTH)
            count = tl.where(done, 0, count)
            leader = tl.max(tl.where(count > 0, row, -1))


def new_lists(tiles: int, key: Tensor, mask: Tensor) -> Tensor:
    """A list for each program. Together they take no more memory than the mask or the keys, to within one list."""
    samples, heads, keys, width = key.shape
    room = max(mask.shape[0] * mask.shape[1] * mask.shape[2], samples * heads * width * key.itemsize) // int32.itemsize
    return key.new_empty((min(tiles, room + 1, _MOST_PROGRAMS), keys), dtype=int32)
