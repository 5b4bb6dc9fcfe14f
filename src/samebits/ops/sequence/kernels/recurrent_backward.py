"""The chunked recurrence backwards. It adds these buffers to those of `recurrent_tiles.py`, for each cell:

    d_states   [VALUES, KEYS]            the gradient of Sᵀ at the chunk's end
    d_written  [CHUNK, VALUES]           Z = Tᵀ dU, the gradient of β (V - exp(G) K S); for Mamba-2, of β V
    d_qk       [CHUNK, CHUNK]            the gradient of Q Kᵀ
    d_kk       [CHUNK, CHUNK]            the gradient of K Kᵀ; None for Mamba-2
    sums       [entries, 3, CHUNK]       terms of the gradients of G, G[-1] - G and β

`sums` has an entry for the pairs of tokens, then one for each tile of the state. The first has no term for G[-1] - G,
and holds each token's share of dD in its place.
The gradient of G leaves out the diagonal of Γ, whose two terms cancel: under strong decay they would drown the rest.
"""

from __future__ import annotations

import triton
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
def chunk_state_gradients(
    q: tl.tensor, k: tl.tensor, d_out: tl.tensor, bounds: tl.tensor, factors: tl.tensor, scores: tl.tensor,
    inverses: tl.tensor, d_final: tl.tensor, d_states: tl.tensor, d_written: tl.tensor, d_initial: tl.tensor,
    heads: tl.int64, share: tl.int64, keys8: tl.int64, values8: tl.int64,
    q_stride8: tl.int64, k_stride8: tl.int64, out_stride8: tl.int64, scale_bits: tl.int64,
    CHUNK: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """`chunk_states` in reverse."""
    index, column = tl.program_id(0) // (VALUES // TILE), tl.program_id(0) % (VALUES // TILE) * TILE
    head, keys, values = index % heads.to(tl.int32), elements(keys8), elements(values8)
    group, scale = head // share.to(tl.int32), accumulator_of(scale_bits, q)
    start, length, slot, _ = sequence_of(bounds, index // heads.to(tl.int32), CHUNK)
    in_states, in_written = column * KEYS + grid(TILE, CHUNK, KEYS, 1), column + grid(TILE, CHUNK, 1, VALUES)

    d_state = load_state(d_final, index, keys, values, column, TILE, CHUNK, KEYS, inverses is not None)
    chunks = tl.cdiv(length, CHUNK)
    for done in tl.range(chunks, num_stages=STAGES):
        chunk = chunks - 1 - done
        cell, first, count = (slot + chunk) * heads + head, start + chunk * CHUNK, length - chunk * CHUNK
        keep_state(d_states + cell * (VALUES * KEYS) + in_states, d_state, CHUNK)
        upstream = tl.trans(load_tokens(d_out, elements(out_stride8), first, count, head, values, column, CHUNK, TILE))
        k_tiles = load_key_blocks(k, elements(k_stride8), first, count, group, keys, CHUNK, KEYS)
        d_update = read_state(d_state, k_tiles) * factor(factors, cell, UNTIL_END, CHUNK)[None, :]
        d_update = product(upstream, tl.load(square(scores, cell, CHUNK)), d_update)
        decay = chunk_decay(factors, cell, CHUNK)
        if inverses is not None:
            d_update = product(d_update, tl.load(square(inverses, cell, CHUNK)))
            erased = -factor(factors, cell, SINCE_START, CHUNK) * factor(factors, cell, WEIGHT, CHUNK)
            d_state = write_state(d_state, decay, d_update * erased[None, :], k_tiles)
        tl.store(d_written + cell * (CHUNK * VALUES) + in_written, d_update)
        d_read = upstream.to(tl.float32) * (factor(factors, cell, SINCE_START, CHUNK) * scale)[None, :]
        q_tiles = load_key_blocks(q, elements(q_stride8), first, count, group, keys, CHUNK, KEYS)
        d_state = write_state(d_state, decay if inverses is None else 1.0, d_read, q_tiles)
    if d_initial is not None:
        store_state(d_initial, d_state, index, keys, values, column, TILE, CHUNK, inverses is not None)


@ProductKernel
def chunk_pair_gradients(
    k: tl.tensor, v: tl.tensor, D: tl.tensor, d_out: tl.tensor, spans: tl.tensor, totals: tl.tensor,
    factors: tl.tensor, scores: tl.tensor, updates: tl.tensor, d_written: tl.tensor,
    d_qk: tl.tensor, d_kk: tl.tensor, sums: tl.tensor, d_v: tl.tensor,
    heads: tl.int64, share: tl.int64, keys8: tl.int64, values8: tl.int64, k_stride8: tl.int64, v_stride8: tl.int64,
    out_stride8: tl.int64, entries: tl.int64, scale_bits: tl.int64,
    CHUNK: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """What passes between the tokens of one cell, and dV."""
    cell, head, first, count = cell_of(tl.program_id(0), spans, heads)
    if count == 0:
        return
    values, weight = elements(values8), factor(factors, cell, WEIGHT, CHUNK)[:, None]
    d_score, d_system = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    d_weight, d_skip = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
    for column in tl.range(0, VALUES, TILE, num_stages=STAGES):
        at = cell * (CHUNK * VALUES) + column + grid(CHUNK, TILE, VALUES, 1)
        update, z = tl.trans(tl.load(updates + at)), tl.load(d_written + at)
        upstream = load_tokens(d_out, elements(out_stride8), first, count, head, values, column, CHUNK, TILE)
        v_tile = load_tokens(v, elements(v_stride8), first, count, head, values, column, CHUNK, TILE).to(tl.float32)
        d_score = product(upstream, update, d_score)
        if d_kk is not None:
            d_system = product(z, update, d_system)
        d_weight += tl.sum(z.to(tl.float32) * v_tile, 1)
        result = z.to(tl.float32) * weight
        if D is not None:
            d_skip += tl.sum(upstream.to(tl.float32) * v_tile, 1)
            result += widen(tl.load(D + head)).to(tl.float32) * upstream.to(tl.float32)
        pointers, mask = token_tile(d_v, heads.to(tl.int32) * values, first, count, head, values, column, CHUNK, TILE)
        tl.store(pointers, result, mask)

    between = decays_between(totals, cell, CHUNK)
    tl.store(square(d_qk, cell, CHUNK), lower(d_score * between * accumulator_of(scale_bits, k), 0))
    d_exponents = lower(d_score * tl.load(square(scores, cell, CHUNK)).to(tl.float32), -1)
    if d_kk is not None:
        d_system = lower(-d_system * between, -1)
        tl.store(square(d_kk, cell, CHUNK), d_system * weight)
        group = head // share.to(tl.int32)
        k_tile = load_tokens(k, elements(k_stride8), first, count, group, elements(keys8), 0, CHUNK, KEYS)
        d_system *= product(k_tile, tl.trans(k_tile))
        d_weight += tl.sum(d_system, 1)
        d_exponents += d_system * weight
    sums += cell * entries * (3 * CHUNK) + tl.arange(0, CHUNK)
    tl.store(sums + SINCE_START * CHUNK, tl.sum(d_exponents, 1) - tl.sum(d_exponents, 0))
    tl.store(sums + UNTIL_END * CHUNK, d_skip)
    tl.store(sums + WEIGHT * CHUNK, d_weight)


@triton.jit
def _over_heads(buffer: tl.tensor, cell: tl.tensor, begin: tl.tensor, end: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    total = tl.zeros((CHUNK, CHUNK), tl.float32)
    for member in range(begin, end):
        total += tl.load(square(buffer, cell + member, CHUNK)).to(tl.float32)
    return total


@ProductKernel
def chunk_key_gradients(
    q: tl.tensor, k: tl.tensor, d_out: tl.tensor, spans: tl.tensor, factors: tl.tensor, states: tl.tensor,
    updates: tl.tensor, d_states: tl.tensor, d_written: tl.tensor, d_qk: tl.tensor, d_kk: tl.tensor,
    sums: tl.tensor, q_parts: tl.tensor, k_parts: tl.tensor,
    heads: tl.int64, share: tl.int64, keys8: tl.int64, values8: tl.int64, q_stride8: tl.int64, k_stride8: tl.int64,
    out_stride8: tl.int64, key_tiles: tl.int64, parts: tl.int64, tokens: tl.int64, scale_bits: tl.int64,
    CHUNK: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`COLUMNS` columns of dQ and dK for one slot, summed in order over one part of a group's heads."""
    share, parts, key_tiles = share.to(tl.int32), parts.to(tl.int32), key_tiles.to(tl.int32)
    groups, keys, values = heads.to(tl.int32) // share, elements(keys8), elements(values8)
    tile, part = tl.program_id(0) % key_tiles, tl.program_id(0) // key_tiles % parts
    index, group, first, count = cell_of(tl.program_id(0) // key_tiles // parts, spans, groups)
    if count == 0:
        return
    key, scale, row = tile * COLUMNS, accumulator_of(scale_bits, q), tl.arange(0, CHUNK)
    q_tile = load_tokens(q, elements(q_stride8), first, count, group, keys, key, CHUNK, COLUMNS)
    k_tile = load_tokens(k, elements(k_stride8), first, count, group, keys, key, CHUNK, COLUMNS)
    begin, end = part * share // parts, (part + 1) * share // parts

    # The heads share Q and K, so their gradients for Q Kᵀ and K Kᵀ are summed before they are multiplied.
    pairs = _over_heads(d_qk, index * share, begin, end, CHUNK).to(q_tile.dtype)
    d_q, d_k = product(pairs, k_tile), product(tl.trans(pairs), q_tile)
    if d_kk is not None:
        pairs = _over_heads(d_kk, index * share, begin, end, CHUNK).to(q_tile.dtype)
        d_k = product(tl.trans(pairs), k_tile, product(pairs, k_tile, d_k))

    for step in tl.range(begin * (VALUES // TILE), end * (VALUES // TILE), num_stages=STAGES):
        member, piece = step // (VALUES // TILE), step % (VALUES // TILE)
        cell, head, column = index * share + member, group * share + member, piece * TILE
        in_states = (cell * VALUES + column) * KEYS + key + grid(TILE, COLUMNS, KEYS, 1)
        in_updates = cell * (CHUNK * VALUES) + column + grid(CHUNK, TILE, VALUES, 1)
        state, d_state = tl.load(states + in_states), tl.load(d_states + in_states)
        upstream = load_tokens(d_out, elements(out_stride8), first, count, head, values, column, CHUNK, TILE)
        since_start = factor(factors, cell, SINCE_START, CHUNK)
        terms = sums + ((cell * (key_tiles * (VALUES // TILE) + 1) + 1 + tile * (VALUES // TILE) + piece) * 3 * CHUNK)

        read = product(upstream, state) * (since_start * scale)[:, None]
        d_total, d_weight = tl.sum(read * q_tile.to(tl.float32), 1), tl.zeros((CHUNK,), tl.float32)
        d_q += read
        if d_kk is not None:
            weight = factor(factors, cell, WEIGHT, CHUNK)
            erased = product(tl.load(d_written + in_updates), state) * -since_start[:, None]
            d_weight = tl.sum(erased * k_tile.to(tl.float32), 1)
            d_total += d_weight * weight
            d_k += erased * weight[:, None]
        kept = product(tl.load(updates + in_updates), d_state) * factor(factors, cell, UNTIL_END, CHUNK)[:, None]
        d_until_end = tl.sum(kept * k_tile.to(tl.float32), 1)
        d_k += kept
        carried = tl.sum(state.to(tl.float32) * d_state.to(tl.float32))
        tl.store(terms + SINCE_START * CHUNK + row, d_total + tl.where(row == CHUNK - 1, carried * since_start, 0.0))
        tl.store(terms + UNTIL_END * CHUNK + row, d_until_end)
        tl.store(terms + WEIGHT * CHUNK + row, d_weight)

    first += part * tokens
    pointers, mask = token_tile(q_parts, groups * keys, first, count, group, keys, key, CHUNK, COLUMNS)
    tl.store(pointers, d_q, mask)
    pointers, mask = token_tile(k_parts, groups * keys, first, count, group, keys, key, CHUNK, COLUMNS)
    tl.store(pointers, d_k, mask)
