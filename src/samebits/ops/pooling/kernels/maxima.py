"""Backward of max pooling, and unpooling. `reference.maxima` states the order.

A thread serves one window. It adds the gradients of the windows that have its winner, and the first of those windows
stores the sum. Elements that won nothing, which are most, cost only their share of a fill.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import as_index, store_rounded, widen
from samebits.ops._core.kernels.launch import Kernel, block_for, blocks
from samebits.ops._core.kernels.terms import assert_in_range, last_write, load_index
from samebits.ops.pooling.reference import maxima as reference
from samebits.ops.pooling.reference.maxima import Placing
from samebits.ops.pooling.reference.windows import Axis

BLOCK, WARPS = 256, 8
_MOST_UNROLLED = 27
# Of many small planes an unpooling program takes a whole one, so that it scatters into memory that is still cached.
PLANE_BLOCK, PLANE_WARPS = 1024, 32
_FEWEST_PLANES, _LARGEST_PLANE = 256, 1 << 16


@triton.jit
def _holds(window: tl.tensor, place: tl.tensor, axis: tl.tuple, PLACING: tl.constexpr) -> tl.tensor:
    """Whether a window exists along an axis and, as far as is known, has this place in it."""
    size, outputs, before, step, width = axis
    if PLACING == "adaptive":
        holds = (window * size < (place + 1) * outputs) & ((window + 1) * size > place * outputs)
    else:
        holds = (window >= 0) & (window < outputs)
        if PLACING == "sliding":
            within = place + before - window * step
            holds &= (within >= 0) & (within < width)
    return holds


@triton.jit
def _split(x: tl.tensor, size: tl.tensor, WIDE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`divmod` of numbers that are not negative, which is quicker unsigned."""
    quotient = x // size if WIDE else (x.to(tl.uint32) // size.to(tl.uint32)).to(tl.int32)
    return quotient, x - quotient * size


