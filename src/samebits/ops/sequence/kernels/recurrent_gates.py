"""The steps of the chunked recurrence that hold no matrix product: decays, time steps and the norm of q and k."""

from __future__ import annotations

import triton
import triton.language as tl

from samebits.ops._core.kernels.arithmetic import store_rounded, widen
from samebits.ops._core.kernels.launch import Kernel
from samebits.ops.sequence.kernels.recurrent_tiles import SINCE_START, UNTIL_END, WEIGHT, elements, sequence_of
from samebits.ops.sequence.reference.recurrent import NORM_EPSILON

# Its exponential is 0 in float32. Raising lower log decays to it bounds their sums, and keeps -inf out of them.
_LEAST_LOG_DECAY = tl.constexpr(-104.0)
_EPSILON = tl.constexpr(NORM_EPSILON)


@triton.jit
def _load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return widen(tl.load(pointers, mask, 0.0)).to(tl.float64)


@triton.jit
def _time_step(
    dt: tl.tensor, bias: tl.tensor, head: tl.tensor, heads: tl.tensor, low: tl.tensor, high: tl.tensor,
    SOFTPLUS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Mamba-2's step, and its derivative by `dt`."""
    if bias is not None:
        dt += _load_wide(bias + head, head < heads)
    slope = tl.full(dt.shape, 1.0, tl.float64)
    if SOFTPLUS:
        small = tl.exp(-tl.abs(dt))
        slope = tl.where(dt > 0, 1.0, small) / (1.0 + small)
        dt = tl.where(dt > 0, dt, 0.0) + tl.where(small < 1e-8, small, tl.log(1.0 + small))
    low, high = low.to(tl.int64).to(tl.float64, bitcast=True), high.to(tl.int64).to(tl.float64, bitcast=True)
    return tl.where(dt < low, low, tl.where(dt > high, high, dt)), tl.where((dt < low) | (dt > high), 0.0, slope)


@Kernel
def chunk_gates(
    gate: tl.tensor, beta: tl.tensor, A: tl.tensor, bias: tl.tensor, bounds: tl.tensor,
    spans: tl.tensor, totals: tl.tensor, factors: tl.tensor,
    heads: tl.int64, sequences: tl.int64, tokens: tl.int64, low: tl.int64, high: tl.int64,
    CHUNK: tl.constexpr, HEADS: tl.constexpr, SOFTPLUS: tl.constexpr,
) -> None:  # fmt: skip
    """Fills `spans`, `totals` and `factors` for some heads of one slot."""
    blocks = tl.cdiv(heads, HEADS).to(tl.int32)
    slot, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks

    # There are at least as many slots as sequences, so each checks one.
    checked = tl.minimum(slot, sequences - 1)
    rises = tl.load(bounds + checked) <= tl.load(bounds + checked + 1)
    covers = (tl.load(bounds) == 0) & (tl.load(bounds + sequences) == tokens)
    tl.device_assert(rises & covers, "cu_seqlens must go from 0 to the number of tokens, and never fall")

    sequence, beyond = slot * 0, sequences.to(tl.int64)
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        reached = tl.load(bounds + middle) // CHUNK + middle <= slot
        sequence, beyond = tl.where(reached, middle, sequence), tl.where(reached, beyond, middle)
    start, length, first_slot, _ = sequence_of(bounds, sequence, CHUNK)
    first = start + (slot - first_slot) * CHUNK
    count = tl.maximum(tl.minimum(tl.minimum(start + length, tokens) - first, CHUNK), 0)
    if block == 0:
        tl.store(spans + 2 * slot, first)
        tl.store(spans + 2 * slot + 1, count)

    row, head = tl.arange(0, CHUNK)[None, :], block * HEADS + tl.arange(0, HEADS)[:, None]
    at, mask = (first + row) * heads + head, (row < count) & (head < heads) & (first >= 0)
    g = _load_wide(gate + at, mask)
    if A is None:
        weight = _load_wide(beta + at, mask)
    else:
        step, _slope = _time_step(g, bias, head, heads, low, high, SOFTPLUS)
        g, weight = tl.where(mask, step * _load_wide(A + head, head < heads), 0.0), tl.where(mask, step, 0.0)
    total = tl.cumsum(tl.where(g < _LEAST_LOG_DECAY, _LEAST_LOG_DECAY, g), 1)
    last = tl.sum(tl.where(row == CHUNK - 1, total, 0.0), 1)[:, None]

    cell = slot * heads + head
    tl.store(totals + cell * CHUNK + row, total, head < heads)
    factors += cell * (3 * CHUNK) + row
    tl.store(factors + SINCE_START * CHUNK, tl.exp(total), head < heads)
    tl.store(factors + UNTIL_END * CHUNK, tl.exp(last - total), head < heads)
    tl.store(factors + WEIGHT * CHUNK, weight, head < heads)


@Kernel
def chunk_gate_gradients(
    gate: tl.tensor, A: tl.tensor, bias: tl.tensor, spans: tl.tensor, sums: tl.tensor,
    d_gate: tl.tensor, d_beta: tl.tensor, by_slot: tl.tensor,
    heads: tl.int64, entries: tl.int64, low: tl.int64, high: tl.int64,
    CHUNK: tl.constexpr, HEADS: tl.constexpr, SOFTPLUS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up `sums` (see `recurrent_backward.py`). `by_slot` gets each slot's share of dA, dD and d(bias)."""
    blocks = tl.cdiv(heads, HEADS).to(tl.int32)
    slot, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    first, count = tl.load(spans + 2 * slot), tl.load(spans + 2 * slot + 1)
    row, head = tl.arange(0, CHUNK)[None, :], block * HEADS + tl.arange(0, HEADS)[:, None]
    at, mask, filled = (first + row) * heads + head, (row < count) & (head < heads), (count > 0) & (head < heads)

    sums += (slot * heads + head) * entries * (3 * CHUNK) + row
    d_total, d_weight = _load_wide(sums + SINCE_START * CHUNK, filled), _load_wide(sums + WEIGHT * CHUNK, filled)
    d_until_end = tl.zeros((HEADS, CHUNK), tl.float64)
    for entry in range(1, entries):
        d_total += _load_wide(sums + (3 * entry + SINCE_START) * CHUNK, filled)
        d_until_end += _load_wide(sums + (3 * entry + UNTIL_END) * CHUNK, filled)
        d_weight += _load_wide(sums + (3 * entry + WEIGHT) * CHUNK, filled)
    # A token's decay is in G from that token on, and in G[-1] - G before it.
    change = d_until_end - d_total
    d_g = tl.sum(d_total, 1)[:, None] + (tl.cumsum(change, 1) - change)

    g = _load_wide(gate + at, mask)
    if A is None:
        store_rounded(d_gate + at, tl.where(g < _LEAST_LOG_DECAY, 0.0, d_g).to(tl.float32), mask)
        store_rounded(d_beta + at, d_weight.to(tl.float32), mask)
    else:
        step, slope = _time_step(g, bias, head, heads, low, high, SOFTPLUS)
        rate = _load_wide(A + head, head < heads)
        d_g = tl.where(step * rate < _LEAST_LOG_DECAY, 0.0, d_g)
        d_dt = (d_weight + d_g * rate) * slope
        store_rounded(d_gate + at, d_dt.to(tl.float32), mask)
        by_slot += slot * 3 * heads + head
        tl.store(by_slot, tl.sum(tl.where(mask, d_g * step, 0.0), 1)[:, None], head < heads)
        tl.store(by_slot + heads, tl.sum(_load_wide(sums + UNTIL_END * CHUNK, mask), 1)[:, None], head < heads)
        tl.store(by_slot + 2 * heads, tl.sum(tl.where(mask, d_dt, 0.0), 1)[:, None], head < heads)


@triton.jit
def _head_rows(
    groups: tl.tensor, rows: tl.tensor, keys: tl.tensor, ROWS: tl.constexpr, KEYS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's rows of a [tokens * groups, keys] matrix, their tokens, columns within a token, and mask."""
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, KEYS)[None, :]
    token = row // groups
    return row, token, (row - token * groups) * keys + column, (row < rows) & (column < keys)


@triton.jit
def _unit(pointers: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    x = widen(tl.load(pointers, mask, 0.0))
    shrink = tl.rsqrt(tl.sum(x * x, 1) + _EPSILON)[:, None]
    return x * shrink, shrink


@Kernel
def unit_rows(
    q: tl.tensor, k: tl.tensor, unit_q: tl.tensor, unit_k: tl.tensor,
    groups: tl.int64, rows: tl.int64, keys8: tl.int64, q_stride8: tl.int64, k_stride8: tl.int64,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    keys = elements(keys8)
    row, token, column, mask = _head_rows(groups, rows, keys, ROWS, KEYS)
    queries, _ = _unit(q + token * elements(q_stride8) + column, mask)
    lookups, _ = _unit(k + token * elements(k_stride8) + column, mask)
    at = row * keys + tl.arange(0, KEYS)[None, :]
    tl.store(unit_q + at, queries, mask)
    tl.store(unit_k + at, lookups, mask)


@triton.jit
def _joined(
    parts: tl.tensor, count: tl.tensor, size: tl.tensor, raw: tl.tensor, mask: tl.tensor, NORMALIZE: tl.constexpr
) -> tl.tensor:
    total = widen(tl.load(parts, mask, 0.0))
    for part in range(1, count):
        total += widen(tl.load(parts + part * size, mask, 0.0))
    if NORMALIZE:
        unit, shrink = _unit(raw, mask)
        total = (total - unit * tl.sum(total * unit, 1)[:, None]) * shrink
    return total


@Kernel
def join_key_gradients(
    q: tl.tensor, k: tl.tensor, q_parts: tl.tensor, k_parts: tl.tensor, d_q: tl.tensor, d_k: tl.tensor,
    groups: tl.int64, rows: tl.int64, keys8: tl.int64, q_stride8: tl.int64, k_stride8: tl.int64, parts: tl.int64,
    ROWS: tl.constexpr, KEYS: tl.constexpr, NORMALIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Adds a group's parts in order, and goes back through the norm. A single part may be the result's own memory."""
    keys = elements(keys8)
    row, token, column, mask = _head_rows(groups, rows, keys, ROWS, KEYS)
    at = row * keys + tl.arange(0, KEYS)[None, :]
    queries = _joined(q_parts + at, parts, rows * keys, q + token * elements(q_stride8) + column, mask, NORMALIZE)
    lookups = _joined(k_parts + at, parts, rows * keys, k + token * elements(k_stride8) + column, mask, NORMALIZE)
    tl.store(d_q + at, queries, mask)
    tl.store(d_k + at, lookups, mask)
