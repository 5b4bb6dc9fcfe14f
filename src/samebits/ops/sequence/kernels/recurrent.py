"""Launches the chunked recurrence. Tiles depend on dtype and head sizes only, so batch and packing move no bit."""

from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.columns import column_sum
from samebits.ops._core.kernels.launch import ROCM, block_for, blocks, float_bits
from samebits.ops.sequence.kernels.recurrent_backward import (
    chunk_key_gradients,
    chunk_pair_gradients,
    chunk_state_gradients,
)
from samebits.ops.sequence.kernels.recurrent_forward import chunk_inverses, chunk_outputs, chunk_states
from samebits.ops.sequence.kernels.recurrent_gates import (
    chunk_gate_gradients,
    chunk_gates,
    join_key_gradients,
    unit_rows,
)
from samebits.ops.sequence.reference import recurrent as reference
from samebits.ops.sequence.reference.recurrent import WIDEST_KEY, Operands, Options, state_shape


class Tuning(NamedTuple):
    warps: int
    tile: int = 64  # value columns at a time
    stages: int = 1


# These fix the order of additions, so a change after a release must raise NUMERICS_VERSION.
# Tokens in a chunk, and the most columns in a tile. float32 has no tensor cores, so its products must be smaller.
HALF_CHUNK, FLOAT_CHUNK = 64, 32
INVERSES = Tuning(2)
STATES = Tuning(4, 64, 3)
OUTPUTS = Tuning(2, 32, 2)
STATE_GRADIENTS = Tuning(4, 64, 2)
PAIR_GRADIENTS = Tuning(2, 32, 3)
KEY_GRADIENTS = Tuning(4, 64, 1)
KEY_COLUMNS = 64
# The most heads of a group that one program sums dQ and dK over.
PART_HEADS = 8
# With keys wider than this, a pipeline's buffers would not fit the 99 KiB of shared memory that some cards have.
PIPELINED_KEYS = 128
# AMD's cards have 64 KiB.
MOST_ROCM_STAGES = 2
GATE_WARPS, GATE_HEADS = 4, 8
ROW_WARPS, ROW_ELEMENTS = 4, 2048


class _Kept(NamedTuple):
    """See `recurrent_tiles.py`. What a call has no use for is empty."""

    spans: Tensor
    totals: Tensor
    factors: Tensor
    states: Tensor
    updates: Tensor
    scores: Tensor
    inverses: Tensor
    unit_q: Tensor
    unit_k: Tensor