@Kernel
def _to_winners(
    out: tl.tensor, grad: tl.tensor, winners: tl.tensor, count: tl.int64, size: tl.int64, inner: tl.int64,
    size0: tl.int64, outputs0: tl.int64, before0: tl.int64, step0: tl.int64, width0: tl.int64,
    size1: tl.int64, outputs1: tl.int64, before1: tl.int64, step1: tl.int64, width1: tl.int64,
    size2: tl.int64, outputs2: tl.int64, before2: tl.int64, step2: tl.int64, width2: tl.int64,
    PLACING: tl.constexpr, RANK: tl.constexpr, TAPS0: tl.constexpr, TAPS1: tl.constexpr, TAPS2: tl.constexpr,
    UNROLL: tl.constexpr, INNER: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Axis 0 is the last. Along an axis at most TAPS windows may hold one place."""
    given = (
        (size0, outputs0, before0, step0, width0), (size1, outputs1, before1, step1, width1),
        (size2, outputs2, before2, step2, width2),
    )  # fmt: skip
    TAPS: tl.constexpr = (TAPS0, TAPS1, TAPS2)
    at = as_index(tl.program_id(0), WIDE) * BLOCK + tl.arange(0, BLOCK)
    exists = at < as_index(count, WIDE)
    winner, live = load_index(winners + at, exists, size, False)
    places, stride = as_index(tl.where(live, winner, 0), WIDE), as_index(inner * 0 + 1, WIDE)
    windows, channel = at, 0
    if INNER:
        stride = as_index(inner, WIDE)
        windows, channel = _split(at, stride, WIDE)

    # Along each axis, the first window that may have the winner.
    taps: tl.tuple = ()
    for level in tl.static_range(RANK):
        axis: tl.tuple = ()
        for part in tl.static_range(5):
            axis += (as_index(given[level][part], WIDE),)
        windows, window = _split(windows, axis[1], WIDE)
        place = places
        if level < RANK - 1:
            places, place = _split(places, axis[0], WIDE)
        live &= _holds(window, place, axis, PLACING)
        first = window - TAPS[level] // 2 if PLACING == "random" else window
        if PLACING != "random":
            for back in tl.static_range(1, TAPS[level]):
                first -= _holds(window - back, place, axis, PLACING).to(first.dtype)
        taps += ((first, window, place, axis, stride),)
        stride *= axis[1]
    if PLACING != "sliding":
        assert_in_range(live, exists)

    total, stores = widen(tl.zeros((BLOCK,), grad.dtype.element_ty)), live
    for some in range(0, TAPS0 * TAPS1 * TAPS2, UNROLL):
        for u in tl.static_range(UNROLL):
            rest, shift, inside = some + u, at * 0, live
            for level in tl.static_range(RANK):
                other = taps[level][0] + rest % TAPS[level]
                rest, shift = rest // TAPS[level], shift + (other - taps[level][1]) * taps[level][4]
                inside &= _holds(other, taps[level][2], taps[level][3], PLACING)
            same = inside & (tl.load(winners + (at + shift), inside) == winner)
            total = tl.where(same, total + widen(tl.load(grad + (at + shift), inside)), total)
            stores &= ~same | (shift >= 0)
    store_rounded(out + (windows.to(tl.int64) * size + winner) * (inner if INNER else 1) + channel, total, stores)


@kernel_for(reference.to_winners)
def to_winners(grad: Tensor, winners: Tensor, placing: Placing, axes: Sequence[Axis], reach: Sequence[int]) -> Tensor:
    """The gradient, to the bits of `reference.maxima.to_winners`. `grad` is not empty."""
    count, size, inner = grad.numel(), prod(axis.size for axis in axes), grad.size(-1)
    out = grad.new_full((len(grad), size, inner), 0)
    taps = (*(far * (2 if placing == "random" else 1) + 1 for far in reversed(reach)), 1)[:3]
    unroll = prod(taps) if prod(taps) <= _MOST_UNROLLED else taps[0] if taps[0] <= _MOST_UNROLLED else 1
    # With room for windows that lie past either end.
    wide = max(count, size, *(axis.size * axis.outputs * (placing == "adaptive") for axis in axes)) >= 2**29
    geometry = [x for axis in (*reversed(axes), Axis(1, 1))[:3] for x in axis[:5]]
    _to_winners(
        blocks(count, BLOCK), WARPS, out, grad, winners, count, size, inner, *geometry,
        placing, len(axes), *taps, unroll, inner > 1, wide, BLOCK,
    )  # fmt: skip
    return out


@Kernel
def _unpool(
    out: tl.tensor, claims: tl.tensor, values: tl.tensor, places: tl.tensor, size: tl.int64, terms: tl.int64,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`claims` may be `out`, since each place reads only its own claim."""
    program, size, terms = tl.program_id(0).to(tl.int64), size.to(tl.int32), terms.to(tl.int32)
    out, claims = out + program * size, claims + program * size
    values, places = values + program * terms, places + program * terms
    for first in range(0, size, BLOCK):
        e = first + tl.arange(0, BLOCK)
        tl.store(claims + e, -1, e < size)
    tl.debug_barrier()
    for first in range(0, terms, BLOCK):
        e = first + tl.arange(0, BLOCK)
        place, valid = load_index(places + e, e < terms, size, False)
        assert_in_range(valid, e < terms)
        tl.atomic_max(claims + place, e, valid, sem="relaxed")
    tl.debug_barrier()
    for first in range(0, size, 4 * BLOCK):
        at = first + tl.arange(0, 4 * BLOCK)
        last = tl.load(claims + at, at < size, other=-1, cache_modifier=".cg")
        tl.store(out + at, tl.load(values + last, last >= 0, other=0), at < size)


@kernel_for(reference.unpool)
def unpool(values: Tensor, places: Tensor, size: int) -> Tensor:
    """The bits of `reference.maxima.unpool`. Nothing is empty."""
    outer, terms = values.shape
    if outer < _FEWEST_PLANES or max(size, terms) > _LARGEST_PLANE:
        out = values.new_full((outer, size), 0)
        last_write(out.unsqueeze(2), places.unsqueeze(2), values.unsqueeze(2), False, True)
        return out
    out = values.new_empty(outer, size)
    claims = out if out.dtype == torch.int32 else out.new_empty(out.shape, dtype=torch.int32)
    _unpool(outer, PLANE_WARPS, out, claims, values.contiguous(), places.contiguous(), size, terms, PLANE_BLOCK)
    return out


@Kernel
def _first_holders(
    found: tl.tensor, maxima: tl.tensor, indices: tl.tensor, offsets: tl.tensor, bags: tl.int64, width: tl.int64,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    program, across = tl.program_id(0).to(tl.int64), tl.cdiv(width, COLUMNS)
    bag = program // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = program % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (bag < bags) & (column < width)
    winner = tl.load(maxima + bag * width + column, live)
    first, end = tl.load(offsets + bag, bag < bags, other=0), tl.load(offsets + bag + 1, bag < bags, other=0)
    holder = tl.full((ROWS, COLUMNS), -1, first.dtype)
    for back in range(0, tl.max(end - first), 4):
        for u in tl.static_range(4):
            t = end - 1 - back - u
            holder = tl.where((t >= first) & (tl.load(indices + t, t >= first) == winner), t, holder)
    tl.store(found + bag * width + column, holder, live)


@kernel_for(reference.first_holders)
def first_holders(maxima: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
    """The result of `reference.maxima.first_holders`. Nothing is empty."""
    (bags, width), found = maxima.shape, offsets.new_empty(maxima.shape)
    columns = block_for(width, 128)
    rows = 512 // columns
    programs = blocks(bags, rows) * blocks(width, columns)
    _first_holders(programs, 4, found, maxima, indices.contiguous(), offsets, bags, width, rows, columns)
    return found
