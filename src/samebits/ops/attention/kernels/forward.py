"""Attention on a GPU, where a query's bits depend only on itself and on the keys that it sees.

A tensor core adds keys in groups, and a running maximum depends on where chunks start. So a query counts its chunks
from its *origin*, its first visible key. A tile's rows go through the keys together if their origins are whole chunks
apart, as under any padding. Other rows, as where two packed sequences meet, take another pass. Under a sliding window
each query has its own origin, so a tile takes queries that are a chunk apart. Queries with hidden keys between
their visible ones get zeros here, and then their results from `holes.py`.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.kernels.arithmetic import accumulator_of
from samebits.ops._core.kernels.launch import ROCM, DotKernel, block_for, blocks, float_bits
from samebits.ops.attention.kernels.chunks import LOG2_E, add_chunks, empty_state, is_spoiled, load_tile, store_results
from samebits.ops.attention.kernels.holes import attend_listed, new_lists
from samebits.ops.attention.kernels.spans import PLAIN, spans_of
from samebits.ops.attention.layouts import in_rows, steps_of
from samebits.ops.attention.reference import forward as reference

_FAR = tl.constexpr(2**31 - 1)
# Heads whose tiles start together, the longest first. Their keys share the L2 cache.
_TOGETHER = tl.constexpr(16)
# Between keys, so that offsets within a chunk fit 32 bits.
_LONGEST_STEP = 1 << 24


class Shape(NamedTuple):
    """The kernel's constants and warps. Those that change bits depend on the dtype, the widths and the GPU alone."""

    width: int
    value_width: int
    columns: int  # of the queries and keys, in one product
    value_columns: int  # of the result, in one program
    chunk: int
    precision: str
    rows: int
    packed: int  # heads in a tile, which share their keys
    vector: int  # the unit of the strides
    stages: int
    registers: int
    warps: int