class _Sizes:
    def __init__(self, x: Operands, cu_seqlens: Tensor | None) -> None:
        batch, self.time, self.heads, values = x.v.shape
        self.groups, keys = x.k.shape[2:]
        self.share, self.tokens = self.heads // self.groups, batch * self.time
        self.sequences = batch if cu_seqlens is None else cu_seqlens.size(0) - 1
        self.chunk = FLOAT_CHUNK if x.v.dtype == torch.float32 else HALF_CHUNK
        self.slots = self.tokens // self.chunk + self.sequences
        self.cells = self.slots * self.heads
        self.keys = max(block_for(int(keys), WIDEST_KEY), self.chunk)
        self.values = blocks(int(values), self.chunk) * self.chunk
        self.common = self.heads, self.share, keys // 8, values // 8

    def constants(self, tuning: Tuning) -> tuple[int, int, int, int, int]:
        stages = tuning.stages if self.keys <= PIPELINED_KEYS else 1
        stages = min(stages, MOST_ROCM_STAGES) if ROCM else stages
        return self.chunk, self.keys, self.values, min(tuning.tile, self.chunk), stages

    def warps(self, tuning: Tuning) -> int:
        """Without tensor cores, or with wide keys, each thread has more to hold and the compiler more to unroll."""
        return 8 if self.chunk == FLOAT_CHUNK else tuning.warps if self.keys <= PIPELINED_KEYS else 4

    def value_tiles(self, tuning: Tuning) -> int:
        return self.values // min(tuning.tile, self.chunk)

    def scans(self, tuning: Tuning) -> int:
        return self.sequences * self.heads * self.value_tiles(tuning)

    def gate_programs(self) -> int:
        return self.slots * blocks(self.heads, GATE_HEADS)

    def row_programs(self) -> int:
        return blocks(self.tokens * self.groups, ROW_ELEMENTS // self.keys)


def _dense(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Contiguous and aligned. Another alignment would compile another kernel, which might sum in another order."""
    x = (x if dtype is None else x.to(dtype)).contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def _optional(x: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
    return None if x is None else _dense(x, dtype)


def _by_token(x: Tensor) -> tuple[Tensor, int]:
    """The tensor, copied unless its tokens are evenly spaced aligned rows, and an eighth of that spacing."""
    (batch, time, heads, width), (by_batch, by_time, by_head, by_column) = x.shape, x.stride()
    rows = by_column == 1 and (heads == 1 or by_head == width) and (batch == 1 or by_batch == time * by_time)
    # Offsets within a chunk have 32 bits.
    if rows and by_time % 8 == 0 and by_time < 2**24 and x.data_ptr() % 16 == 0:
        return x, by_time // 8
    return _dense(x), heads * width // 8


def _bounds(x: Operands, cu_seqlens: Tensor | None, n: _Sizes) -> Tensor:
    """A plain batch is served as a packed one, by the same compiled code."""
    if cu_seqlens is None:
        return torch.arange(0, n.tokens + 1, n.time, device=x.v.device)
    return _dense(cu_seqlens, torch.int64)


def _workspace(x: Operands, n: _Sizes, options: Options) -> _Kept:
    new, cell, chunk = x.v.new_empty, (n.slots, n.heads), n.chunk
    unit = x.k.shape if options.normalize else (0,)
    return _Kept(
        spans=new(n.slots, 2, dtype=torch.int64),
        # Their differences are exponents, which a strong decay earlier in the chunk must not blur.
        totals=new(*cell, chunk, dtype=torch.float64 if x.v.dtype == torch.float32 else torch.float32),
        factors=new(*cell, 3, chunk, dtype=torch.float32),
        states=new(*cell, n.values, n.keys),
        updates=new(*cell, chunk, n.values),
        scores=new(*cell, chunk, chunk),
        inverses=new((*cell, chunk, chunk) if x.A is None else (0,)),
        unit_q=new(unit),
        unit_k=new(unit),
    )


@kernel_for(reference.workspace)
def workspace(x: Operands, cu_seqlens: Tensor | None, options: Options) -> list[Tensor]:
    """What `forward` keeps for `backward`, unwritten."""
    return list(_workspace(x, _Sizes(x, cu_seqlens), options))


@kernel_for(reference.forward)
def forward(x: Operands, cu_seqlens: Tensor | None, options: Options) -> list[Tensor]:
    """The output, the final state and the workspace."""
    n = _Sizes(x, cu_seqlens)
    kept, bounds = _workspace(x, n, options), _bounds(x, cu_seqlens, n)
    spans, totals, factors, states, updates, scores = kept[:6]
    chunk_gates(
        n.gate_programs(), GATE_WARPS, _dense(x.gate), _optional(x.beta), _optional(x.A), _optional(x.bias), bounds,
        spans, totals, factors, n.heads, n.sequences, n.tokens, float_bits(options.low), float_bits(options.high),
        n.chunk, GATE_HEADS, options.softplus,
    )  # fmt: skip
    (q, q_stride), (k, k_stride), (v, v_stride) = _by_token(x.q), _by_token(x.k), _by_token(x.v)
    if options.normalize:
        unit_rows(
            n.row_programs(), ROW_WARPS, q, k, kept.unit_q, kept.unit_k,
            n.groups, n.tokens * n.groups, k.size(3) // 8, q_stride, k_stride, ROW_ELEMENTS // n.keys, n.keys,
        )  # fmt: skip
        (q, q_stride), (k, k_stride) = _by_token(kept.unit_q), _by_token(kept.unit_k)
    inverses = kept.inverses if x.A is None else None
    if inverses is not None:
        chunk_inverses(
            n.cells, n.warps(INVERSES), k, spans, totals, factors, inverses,
            *n.common[:3], k_stride, n.chunk, n.keys, n.chunk.bit_length() - 1,
        )  # fmt: skip
    final = v.new_empty(state_shape(x, cu_seqlens), dtype=torch.float32)
    chunk_states(
        n.scans(STATES), n.warps(STATES), k, v, bounds, factors, inverses, _optional(x.initial, torch.float32),
        states, updates, final, *n.common, k_stride, v_stride, *n.constants(STATES),
    )  # fmt: skip
    out = v.new_empty(v.shape)
    chunk_outputs(
        n.cells, n.warps(OUTPUTS), q, k, v, _optional(x.D), spans, totals, factors, states, updates, scores, out,
        *n.common, q_stride, k_stride, v_stride, float_bits(options.scale), *n.constants(OUTPUTS),
    )  # fmt: skip
    return [out, final, *kept]


@kernel_for(reference.backward)
def backward(
    x: Operands, cu_seqlens: Tensor | None, options: Options, saved: list[Tensor], d_out: Tensor, d_final: Tensor | None
) -> list[Tensor]:
    """The gradient of each operand that is not None."""
    n, kept, scale = _Sizes(x, cu_seqlens), _Kept(*saved), float_bits(options.scale)
    spans, totals, factors, states, updates, scores = kept[:6]
    inverses = kept.inverses if x.A is None else None
    raw_q, raw_k, (v, v_stride), (d_out, out_stride) = _by_token(x.q), _by_token(x.k), _by_token(x.v), _by_token(d_out)
    (q, q_stride), (k, k_stride) = map(_by_token, (kept.unit_q, kept.unit_k)) if options.normalize else (raw_q, raw_k)

    d_states, d_written = torch.empty_like(states), torch.empty_like(updates)
    d_initial = None if x.initial is None else factors.new_empty(x.initial.shape)
    chunk_state_gradients(
        n.scans(STATE_GRADIENTS), n.warps(STATE_GRADIENTS), q, k, d_out, _bounds(x, cu_seqlens, n), factors, scores,
        inverses, _optional(d_final), d_states, d_written, d_initial,
        *n.common, q_stride, k_stride, out_stride, scale, *n.constants(STATE_GRADIENTS),
    )  # fmt: skip

    columns = min(KEY_COLUMNS, n.chunk)
    key_tiles, parts = blocks(k.size(3), columns), blocks(n.share, PART_HEADS)
    entries = 1 + key_tiles * n.value_tiles(KEY_GRADIENTS)
    d_qk, d_kk = torch.empty_like(scores), None if inverses is None else torch.empty_like(scores)
    sums, d_v = factors.new_empty(n.cells, entries, 3, n.chunk), v.new_empty(v.shape)
    chunk_pair_gradients(
        n.cells, n.warps(PAIR_GRADIENTS), k, v, _optional(x.D), d_out, spans, totals, factors, scores,
        updates, d_written, d_qk, d_kk, sums, d_v,
        *n.common, k_stride, v_stride, out_stride, entries, scale, *n.constants(PAIR_GRADIENTS),
    )  # fmt: skip

    d_q, d_k = q.new_empty(q.shape), k.new_empty(k.shape)
    q_parts, k_parts = (d_q, d_k) if parts == 1 else factors.new_empty(2, parts, *k.shape)
    chunk_key_gradients(
        n.slots * n.groups * parts * key_tiles, n.warps(KEY_GRADIENTS), q, k, d_out, spans, factors, states, updates,
        d_states, d_written, d_qk, d_kk, sums, q_parts, k_parts,
        *n.common, q_stride, k_stride, out_stride, key_tiles, parts, n.tokens, scale,
        *n.constants(KEY_GRADIENTS), columns,
    )  # fmt: skip
    if parts > 1 or options.normalize:
        join_key_gradients(
            n.row_programs(), ROW_WARPS, raw_q[0], raw_k[0], q_parts, k_parts, d_q, d_k,
            n.groups, n.tokens * n.groups, k.size(3) // 8, raw_q[1], raw_k[1], parts,
            ROW_ELEMENTS // n.keys, n.keys, options.normalize,
        )  # fmt: skip

    grads = [d_q, d_k, d_v, *_gate_gradients(x, n, options, spans, sums)]
    return grads if x.initial is None or d_initial is None else [*grads, d_initial.to(x.initial.dtype)]


def _gate_gradients(x: Operands, n: _Sizes, options: Options, spans: Tensor, sums: Tensor) -> list[Tensor]:
    """Those of the gate, and of whichever there are of beta, A, D and the bias."""
    d_gate, d_beta = x.gate.new_empty(x.gate.shape), None if x.beta is None else x.beta.new_empty(x.beta.shape)
    by_slot = None if x.A is None else sums.new_empty(n.slots, 3 * n.heads)
    chunk_gate_gradients(
        n.gate_programs(), GATE_WARPS, _dense(x.gate), _optional(x.A), _optional(x.bias), spans, sums,
        d_gate, d_beta, by_slot, n.heads, sums.size(1), float_bits(options.low), float_bits(options.high),
        n.chunk, GATE_HEADS, options.softplus,
    )  # fmt: skip
    if by_slot is None:
        assert d_beta is not None
        return [d_gate, d_beta]
    totals = by_slot.new_empty(3 * n.heads)
    column_sum(totals, by_slot, 1)
    found = zip((x.A, x.D, x.bias), totals.view(3, n.heads), strict=True)
    return [d_gate, *(total.to(parameter.dtype, copy=True) for parameter, total in found if parameter is not None)]
