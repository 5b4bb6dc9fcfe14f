"""Backward of max pooling, and unpooling. `reference.maxima` states the order.

A thread serves one window. It adds the gradients of the windows that have its winner, and the first of those windows
stores the sum. Elements that won nothing, which are most, cost only their share of a fill.

Where there are many small planes a program takes a whole one, so that it scatters into memory that is still cached.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels.arithmetic import as_index, store_rounded, widen
from samebits.kernels.launch import Kernel, block_for, blocks
from samebits.kernels.taps import span
from samebits.kernels.terms import assert_in_range, last_write, load_index
from samebits.reference.maxima import Placing
from samebits.reference.windows import Axis

BLOCK, WARPS = 512, 4
PLANE_BLOCK, PLANE_WARPS = 1024, 16
_FEWEST_PLANES, _LARGEST_PLANE = 256, 1 << 16
_MOST_UNROLLED = 27


@triton.jit
def _fill(pointer: tl.tensor, count: tl.tensor, value: tl.constexpr, BLOCK: tl.constexpr) -> None:
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(pointer + at, tl.full((BLOCK,), value, tl.int32).to(pointer.dtype.element_ty), at < count)
    tl.debug_barrier()


@triton.jit
def _candidates(
    window: tl.tensor, place: tl.tensor, axis: tl.tuple, PLACING: tl.constexpr, TAPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first and last window along an axis that may hold this place, counted from this window."""
    if PLACING == "random":
        first, last = tl.maximum(window - TAPS // 2, 0), tl.minimum(window + TAPS // 2, axis[1] - 1)
    else:
        first, last = span(place, axis, "average" if PLACING == "sliding" else "adaptive")
    return first - window, last - window


@Kernel
def _to_winners(
    out: tl.tensor, grad: tl.tensor, winners: tl.tensor, count: tl.int64, each: tl.int64, inner: tl.int64,
    size0: tl.int64, outputs0: tl.int64, before0: tl.int64, step0: tl.int64, width0: tl.int64,
    size1: tl.int64, outputs1: tl.int64, before1: tl.int64, step1: tl.int64, width1: tl.int64,
    size2: tl.int64, outputs2: tl.int64, before2: tl.int64, step2: tl.int64, width2: tl.int64,
    PLACING: tl.constexpr, RANK: tl.constexpr, TAPS0: tl.constexpr, TAPS1: tl.constexpr, TAPS2: tl.constexpr,
    UNROLL: tl.constexpr, PLANE: tl.constexpr, INNER: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Axis 0 is the last. A program serves `each` windows."""
    given = (
        (size0, outputs0, before0, step0, width0), (size1, outputs1, before1, step1, width1),
        (size2, outputs2, before2, step2, width2),
    )  # fmt: skip
    TAPS: tl.constexpr = (TAPS0, TAPS1, TAPS2)
    axes: tl.tuple = ()
    for level in tl.static_range(RANK):
        axis: tl.tuple = ()
        for part in tl.static_range(5):
            axis += (as_index(given[level][part], WIDE),)
        axes += (axis + (0,),)  # noqa: RUF005
    program, each = as_index(tl.program_id(0), WIDE), as_index(each, WIDE)
    size, inner = as_index(size0 * size1 * size2, WIDE), as_index(inner, WIDE) if INNER else 1
    if PLANE:
        _fill(out + program.to(tl.int64) * size * inner, size * inner, 0, BLOCK)
    end = tl.minimum((program + 1) * each, as_index(count, WIDE))
    for first in range(program * each, end, BLOCK):
        at = first + tl.arange(0, BLOCK)
        winner, live = load_index(winners + at, at < end, size, False)
        window, place, stride = at // inner, as_index(tl.where(live, winner, 0), WIDE), inner
        channel = at - window * inner
        ranges: tl.tuple = ()
        for level in tl.static_range(RANK):
            places, windows = axes[level][0], axes[level][1]
            low, high = _candidates(window % windows, place % places, axes[level], PLACING, TAPS[level])
            live &= (low <= 0) & (high >= 0)
            ranges += ((low, high, stride),)
            window, place, stride = window // windows, place // places, stride * windows
        if PLACING != "sliding":
            assert_in_range(live, at < end)

        total, stores = widen(tl.zeros((BLOCK,), grad.dtype.element_ty)), live
        for some in range(0, TAPS0 * TAPS1 * TAPS2, UNROLL):
            for u in tl.static_range(UNROLL):
                rest, shift, inside = some + u, at * 0, live
                for level in tl.static_range(RANK):
                    k = ranges[level][0] + rest % TAPS[level]
                    rest, shift = rest // TAPS[level], shift + k * ranges[level][2]
                    inside &= k <= ranges[level][1]
                same = inside & (tl.load(winners + (at + shift), inside) == winner)
                total = tl.where(same, total + widen(tl.load(grad + (at + shift), same)), total)
                stores &= ~same | (shift >= 0)
        store_rounded(out + (window.to(tl.int64) * size + winner) * inner + channel, total, stores)


def _by_planes(outer: int, elements: int) -> bool:
    return outer >= _FEWEST_PLANES and elements <= _LARGEST_PLANE


def to_winners(grad: Tensor, winners: Tensor, placing: Placing, axes: Sequence[Axis], reach: Sequence[int]) -> Tensor:
    """The gradient, to the bits of `reference.maxima.to_winners`. `grad` is not empty."""
    outer, inner, count = grad.size(0), grad.size(-1), grad.numel()
    shape = outer, prod(axis.size for axis in axes), inner
    plane = _by_planes(outer, max(shape[1] * inner, count // outer))
    out = grad.new_empty(shape) if plane else grad.new_full(shape, 0)
    each, block, warps = (count // outer, PLANE_BLOCK, PLANE_WARPS) if plane else (BLOCK, BLOCK, WARPS)
    taps = (*(far * (2 if placing == "random" else 1) + 1 for far in reversed(reach)), 1)[:3]
    unroll = prod(taps) if prod(taps) <= _MOST_UNROLLED else taps[0] if taps[0] <= _MOST_UNROLLED else 1
    wide = max(count, shape[1], *(axis.size * axis.outputs * (placing == "adaptive") for axis in axes)) >= 2**30
    geometry = [x for axis in (*reversed(axes), Axis(1, 1))[:3] for x in axis[:5]]
    _to_winners(
        blocks(count, each), warps, out, grad, winners, count, each, inner, *geometry,
        placing, len(axes), *taps, unroll, plane, inner > 1, wide, block,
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
    _fill(claims, size, -1, BLOCK)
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


def unpool(values: Tensor, places: Tensor, size: int) -> Tensor:
    """The bits of `reference.maxima.unpool`. Nothing is empty."""
    outer, terms = values.shape
    if not _by_planes(outer, max(size, terms)):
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


def first_holders(maxima: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
    """The result of `reference.maxima.first_holders`. Nothing is empty."""
    (bags, width), found = maxima.shape, offsets.new_empty(maxima.shape)
    columns = block_for(width, 128)
    programs = blocks(bags, BLOCK // columns) * blocks(width, columns)
    _first_holders(
        programs, WARPS, found, maxima, indices.contiguous(), offsets, bags, width, BLOCK // columns, columns
    )
    return found
