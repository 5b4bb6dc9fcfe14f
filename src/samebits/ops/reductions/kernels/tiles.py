"""What kernels over [outer, inner, terms] share: the tiling, and the sums of `reference.totals`.

A program takes ROWS rows and walks along them TERMS at a time, once for the extremes and again for the sums. The
second walk mostly reads the cache. Values of a row are tiles with one term, which broadcast against the rest.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.kernels.arithmetic import aligned, store_quickly, widen

# Adding this rounds to a multiple of 2**-47, and leaves that multiple in the low bits.
SHIFTER, SHIFTER_BITS = tl.constexpr(48.0), tl.constexpr(0x4048 << 48)
# So many terms of up to 2**48 fit an int64.
SPAN = tl.constexpr(1 << 14)

# No tile moves a bit. Each is the longest row that it serves, then its rows, terms and warps.
Tiles = tuple[tuple[int | None, int, int, int], ...]
ALONG = (8, 128, 4, 4), (128, 16, 32, 2), (1024, 1, 256, 1), (3072, 1, 512, 2), (16384, 1, 1024, 4), (None, 1, 2048, 8)
ACROSS = (32, 512, 1, 4), (None, 64, 16, 4)


class Tiling(NamedTuple):
    rows: int
    terms: int
    warps: int
    # What is adjacent in memory: the terms, the rows, or neither.
    layout: Literal["along", "across", "strided"]
    vector: int

    def constants(self) -> tuple[int, int, str, int]:
        return self.rows, self.terms, self.layout, self.vector


def tiling(x: Tensor, along: Tiles | None = None) -> Tiling:
    """Loads are 16 bytes wide or one element, so that a changing length meets few variants."""
    (_, inner, terms), (outer_step, inner_step, step), wide = x.shape, x.stride(), 16 // x.element_size()
    across = step != 1 and inner_step == 1 and inner >= 16
    rows, block, warps = next(
        tile for most, *tile in (ACROSS if across else along or ALONG) if most is None or terms <= most
    )
    if step != 1 and not across:
        return Tiling(rows, block, warps, "strided", 1)
    sizes = (outer_step, inner, step) if across else (outer_step, inner_step, terms, block)
    vector = wide if all(size % wide == 0 for size in sizes) else 1
    return Tiling(rows, block, warps, "across" if across else "along", vector)


def sizes_of(x: Tensor) -> tuple[int, ...]:
    """The kernels' `rows`, `inner`, `terms`, `outer_step`, `inner_step` and `step`."""
    outer, inner, terms = x.shape
    return outer * inner, inner, terms, *x.stride()


