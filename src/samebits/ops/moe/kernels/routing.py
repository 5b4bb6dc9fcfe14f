"""Picks each token's experts, and lays the picks out over all experts."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import widen
from samebits.ops._core.kernels.launch import Kernel, block_for, blocks, vector_for
from samebits.ops._core.kernels.terms import assert_in_range, load_index
from samebits.ops.moe.reference import routing as reference

WARPS = 4
PER_WARP = 512  # elements, unless one row has more
MAP_CHOICES, MAP_BLOCK = 128, 1024


@triton.jit
def _ranks(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Integers in the floats' order, with every NaN at the top and both zeros equal; and one below them all."""
    if x.dtype == tl.float64:
        bits, most = x.to(tl.int64, bitcast=True), tl.full((), 0x7FFFFFFFFFFFFFFF, tl.int64)
    else:
        bits, most = x.to(tl.int32, bitcast=True), tl.full((), 0x7FFFFFFF, tl.int32)
    return tl.where(x != x, most, tl.where(bits < 0, -(bits & most), bits)), -most


@Kernel
def _pick(
    values: tl.tensor, columns: tl.tensor, scores: tl.tensor,
    tokens: tl.int64, vectors: tl.int64, scores_t: tl.int64, scores_e: tl.int64, k: tl.int64,
    VECTOR: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PICKS: tl.constexpr,
) -> None:  # fmt: skip
    t = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    e, choice = tl.arange(0, COLUMNS)[None, :], tl.arange(0, PICKS)[None, :]
    row, live = scores + t * scores_t * VECTOR, (t < tokens) & (e < vectors * VECTOR)
    ranks, taken = _ranks(widen(tl.load(row + (e if VECTOR > 1 else e * scores_e), live, other=0)))
    ranks = tl.where(live, ranks, taken)
    picked = tl.zeros((ROWS, PICKS), tl.int32)
    for turn in range(k.to(tl.int32)):
        best = tl.min(tl.where(ranks == tl.max(ranks, 1)[:, None], e, COLUMNS), 1)[:, None]
        ranks = tl.where(e == best, taken, ranks)
        picked = tl.where(choice == turn, best, picked)
    wanted = (t < tokens) & (choice < k)
    tl.store(columns + t * k + choice, picked, wanted)
    tl.store(values + t * k + choice, tl.load(row + picked * scores_e, wanted), wanted)


@kernel_for(reference.top)
def top(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The bits of `reference.routing.top`, in k passes over rows that a warp holds in its registers."""
    (tokens, width), (down, across) = scores.shape, scores.stride()
    values, columns = scores.new_empty(tokens, k), scores.new_empty(tokens, k, dtype=torch.int64)
    vector = vector_for(scores, width, down) if across == 1 else 1
    padded = block_for(width, 1 << 30)
    rows = WARPS * max(PER_WARP // padded, 1)
    _pick(
        blocks(tokens, rows), WARPS, values, columns, scores,
        tokens, width // vector, down // vector, across, k, vector, rows, padded, block_for(k, padded),
    )  # fmt: skip
    return values, columns


@Kernel
def _lay_out(
    dense: tl.tensor, taken: tl.tensor, values: tl.tensor, columns: tl.tensor,
    tokens: tl.int64, vectors: tl.int64, k: tl.int64,
    VECTOR: tl.constexpr, ROWS: tl.constexpr, PICKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    width, first = vectors * VECTOR, tl.program_id(0).to(tl.int64) * ROWS
    size = tl.minimum(tokens - first, ROWS) * width
    for done in range(tl.cdiv(size, BLOCK)):
        at = done * BLOCK + tl.arange(0, BLOCK)
        tl.store(dense + first * width + at, tl.zeros((BLOCK,), dense.dtype.element_ty), at < size)
        tl.store(taken + first * width + at, tl.zeros((BLOCK,), tl.int1), at < size)
    tl.debug_barrier()

    t, choice = first + tl.arange(0, ROWS)[:, None], tl.arange(0, PICKS)[None, :]
    live = (t < tokens) & (choice < k)
    column, valid = load_index(columns + t * k + choice, live, width + 1, False)
    kept = valid & (column < width)
    distinct = tl.full((ROWS, PICKS), 1, tl.int1)
    for other in range(k.to(tl.int32)):
        distinct &= ~kept | (choice == other) | (column != tl.load(columns + t * k + other, t < tokens))
    tl.store(dense + t * width + column, tl.load(values + t * k + choice, kept), kept)
    tl.store(taken + t * width + column, kept, kept)
    assert_in_range(valid, live)
    tl.device_assert(distinct, "samebits: a token names one expert twice")


@kernel_for(reference.lay_out)
def lay_out(values: Tensor, columns: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The bits of `reference.routing.lay_out`. A program zeroes its rows and then writes their choices."""
    tokens, k = values.shape
    dense, taken = values.new_empty(tokens, width), values.new_empty(tokens, width, dtype=torch.bool)
    if not values.numel():
        return dense.zero_(), taken.zero_()
    vector, picks = vector_for(taken, width), block_for(k, 1 << 30)
    rows = max(MAP_CHOICES // picks, 1)
    _lay_out(
        blocks(tokens, rows), WARPS, dense, taken, values.contiguous(), columns.contiguous(),
        tokens, width // vector, k, vector, rows, picks, MAP_BLOCK,
    )  # fmt: skip
    return dense, taken
