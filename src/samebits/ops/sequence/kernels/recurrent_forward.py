"""The chunked recurrence forwards. Only `chunk_states` goes through a sequence in order; the rest take a cell each."""

from __future__ import annotations

import triton.language as tl

from samebits.ops._core.kernels.arithmetic import accumulator_of, widen
from samebits.ops.sequence.kernels.recurrent_tiles import (
    SINCE_START,
    UNTIL_END,
    WEIGHT,
    ProductKernel,
    cell_of,
    chunk_decay,
    decays_between,
    elements,
    factor,
    grid,
    keep_state,
    load_key_blocks,
    load_state,
    load_tokens,
    lower,
    product,
    read_state,
    sequence_of,
    square,
    store_state,
    token_tile,
    write_state,
)


@ProductKernel
def chunk_inverses(
    k: tl.tensor, spans: tl.tensor, totals: tl.tensor, factors: tl.tensor, inverses: tl.tensor,
    heads: tl.int64, share: tl.int64, keys8: tl.int64, k_stride8: tl.int64,
    CHUNK: tl.constexpr, KEYS: tl.constexpr, LEVELS: tl.constexpr,
) -> None:  # fmt: skip
    """T, by block substitution: each round joins the inverses of neighbouring diagonal blocks."""
    cell, head, first, count = cell_of(tl.program_id(0), spans, heads)
    group = head // share.to(tl.int32)
    k_tile = load_tokens(k, elements(k_stride8), first, count, group, elements(keys8), 0, CHUNK, KEYS)
    weight = factor(factors, cell, WEIGHT, CHUNK)[:, None]
    system = lower(product(k_tile, tl.trans(k_tile)) * decays_between(totals, cell, CHUNK) * -weight, -1)

    # Where the recurrence is stable, entries are near 1 or below. There float16 has three more bits than bfloat16.
    kind: tl.constexpr = tl.float32 if k.dtype.element_ty == tl.float32 else tl.float16
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, system, 0.0)).to(kind)
    system = system.to(kind)
    for level in tl.range(1, LEVELS, num_stages=1):
        joining = apart >> level == 1
        corners = product(product(inverse, tl.where(joining, system, 0.0).to(kind)), inverse)
        inverse = tl.where(joining, corners.to(kind), inverse)
    tl.store(square(inverses, cell, CHUNK), inverse.to(tl.float32))


@ProductKernel
def chunk_states(
    k: tl.tensor, v: tl.tensor, bounds: tl.tensor, factors: tl.tensor, inverses: tl.tensor, initial: tl.tensor,
    states: tl.tensor, updates: tl.tensor, final: tl.tensor,
    heads: tl.int64, share: tl.int64, keys8: tl.int64, values8: tl.int64, k_stride8: tl.int64, v_stride8: tl.int64,
    CHUNK: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Carries `TILE` rows of one head's Sᵀ through a sequence.

    Transposed, each product's result is the next one's left operand, so it stays in its warp's registers.
    """
    index, column = tl.program_id(0) // (VALUES // TILE), tl.program_id(0) % (VALUES // TILE) * TILE
    head, keys, values = index % heads.to(tl.int32), elements(keys8), elements(values8)
    group = head // share.to(tl.int32)
    start, length, slot, spare = sequence_of(bounds, index // heads.to(tl.int32), CHUNK)
    in_states, in_updates = column * KEYS + grid(TILE, CHUNK, KEYS, 1), column + grid(TILE, CHUNK, 1, VALUES)

    state = load_state(initial, index, keys, values, column, TILE, CHUNK, KEYS, inverses is not None)
    chunks = tl.cdiv(length, CHUNK)
    for chunk in tl.range(chunks, num_stages=STAGES):
        cell, first, count = (slot + chunk) * heads + head, start + chunk * CHUNK, length - chunk * CHUNK
        # A store has barriers, so one between a load and its last product would pin the tile in registers.
        keep_state(states + cell * (VALUES * KEYS) + in_states, state, CHUNK)
        v_tile = load_tokens(v, elements(v_stride8), first, count, head, values, column, CHUNK, TILE)
        update = tl.trans(v_tile).to(tl.float32)
        k_tiles = load_key_blocks(k, elements(k_stride8), first, count, group, keys, CHUNK, KEYS)
        if inverses is not None:
            update -= read_state(state, k_tiles) * factor(factors, cell, SINCE_START, CHUNK)[None, :]
        update *= factor(factors, cell, WEIGHT, CHUNK)[None, :]
        if inverses is not None:
            update = product(update, tl.trans(tl.load(square(inverses, cell, CHUNK))))
        lasting = update * factor(factors, cell, UNTIL_END, CHUNK)[None, :]
        state = write_state(state, chunk_decay(factors, cell, CHUNK), lasting, k_tiles)
        tl.store(updates + cell * (CHUNK * VALUES) + in_updates, update)
    store_state(final, state, index, keys, values, column, TILE, CHUNK, inverses is not None)

    # A recording digests all that an op returns, so none of it may be left unwritten.
    if spare:
        unused = (slot + chunks) * heads + head
        tl.store(states + (unused * VALUES + column) * KEYS + grid(TILE, KEYS, KEYS, 1), 0.0)
        tl.store(updates + unused * (CHUNK * VALUES) + in_updates, 0.0)


@ProductKernel
def chunk_outputs(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, D: tl.tensor, spans: tl.tensor, totals: tl.tensor, factors: tl.tensor,
    states: tl.tensor, updates: tl.tensor, scores: tl.tensor, out: tl.tensor,
    heads: tl.int64, share: tl.int64, keys8: tl.int64, values8: tl.int64,
    q_stride8: tl.int64, k_stride8: tl.int64, v_stride8: tl.int64, scale_bits: tl.int64,
    CHUNK: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    cell, head, first, count = cell_of(tl.program_id(0), spans, heads)
    group, keys, values = head // share.to(tl.int32), elements(keys8), elements(values8)
    scale = accumulator_of(scale_bits, q)
    q_tile = load_tokens(q, elements(q_stride8), first, count, group, keys, 0, CHUNK, KEYS)
    k_tile = load_tokens(k, elements(k_stride8), first, count, group, keys, 0, CHUNK, KEYS)
    score = lower(product(q_tile, tl.trans(k_tile)) * decays_between(totals, cell, CHUNK) * scale, 0).to(q_tile.dtype)
    tl.store(square(scores, cell, CHUNK), score)

    since_start = factor(factors, cell, SINCE_START, CHUNK)[:, None] * scale
    for column in tl.range(0, VALUES, TILE, num_stages=STAGES):
        state = tl.load(states + (cell * VALUES + column) * KEYS + grid(TILE, KEYS, KEYS, 1))
        update = tl.load(updates + cell * (CHUNK * VALUES) + column + grid(CHUNK, TILE, VALUES, 1))
        result = product(score, update, product(q_tile, tl.trans(state)) * since_start)
        if D is not None:
            v_tile = load_tokens(v, elements(v_stride8), first, count, head, values, column, CHUNK, TILE)
            result += widen(tl.load(D + head)).to(tl.float32) * v_tile.to(tl.float32)
        pointers, mask = token_tile(out, heads.to(tl.int32) * values, first, count, head, values, column, CHUNK, TILE)
        tl.store(pointers, result, mask)
