"""The recurrences one token at a time, with the bits of `reference.stepwise`.

A program is one warp, and keeps some values' rows of one head's state in registers, as a tuple of tiles of 16 keys.
A tile is [values, 4, 4]. It is never reshaped, since Triton would then keep the state in two layouts.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import accumulator_of, store_rounded, widen
from samebits.ops._core.kernels.launch import Kernel, block_for
from samebits.ops._core.sizes import blocks, float_bits
from samebits.ops.sequence.reference import stepwise as reference
from samebits.ops.sequence.reference.stepwise import Tokens

# Of the state, in one program.
ELEMENTS = 2048


@triton.jit
def _tiles(pointer: tl.tensor, key: tl.tensor, live: tl.tensor, KEYS: tl.constexpr) -> tl.tuple:
    tiles = ()
    for first in tl.static_range(0, KEYS, 16):
        tiles += (tl.load(pointer + first + key, live & (first + key < KEYS), other=0),)
    return tiles


@triton.jit
def _add_four(x: tl.tensor, early: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """In pairs. The order of `tl.sum` depends on the layout, but moves no bit if only two terms aren't zero."""
    return tl.sum(tl.where(early, x, 0), AXIS, keep_dims=True) + tl.sum(tl.where(early, 0, x), AXIS, keep_dims=True)


@triton.jit
def _token(
    inputs: tl.tuple, row: tl.tensor, line: tl.tensor, value: tl.tensor, values: tl.tensor, key: tl.tensor,
    exists: tl.tensor, KEYS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    q, k, v, decay, weight = inputs
    queries, keys = _tiles(q + line * KEYS, key, exists, KEYS), _tiles(k + line * KEYS, key, exists, KEYS)
    given = tl.load(v + row * values + value, exists & (value < values), other=0)
    return queries, keys, given, tl.load(decay + row, exists), tl.load(weight + row, exists)


@triton.jit
def _product(keys: tl.tuple, state: tl.tuple) -> tl.tensor:
    chains = tl.zeros(state[0].shape, tl.float32)
    for at in tl.static_range(len(state)):
        chains = tl.fma(keys[at], state[at], chains)
    early = tl.arange(0, 4) < 2
    return _add_four(_add_four(chains, early[None, None, :], 2), early[None, :, None], 1)


@Kernel
def _advance(
    out: tl.tensor, final: tl.tensor, initial: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor,
    decay: tl.tensor, weight: tl.tensor, D: tl.tensor, cu_seqlens: tl.tensor,
    tokens: tl.int64, sequences: tl.int64, heads: tl.int64, groups: tl.int64, values: tl.int64, scale: tl.int64,
    DELTA: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    program, across = tl.program_id(0), tl.cdiv(values, VALUES)
    value = program % across * VALUES + tl.arange(0, VALUES)[:, None, None]
    head, sequence = program // across % heads, program // across // heads
    key = tl.zeros((VALUES, 1, 1), tl.int32) + 4 * tl.arange(0, 4)[None, :, None] + tl.arange(0, 4)[None, None, :]
    live = value < values
    if cu_seqlens is None:
        start, end = sequence * (tokens // sequences), (sequence + 1) * (tokens // sequences)
    else:
        start, end = tl.load(cu_seqlens + sequence).to(tl.int64), tl.load(cu_seqlens + sequence + 1).to(tl.int64)
        whole = ((sequence > 0) | (start == 0)) & ((sequence < sequences - 1) | (end == tokens))
        sound = whole & (start >= 0) & (start <= end) & (end <= tokens)
        tl.device_assert(sound, "samebits: cu_seqlens must go from 0 to the number of tokens, and never fall")
        end = tl.where(sound, end, start)

    place = ((sequence * heads + head) * values + value) * KEYS
    if initial is None:
        state = ()
        for _ in tl.static_range(0, KEYS, 16):
            state += (tl.zeros(key.shape, tl.float32),)
    else:
        state = _tiles(initial + place, key, live, KEYS)

    group, factor = head // (heads // groups), accumulator_of(scale, decay)
    inputs = q, k, v, decay, weight
    coming = _token(inputs, start * heads + head, start * groups + group, value, values, key, start < end, KEYS)
    for t in range(start, end):
        # The next token loads while this one is added.
        queries, keys, narrow, kept, strength = coming
        row, given = t * heads + head, widen(narrow)
        coming = _token(inputs, row + heads, (t + 1) * groups + group, value, values, key, t + 1 < end, KEYS)
        decayed = ()
        for at in tl.static_range(len(state)):
            decayed += (state[at] * kept,)
        written = strength * (given - _product(keys, decayed) if DELTA else given)
        updated = ()
        for at in tl.static_range(len(state)):
            updated += (tl.fma(keys[at], tl.broadcast_to(written, key.shape), decayed[at]),)
        state = updated
        result = _product(queries, state) * factor
        if D is not None:
            result += tl.load(D + head) * given
        store_rounded(out + row * values + value, tl.where(result == 0, 0.0, result), live)

    for at in tl.static_range(len(state)):
        positive = tl.where(state[at] == 0, 0.0, state[at])
        tl.store(final + place + at * 16 + key, positive, live & (at * 16 + key < KEYS))


@kernel_for(reference.advance)
def advance(
    out: Tensor, final: Tensor, initial: Tensor | None, x: Tokens, cu_seqlens: Tensor | None, scale: float, delta: bool
) -> None:
    sequences, heads, keys, values = final.shape
    rows = min(ELEMENTS // block_for(keys, 256), 16)
    # With the values last, the compiler would move the state through shared memory at every token.
    keys_last = final.mT if final.stride(2) == 1 else final.new_empty(sequences, heads, values, keys)
    _advance(
        sequences * heads * blocks(values, rows), 1, out, keys_last,
        None if initial is None else initial.mT.contiguous(), *x, cu_seqlens,
        out.size(0), sequences, heads, x.k.size(1), values, float_bits(scale),
        delta, keys, rows,
    )  # fmt: skip
    if final.stride(2) != 1:
        final.copy_(keys_last.mT)