@triton.jit
def _slides(spans: tl.tensor, step: tl.tensor, count: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Whether these queries' origins move so often that a pass for each would cost more than tiles that stride."""
    sampled = spans + tl.arange(0, 32) * (count - 1) // 32 * step
    origin, end, following = tl.load(sampled + 1), tl.load(sampled + 2), tl.load(sampled + step + 1)
    in_turn = tl.sum(tl.where((following != origin) & (end > 0), end - origin + CHUNK, 0).to(tl.float32)) * count / 32
    return in_turn > 1.5 * CHUNK * (tl.max(end) - tl.min(origin))


@DotKernel
def _attend(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, mask: tl.tensor, spans: tl.tensor,
    out: tl.tensor, logsumexp: tl.tensor,
    scale: tl.int64, samples: tl.int64, heads: tl.int64, group: tl.int64,
    queries: tl.int64, keys: tl.int64, diagonal: tl.int64,
    query_sample: tl.int64, query_head: tl.int64, query_row: tl.int64,
    key_sample: tl.int64, key_head: tl.int64, key_row: tl.int64,
    value_sample: tl.int64, value_head: tl.int64, value_row: tl.int64,
    out_sample: tl.int64, out_head: tl.int64, out_row: tl.int64,
    mask_sample: tl.int64, mask_head: tl.int64, mask_row: tl.int64,
    span_sample: tl.int64, span_head: tl.int64, span_row: tl.int64,
    WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, COLUMNS: tl.constexpr, VALUE_COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr, PRECISION: tl.constexpr, ROWS: tl.constexpr, PACKED: tl.constexpr, VECTOR: tl.constexpr,
    STAGES: tl.constexpr, REGISTERS: tl.constexpr,
) -> None:  # fmt: skip
    QUERIES: tl.constexpr = ROWS // PACKED
    PARTS: tl.constexpr = (VALUE_WIDTH + VALUE_COLUMNS - 1) // VALUE_COLUMNS

    length, packs = queries.to(tl.int32), heads.to(tl.int32) // PACKED
    tiles, program = tl.cdiv(length, QUERIES), tl.program_id(0) // PARTS
    value_start = tl.program_id(0) % PARTS * VALUE_COLUMNS
    earlier = program // tiles // _TOGETHER * _TOGETHER
    together, place = tl.minimum(_TOGETHER, samples.to(tl.int32) * packs - earlier), program - earlier * tiles
    tile, pack = tiles - 1 - place // together, earlier + place % together
    sample, first_head = pack // packs, pack % packs * PACKED
    shared_head = first_head // group.to(tl.int32)
    key += (sample * key_sample + shared_head * key_head) * VECTOR
    value += (sample * value_sample + shared_head * value_head) * VECTOR
    row = tl.arange(0, ROWS)
    slot, head = row // PACKED, first_head + row % PACKED

    # CHUNK tiles share a stretch of queries, and all of them come to the same choice of how to divide it.
    base, turn = tile // CHUNK * CHUNK * QUERIES, tile % CHUNK
    count, sliding = tl.minimum(length - base, CHUNK * QUERIES), tile < 0
    if spans is not None:
        spans += sample * span_sample
        if count > CHUNK:
            sliding = _slides(spans + first_head * span_head + base * span_row, span_row, count, CHUNK)

    while turn < CHUNK:
        index = base + tl.where(sliding, turn + slot * CHUNK, turn * QUERIES + slot)
        waiting = (slot < QUERIES) & (index < length)
        if spans is None:
            first, origin = tl.zeros((ROWS,), tl.int32), tl.zeros((ROWS,), tl.int32)
            end = tl.minimum(keys, index + diagonal + 1).to(tl.int32)
        else:
            span = spans + head * span_head + index * span_row
            first, origin = tl.load(span, waiting, 0), tl.load(span + 1, waiting, 0)
            end, floors = tl.load(span + 2, waiting, 0), tl.load(span + 3, waiting, PLAIN)

        # The first row that waits leads a pass. It goes alone once a pass has met an infinity or a NaN.
        leader, alone = 0, tile < 0
        while leader < ROWS:
            # The pass reads the keys from `low` to `high`, in chunks from `start`. All its rows see those before
            # `common_end`, which is -1 if the mask must be read.
            leads = row == leader
            if spans is None:
                active = waiting & (leads | ~alone)
                nearest, farthest = base + turn * QUERIES + leader // PACKED, base + turn * QUERIES + QUERIES - 1
                low, start = 0, 0
                high = tl.minimum(keys, tl.where(alone, nearest, farthest) + diagonal + 1).to(tl.int32)
                common_end = tl.minimum(keys, nearest + diagonal + 1).to(tl.int32)
            else:
                phase = tl.sum(tl.where(leads, origin, 0))
                active = waiting & tl.where(alone, leads, ((origin - phase) % CHUNK == 0) | (end == 0))
                seeing = active & (end > 0)
                high = tl.max(tl.where(active, end, 0))
                low = tl.minimum(tl.min(tl.where(seeing, first, _FAR)), high)
                start = tl.where(high > 0, low - ((low - phase) & (CHUNK - 1)), 0)
                common_end = tl.min(tl.where(active, tl.where(floors != PLAIN, -1, (first == start) * end), _FAR))

            query_rows = (sample * query_sample + head * query_head + index * query_row) * VECTOR
            q = load_tile(query, query_rows, active, 0, COLUMNS, WIDTH)
            asking = q, query, query_rows, active, accumulator_of(scale, logsumexp)
            asked = key, key_row * VECTOR, value, value_row * VECTOR, value_start, low, high
            rows = first, end, common_end
            state = empty_state(ROWS, VALUE_COLUMNS)
            if spans is not None:
                stop = tl.where(common_end < 0, high, start)
                mask_rows = mask + sample * mask_sample + head * mask_head + tl.minimum(index, length - 1) * mask_row
                only_row = mask + sample * mask_sample + tl.sum(tl.where(leads, head * mask_head + index * mask_row, 0))
                only_floor = tl.sum(tl.where(leads, floors, 0)).to(tl.float32, bitcast=True)
                masks = mask_rows, floors, only_row, only_floor, alone
                state = add_chunks(
                    state, asking, asked, rows, masks, None, start, stop,
                    WIDTH, VALUE_WIDTH, CHUNK, PRECISION, min(STAGES, 2),
                )  # fmt: skip
                start = stop
            state = add_chunks(
                state, asking, asked, rows, None, None, start, high, WIDTH, VALUE_WIDTH, CHUNK, PRECISION, STAGES
            )

            done = active & (alone | ~is_spoiled(state))
            out_rows = out + (sample * out_sample + head * out_head + index * out_row) * VECTOR
            logsumexps = logsumexp + (sample * heads + head) * queries + index
            store_results(state, out_rows, logsumexps, done, value_start, VALUE_WIDTH)

            waiting &= ~done
            following = tl.min(tl.where(waiting, 2 * row + ~active, 2 * ROWS))
            leader, alone = following // 2, following % 2 == 0
        turn += tl.where(sliding, tl.cdiv(count, QUERIES), CHUNK)


def shape_for(query: Tensor, value: Tensor) -> Shape:
    """Tiles have at least 64 rows even for one query, so that decoding runs the same instructions as a prefill."""
    width, value_width, group = query.shape[3], value.shape[3], query.shape[1] // value.shape[1]
    single, modest = query.dtype == torch.float32, ROCM or backend.before_ampere(query.device)
    most = 128 if single or modest else 256
    # ptxas 12.8 miscompiles Hopper's products if tiles with rows of 32, 64 and 128 bytes take turns at one address.
    least = 16 if modest else 64
    columns = max(least, block_for(width, most)) if width <= most else 64
    value_columns = max(least, block_for(value_width, most))
    widest = max(columns, value_columns)
    chunk = 32 if single or modest or widest > 128 else 64
    precision = "bf16x6" if single and not modest else "ieee"
    packed = next(heads for heads in range(16, 0, -1) if group % heads == 0)
    # One of the widths' factors, which dense rows always have.
    vector = next(size for size in (8, 4, 2, 1) if size * query.itemsize <= 16 and not (width | value_width) % size)
    # As many as fit the 99 KiB of shared memory that the smaller GPUs since Ampere have.
    stages = 1 if modest else 3 - single - (widest == most)
    # With 168 registers, three programs share a multiprocessor.
    rows, registers = (32, 255) if modest else (64, 168 if widest == 64 else 255)
    sizes = width, value_width, columns, value_columns, chunk
    return Shape(*sizes, precision, rows, packed, vector, stages, registers, 4)


def _in_vectors(x: Tensor, vector: int) -> tuple[Tensor, list[int]]:
    if (x.stride(3) != 1 and x.shape[3] != 1) or any(step % vector for step in steps_of(x)):
        x = x.contiguous()
    return x, [step // vector for step in steps_of(x)]


@backend.kernel_for(reference.attend)
def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, diagonal: int, scale: float,
    out: Tensor, logsumexp: Tensor,
) -> None:  # fmt: skip
    (samples, heads, queries, _), keys, shape = query.shape, key.shape[2], shape_for(query, value)
    spans, mask_steps = None, [0] * 6
    if mask is not None:
        mask = in_rows(mask, queries, keys, diagonal)
        spans = spans_of(mask, diagonal)
        mask_steps = steps_of(mask) + steps_of(spans)
    key, value = (x if x.stride(2) < _LONGEST_STEP else x.contiguous() for x in (key, value))
    (query, key, value, out), steps = zip(
        *(_in_vectors(x, shape.vector) for x in (query, key, value, out)), strict=True
    )
    tiles = samples * (heads // shape.packed) * blocks(queries, shape.rows // shape.packed)
    programs = tiles * blocks(shape.value_width, shape.value_columns)
    tensors = query, key, value, mask, spans, out, logsumexp
    sizes = float_bits(scale * LOG2_E.value), samples, heads, heads // key.shape[1], queries, keys
    strides = *(step for some in steps for step in some), *mask_steps
    _attend(programs, shape.warps, *tensors, *sizes, diagonal, *strides, *shape[:-1])
    if mask is not None:
        lists, gap = new_lists(programs, key, mask), reference.hiding_gap(mask.dtype)
        attend_listed(lists.shape[0], shape.warps, *tensors, lists, *sizes, *strides, *shape[:-2], gap)