@triton.jit
def place(
    block: tl.tensor, rows: tl.tensor, inner: tl.tensor, outer_step: tl.tensor, inner_step: tl.tensor, step: tl.tensor,
    ROWS: tl.constexpr, TERMS: tl.constexpr, LAYOUT: tl.constexpr, VECTOR: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The rows' numbers, and a tile: where each row starts, whether it exists, the terms' places and their stride.

    What is adjacent in memory goes on the last axis.
    """
    row, at = block.to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, TERMS)
    if LAYOUT == "across":
        row, at, inner = row[None, :], at[:, None], aligned(inner, VECTOR)
        start = row // inner * aligned(outer_step, VECTOR) + row % inner
        tile = start, row < aligned(rows, VECTOR), at, aligned(step, VECTOR)
    else:
        row, at = row[:, None], at[None, :]
        start = row * aligned(inner_step, VECTOR)
        if rows != inner:
            start = row // inner * aligned(outer_step, VECTOR) + row % inner * aligned(inner_step, VECTOR)
        tile = start, row < rows, at, step
    return row, tile


@triton.jit
def reach(tile: tl.tuple, first: tl.tensor, end: tl.tensor, LAYOUT: tl.constexpr, VECTOR: tl.constexpr) -> tl.tuple:
    """The offsets of the terms from `first` on, and which of them lie before `end`."""
    start, live, at, step = tile
    left = tl.minimum(end - first, at.numel).to(tl.int32)
    if LAYOUT == "along":
        found = start + aligned(first, VECTOR) + at, live & (at < aligned(left, VECTOR))
    else:
        found = start + first * step + at * step, live & (at < left)
    return found


@triton.jit
def extremes(
    x: tl.tensor, tile: tl.tuple, first: tl.tensor, end: tl.tensor,
    TERM: tl.constexpr, LAYOUT: tl.constexpr, VECTOR: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each row's least and greatest element, or magnitude if signs don't matter. A NaN counts as both infinities."""
    AXIS: tl.constexpr = 0 if LAYOUT == "across" else 1
    shape: tl.constexpr = (tile[0] + tile[2]).shape
    high = tl.full(shape, float("-inf"), tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32)
    low = -high
    for begin in range(first, end, tile[2].numel):
        offsets, inside = reach(tile, begin, end, LAYOUT, VECTOR)
        # Zeros change no sum's scale.
        values = widen(tl.load(x + offsets, inside, other=float("-inf") if TERM == "exp" else 0))
        if TERM == "number":
            values = tl.where(values != values, 0, values)
        elif TERM == "magnitude" or TERM == "square":
            values = tl.abs(values)
        higher, lower = tl.maximum(high, values, propagate_nan=tl.PropagateNan.ALL), tl.minimum(low, values)
        if TERM == "deviation":
            higher, lower = tl.where(inside, higher, high), tl.where(inside, lower, low)
        high, low = higher, lower
    low, high = tl.where(high != high, float("-inf"), low), tl.where(high != high, float("inf"), high)
    return tl.min(low, AXIS, keep_dims=True), tl.max(high, AXIS, keep_dims=True)


@triton.jit
def _term(x: tl.tensor, TERM: tl.constexpr) -> tl.tensor:
    if TERM == "number":
        x = tl.where(x != x, 0, x)
    elif TERM == "magnitude":
        x = tl.abs(x)
    x = x.to(tl.float64)
    return x * x if TERM == "square" else x


@triton.jit
def frame_of(low: tl.tensor, high: tl.tensor, TERM: tl.constexpr) -> tl.tuple:
    """A row's centre, which is finite if the row is, the scale of its terms, and that scale's reciprocal."""
    if TERM == "deviation":
        low, high = low.to(tl.float64), high.to(tl.float64)
        centre = (low + high) * 0.5
        peak = tl.maximum(high - centre, centre - low)
    else:
        # Infinities add up alike in any order.
        low, high = low.to(tl.float64), _term(high, "square" if TERM == "square" else "value")
        centre = low * 0.5 + high * 0.5
        peak = high if TERM == "square" else tl.maximum(-low, high)
    field = tl.minimum(tl.maximum((peak.to(tl.int64, bitcast=True) >> 52) & 2047, 1), 2046)
    return centre, ((2047 - field) << 52).to(tl.float64, bitcast=True) * 0.5, (field << 52).to(tl.float64, bitcast=True)


@triton.jit
def to_fixed(x: tl.tensor) -> tl.tensor:
    """The nearest multiple of 2**-47, as an integer."""
    return (x + SHIFTER).to(tl.int64, bitcast=True) - SHIFTER_BITS


@triton.jit
def carried(words: tl.tuple, sums: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """Add a span's terms to a row's total, which is kept as its upper and its lower word."""
    span = tl.sum(sums, AXIS, keep_dims=True)
    return words[0] + (span >> 32), words[1] + (span & 0xFFFFFFFF)


@triton.jit
def value_of(words: tl.tuple) -> tl.tensor:
    return words[0].to(tl.float64) * 2.0**-15 + words[1].to(tl.float64) * 2.0**-47


@triton.jit
def fixed_sums(
    x: tl.tensor, tile: tl.tuple, first: tl.tensor, end: tl.tensor, frame: tl.tuple,
    TERM: tl.constexpr, PRECISE: tl.constexpr, LAYOUT: tl.constexpr, VECTOR: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Two totals for each row. The second is of halved squares for "deviation", and of remainders if PRECISE."""
    AXIS: tl.constexpr = 0 if LAYOUT == "across" else 1
    shape: tl.constexpr = (tile[0] + tile[2]).shape
    centre, scale, _ = frame
    firsts = tl.zeros(scale.shape, tl.int64), tl.zeros(scale.shape, tl.int64)
    seconds = tl.zeros(scale.shape, tl.int64), tl.zeros(scale.shape, tl.int64)
    for span in range(first, end, SPAN):
        sums, others = tl.zeros(shape, tl.int64), tl.zeros(shape, tl.int64)
        for begin in range(span, tl.minimum(span + SPAN, end), tile[2].numel):
            offsets, inside = reach(tile, begin, end, LAYOUT, VECTOR)
            terms = _term(widen(tl.load(x + offsets, inside, other=0)), TERM)
            if TERM == "deviation":
                terms = tl.where(inside, terms - centre, 0)
            terms *= scale
            sums += to_fixed(terms)
            if TERM == "deviation":
                others += to_fixed(terms * terms * 0.5)
            elif PRECISE:
                others += to_fixed((terms - (terms + SHIFTER - SHIFTER)) * 2.0**48)
        firsts = carried(firsts, sums, AXIS)
        if TERM == "deviation" or PRECISE:
            seconds = carried(seconds, others, AXIS)
    return firsts, seconds


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


@triton.jit
def total_of(sums: tl.tuple, frame: tl.tuple, divisor: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    centre, _, unscale = frame
    total = value_of(sums[0])
    if PRECISE:
        total += value_of(sums[1]) * 2.0**-48
    if divisor != 1:
        total /= divisor
    return tl.where(is_finite(centre), total * unscale, centre)


@triton.jit
def moments_of(sums: tl.tuple, frame: tl.tuple, count: tl.tensor, divisor: tl.tensor) -> tl.tuple:
    centre, _, unscale = frame
    first, second = value_of(sums[0]), value_of(sums[1]) * 2
    offset, finite = first / count.to(tl.float64), is_finite(centre)
    spread = tl.maximum(second - first * offset, 0) / divisor * unscale * unscale
    return tl.where(finite, centre + offset * unscale, centre), tl.where(finite, spread, float("nan"))


@triton.jit
def store_result(pointer: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """From float64. Half types are reached through float32."""
    store_quickly(pointer, x if pointer.dtype.element_ty == tl.float64 else x.to(tl.float32), mask)
