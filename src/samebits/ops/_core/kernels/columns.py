"""The exact sum of each column, rounded once. `reference.exact` states the arithmetic.

A block reads its rows once and adds them in float64. Only if that may have changed a result, or the terms are float64
themselves, does it read them again and add them as integers.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import widen
from samebits.ops._core.kernels.launch import Kernel, blocks, vector_for
from samebits.ops._core.reference import columns as reference
from samebits.ops._core.reference import exact
from samebits.ops._core.reference.columns import BELOW_HALF, exact_spread

WARPS = 4
# One column for each thread, which keeps the rare integer path from setting the kernel's need of registers.
LANES = 32 * WARPS
# Rows whose loads are in flight together.
UNROLL = 4

DIGIT, MASK, HALF = (tl.constexpr(x) for x in (exact.DIGIT, (1 << exact.DIGIT) - 1, 1 << (exact.DIGIT - 1)))
TWO_MASKS, UNROUNDED = tl.constexpr((1 << 2 * exact.DIGIT) - 1), tl.constexpr(BELOW_HALF)


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        bits = x.to(tl.int64, bitcast=True)
    elif x.dtype == tl.float32:
        bits = x.to(tl.int32, bitcast=True)
    else:
        bits = x.to(tl.int16, bitcast=True)
    return bits


@triton.jit
def _store_bits(pointer: tl.tensor, bits: tl.tensor, mask: tl.tensor) -> None:
    kind: tl.constexpr = pointer.dtype.element_ty
    if kind == tl.float32:
        bits = bits.to(tl.int32)
    elif kind != tl.float64:
        bits = bits.to(tl.int16)
    tl.store(pointer, bits.to(kind, bitcast=True), mask)


@triton.jit
def _rounded(total: tl.tensor, divisor: tl.tensor, FRACTION: tl.constexpr, TOP: tl.constexpr) -> tl.tensor:
    """The bits of a float64 total over the divisor, in the narrower type."""
    if divisor > 1:
        total = total / divisor.to(tl.float64)
    if FRACTION == 23:
        bits = _bits(total.to(tl.float32))
    else:
        wide = _bits(total)
        single = ((wide | ((wide & UNROUNDED) + UNROUNDED)) & (-1 - UNROUNDED)).to(tl.float64, bitcast=True)
        if FRACTION == 10:
            bits = _bits(single.to(tl.float32).to(tl.float16)).to(tl.int32)
        else:
            bits = _bits(single.to(tl.float32))
            bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return tl.where(total != total, (2 * TOP + 1) << (FRACTION - 1), bits)


@triton.jit
def _term(
    pointer: tl.tensor, live: tl.tensor, FRACTION: tl.constexpr, TOP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Whether it is negative, whether it is finite, its mantissa and its position."""
    bits = _bits(tl.load(pointer, live, other=0.0)).to(tl.int64)
    field = ((bits >> FRACTION) & TOP).to(tl.int32)
    hidden = ((field > 0) & (field < TOP)).to(tl.int64) << FRACTION
    return bits < 0, field < TOP, (bits & ((1 << FRACTION) - 1)) | hidden, tl.maximum(field, 1) - 1


