"""Moves tokens to their experts' rows and back. `reference.tokens` states the order.

Both directions go token by token, so that the smaller side crosses the memory bus once and not k times. Every row has
one writer, and every sum is gathered in registers.
"""

from __future__ import annotations

import torch
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import add_pairs, store_rounded, widen
from samebits.ops._core.kernels.launch import Kernel, block_for, blocks, vector_for
from samebits.ops.moe.reference import tokens as reference
from samebits.ops.moe.reference.tokens import LANES

# These change the speed, never the bits.
PLACE_BLOCK = 512
COLLECT_WARPS, COLLECT_VECTORS, COLLECT_UNROLL = 4, 128, 8
SPREAD_WARPS, SPREAD_CHOICES = 4, 16


@Kernel
def _place(places: tl.tensor, order: tl.tensor, kept: tl.tensor, count: tl.int64, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = row < count
    tl.store(places + tl.load(order + row, live, other=0), tl.where(row < tl.load(kept), row, -1 - row), live)


@kernel_for(reference.place)
def place(order: Tensor, kept: Tensor) -> Tensor:
    count = order.size(0)
    places = order.new_empty(count, dtype=torch.int32)
    _place(blocks(count, PLACE_BLOCK), 4, places, order, kept, count, PLACE_BLOCK)
    return places


def _with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()


@Kernel
def _collect(
    out: tl.tensor, rows: tl.tensor, places: tl.tensor, weights: tl.tensor,
    tokens: tl.int64, k: tl.int64, vectors: tl.int64, rows_r: tl.int64,
    VECTOR: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    width = vectors * VECTOR
    across = tl.cdiv(width, COLUMNS).to(tl.int32)
    t = (tl.program_id(0) // across).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    w = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = widen(tl.zeros((TOKENS, COLUMNS), rows.dtype.element_ty))
    for first in range(0, k, UNROLL):
        # Stage by stage, so that UNROLL loads are in flight before the first is needed.
        at, terms = (), ()
        for u in tl.static_range(UNROLL):
            at += (tl.load(places + t * k + first + u, (t < tokens) & (first + u < k), other=-1),)
        for u in tl.static_range(UNROLL):
            terms += (tl.load(rows + at[u] * rows_r * VECTOR + w, (at[u] >= 0) & (w < width), other=0),)
        for u in tl.static_range(UNROLL):
            term = widen(terms[u])
            if weights is not None:
                term *= widen(tl.load(weights + t * k + first + u, at[u] >= 0, other=0)).to(term.dtype)
            total += term
    store_rounded(out + t * width + w, total, (t < tokens) & (w < width))


@kernel_for(reference.collect)
def collect(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    (tokens, k), width = places.shape, rows.size(1)
    out = rows.new_empty(tokens, width)
    if not rows.numel():
        return out.zero_()
    rows = _with_dense_rows(rows)
    vector = vector_for(rows, width, rows.stride(0))
    columns = block_for(width, COLLECT_VECTORS * vector)
    each = COLLECT_VECTORS * vector // columns
    _collect(
        blocks(tokens, each) * blocks(width, columns), COLLECT_WARPS,
        out, rows, places, None if weights is None else weights.contiguous(),
        tokens, k, width // vector, rows.stride(0) // vector, vector, each, columns, block_for(k, COLLECT_UNROLL),
    )  # fmt: skip
    return out


@Kernel
def _spread(
    out: tl.tensor, dots: tl.tensor, tokens: tl.tensor, places: tl.tensor, weights: tl.tensor, rows: tl.tensor,
    choices: tl.int64, k: tl.int64, vectors: tl.int64, tokens_t: tl.int64, rows_r: tl.int64,
    VECTOR: tl.constexpr, CHOICES: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    width = vectors * VECTOR
    choice = tl.program_id(0) * CHOICES + tl.arange(0, CHOICES)[:, None]
    exists = choice < choices
    at = tl.load(places + choice, exists, other=-1)
    kept = at >= 0
    at = tl.where(kept, at, -1 - at).to(tl.int64)
    token = tokens + (choice // k.to(tl.int32)) * tokens_t * VECTOR
    total = widen(tl.zeros((CHOICES, LANES), tokens.dtype.element_ty))
    if weights is not None:
        weight = widen(tl.load(weights + choice, kept, other=0)).to(total.dtype)
    for first in range(0, width, LANES):
        w = first + tl.arange(0, LANES)[None, :]
        x = tl.load(token + w, kept & (w < width), other=0)
        if dots is not None:
            total += widen(x) * widen(tl.load(rows + at * rows_r * VECTOR + w, kept & (w < width), other=0))
        if weights is None:
            tl.store(out + at * width + w, x, exists & (w < width))
        else:
            store_rounded(out + at * width + w, widen(x) * weight, exists & (w < width))
    if dots is not None:
        store_rounded(dots + choice, add_pairs(total, CHOICES, LANES), exists)


@kernel_for(reference.spread)
def spread(tokens: Tensor, places: Tensor, weights: Tensor | None, rows: Tensor | None) -> tuple[Tensor, Tensor | None]:
    choices, width = places.numel(), tokens.size(1)
    out = tokens.new_empty(choices, width)
    dots = None if rows is None or weights is None else weights.new_empty(places.shape)
    if not out.numel():
        return out, None if dots is None else dots.zero_()
    tokens, rows = _with_dense_rows(tokens), None if rows is None else _with_dense_rows(rows)
    strides = tokens.stride(0), 0 if rows is None else rows.stride(0)
    vector = vector_for(tokens, width, *strides)
    _spread(
        blocks(choices, SPREAD_CHOICES), SPREAD_WARPS,
        out, dots, tokens, places, None if weights is None else weights.contiguous(), rows,
        choices, places.size(1), width // vector, strides[0] // vector, strides[1] // vector,
        vector, SPREAD_CHOICES, LANES,
    )  # fmt: skip
    return out, dots