@triton.jit
def _quotient(
    high: tl.tensor, low: tl.tensor, tail: tl.tensor, unit: tl.tensor, divisor: tl.tensor,
    FRACTION: tl.constexpr, TOP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    low = low - (tail < 0).to(tl.int64)
    high = tl.maximum(high - (low < 0).to(tl.int64), HALF - 1)
    low = low & TWO_MASKS
    upper = high // divisor
    rest = ((high % divisor) << DIGIT) | (low >> DIGIT)
    last = ((rest % divisor) << DIGIT) | (low & MASK)
    lower = ((rest // divisor) << DIGIT) | (last // divisor)

    cut = (_bits(upper.to(tl.float64)) >> 52) - 1024
    inexact = (tail != 0) | (last % divisor != 0) | ((lower >> cut) << cut != lower)
    kept = (upper << (-cut + 2 * DIGIT)) | (lower >> cut) | inexact.to(tl.int64)
    drop = tl.maximum(60 + (kept >> 61) - FRACTION, -(unit + cut))
    exponent = unit + cut + drop
    drop = tl.minimum(drop, 63)
    nearest = (kept + (tl.full(drop.shape, 1, tl.int64) << (drop - 1)) - 1 + ((kept >> drop) & 1)) >> drop
    return tl.where(exponent < TOP - 1, (exponent << FRACTION) + nearest, TOP << FRACTION)


@triton.jit
def _exact(
    column: tl.tensor, live: tl.tensor, terms: tl.tensor, stride: tl.tensor, divisor: tl.tensor, carries: tl.tensor,
    FRACTION: tl.constexpr, TOP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The bits of `reference.exact.exact_sum`."""
    lowest, highest = tl.full(live.shape, TOP, tl.int32), tl.zeros(live.shape, tl.int32)
    all_negative, plus_infinity, minus_infinity = highest == 0, highest != 0, highest != 0
    for row in range(terms):
        negative, finite, mantissa, position = _term(column + row * stride, live, FRACTION, TOP)
        lowest = tl.where(finite & (mantissa != 0), tl.minimum(lowest, position), lowest)
        highest = tl.where(finite, tl.maximum(highest, position), highest)
        all_negative &= negative
        # A NaN counts as both.
        plus_infinity |= ~finite & (~negative | (mantissa != 0))
        minus_infinity |= ~finite & (negative | (mantissa != 0))

    # The compiler would take `third = second` to change nothing if both began as one value.
    first, second = tl.zeros(live.shape, tl.int64), tl.zeros(live.shape, tl.int64)
    third, fourth = tl.zeros(live.shape, tl.int64), tl.zeros(live.shape, tl.int64)
    zero = tl.zeros(live.shape, tl.int64)
    carry, below = zero, zero
    high, low, tail, unit = zero, zero, zero, zero
    length = tl.maximum(tl.max(highest - lowest), 0) + FRACTION + 1 + carries.to(tl.int32)
    for place in range((length + 2) // DIGIT + 1):
        for row in range(terms):
            negative, finite, mantissa, position = _term(column + row * stride, live, FRACTION, TOP)
            offset = position - lowest - place * DIGIT
            part = (mantissa >> tl.minimum(tl.maximum(-offset, 0), 63).to(tl.int64)) & MASK
            part = (part << tl.minimum(tl.maximum(offset, 0), DIGIT).to(tl.int64)) & MASK
            carry += tl.where(finite, tl.where(negative, -part, part), 0)
        below = tl.where(fourth != 0, fourth, below)
        fourth = third
        third = second
        second = first
        first = ((carry + HALF) & MASK) - HALF
        carry = (carry - first) >> DIGIT
        high = tl.where(first != 0, first * (MASK + 1) + second, high)
        low = tl.where(first != 0, third * (MASK + 1) + fourth, low)
        tail = tl.where(first != 0, below, tail)
        unit = tl.where(first != 0, (lowest + (place - 3) * DIGIT).to(tl.int64), unit)

    sign = tl.where(high < 0, -1, 1).to(tl.int64)
    bits = tl.where(high == 0, 0, _quotient(high * sign, low * sign, tail * sign, unit, divisor, FRACTION, TOP))
    special = plus_infinity | minus_infinity
    bits = tl.where(special, TOP << FRACTION, bits)
    minus = tl.where(special, minus_infinity, tl.where(high == 0, all_negative, high < 0))
    bits = tl.where(minus, bits | -((TOP + 1) << FRACTION), bits)
    return tl.where(plus_infinity & minus_infinity, (2 * TOP + 1) << (FRACTION - 1), bits)


@triton.jit
def _take(
    x: tl.tensor, total: tl.tensor, largest: tl.tensor, smallest: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a row. Magnitudes are kept as float32's bits less the sign, and zero wraps round to be the largest."""
    x = widen(x)
    magnitude = x.to(tl.uint32, bitcast=True) << 1
    return total + x.to(tl.float64), tl.maximum(largest, magnitude), tl.minimum(smallest, magnitude - 1)


@Kernel
def _column_sum(
    out: tl.tensor, rows: tl.tensor,
    terms: tl.int64, width: tl.int64, stride: tl.int64, divisor: tl.int64, carries: tl.int64, allowed: tl.int64,
    FRACTION: tl.constexpr, TOP: tl.constexpr, VECTOR: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """`width` and `stride` are in vectors, so that the compiler sees that loads are aligned."""
    start, count = tl.program_id(0).to(tl.int64) * BLOCK, terms.to(tl.int32)
    width, stride = width * VECTOR, stride * VECTOR
    doubtful = count > 0
    if FRACTION != 52:
        at = start + tl.arange(0, BLOCK)
        live, column = at < width, rows + at
        total = (tl.full((BLOCK,), 1, tl.float64) * -1.0) * 0.0  # -0, whose sign Triton drops from a literal
        largest, smallest = tl.zeros((BLOCK,), tl.uint32), tl.full((BLOCK,), 0xFFFFFFFF, tl.uint32)
        for _ in range(count // UNROLL):
            for ahead in tl.static_range(UNROLL):
                x = tl.load(column + ahead * stride, live, other=0.0)
                total, largest, smallest = _take(x, total, largest, smallest)
            column += UNROLL * stride
        for _ in range(count % UNROLL):
            total, largest, smallest = _take(tl.load(column, live, other=0.0), total, largest, smallest)
            column += stride
        highest = (largest >> 24).to(tl.int32)
        inexact = (highest - (smallest >> 24).to(tl.int32) > allowed.to(tl.int32)) & (highest != 255)
        doubtful = tl.max(inexact.to(tl.int32)) != 0
        if doubtful:
            # Most sums are far from halfway between two floats: both ends of the error's range round alike.
            error = ((highest.to(tl.int64) + (1023 - 126 - 52) + 2 * carries) << 52).to(tl.float64, bitcast=True)
            inexact &= _rounded(total - error, divisor, FRACTION, TOP) != _rounded(
                total + error, divisor, FRACTION, TOP
            )
            doubtful = tl.max(inexact.to(tl.int32)) != 0
        _store_bits(out + at, _rounded(total, divisor, FRACTION, TOP), live & ~doubtful)
    if doubtful:
        for part in range(BLOCK // LANES):
            lane = start + part * LANES + tl.arange(0, LANES)
            bits = _exact(rows + lane, lane < width, count, stride, divisor, carries, FRACTION, TOP)
            _store_bits(out + lane, bits, lane < width)


@kernel_for(reference.column_sum)
def column_sum(out: Tensor, rows: Tensor, divisor: int) -> None:
    """The bits of `reference.column_sum`, with no wait for the GPU. `out` and each row are contiguous."""
    terms, width = rows.shape
    if not width:
        return
    form, vector = exact.FORMATS[rows.dtype], vector_for(rows, width, rows.stride(0))
    block = LANES * (16 // rows.element_size())
    sizes = terms, width // vector, rows.stride(0) // vector, divisor
    bounds = exact.carry_bits(terms), exact_spread(rows.dtype, terms)
    _column_sum(
        blocks(width, block), WARPS, out, rows, *sizes, *bounds, form.fraction, form.top, vector, block, LANES, UNROLL
    )
