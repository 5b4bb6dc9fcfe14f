"""The exact sum of each column, divided and then rounded once. Integer arithmetic, for any float type and any values.

This defines the bits. `reference.column_sum` gets the same ones more quickly wherever float64 provably can.
"""

from typing import NamedTuple

import torch
from torch import Tensor

DIGIT = 30
# Of rows, and of the divisor: the long division's remainders must fit beside a digit.
MOST_TERMS = 1 << 24

_MASK, _HALF = (1 << DIGIT) - 1, 1 << (DIGIT - 1)


class Format(NamedTuple):
    integer: torch.dtype
    fraction: int
    # The exponent field of infinities and NaN.
    top: int

    @property
    def magnitude(self) -> int:
        return ((self.top + 1) << self.fraction) - 1


FORMATS = {
    torch.float16: Format(torch.int16, 10, 31),
    torch.bfloat16: Format(torch.int16, 7, 255),
    torch.float32: Format(torch.int32, 23, 255),
    torch.float64: Format(torch.int64, 52, 2047),
}


def carry_bits(terms: int) -> int:
    """How many bits longer than its terms a sum can be."""
    return (terms - 1).bit_length()


def exact_sum(rows: Tensor, divisor: int) -> Tensor:
    """`rows.sum(0) / divisor` as real numbers, rounded to nearest even. Every NaN in the result is the same one."""
    assert max(len(rows), divisor) <= MOST_TERMS
    form = FORMATS[rows.dtype]
    bits = rows.view(form.integer).long()
    field = (bits >> form.fraction) & form.top
    mantissa = ((bits & ((1 << form.fraction) - 1)) | ((field > 0).long() << form.fraction)) * (field != form.top)
    # A term is its mantissa times 2**position, in units of the smallest subnormal.
    position = field.clamp(min=1) - 1
    lowest = position.masked_fill(mantissa == 0, form.top).amin(0)
    shift = (position - lowest) * (mantissa != 0)
    length = int(shift.max()) + form.fraction + 1 + carry_bits(len(rows))
    high, low, tail, unit = _leading_digits(mantissa, shift, (bits >> 63) | 1, (length + 2) // DIGIT + 1)

    negative = torch.where(high == 0, (bits < 0).all(0), high < 0)
    sign = 1 - 2 * negative.long()
    rounded = _rounded_quotient(high * sign, low * sign, tail * sign, unit + lowest, divisor, form)
    result = rounded.masked_fill(high == 0, 0).to(form.integer).view(rows.dtype)
    result = torch.where(negative, -result, result)
    # Infinities and NaN add up alike in any order.
    special = rows.masked_fill(field != form.top, 0).sum(0)
    return torch.where(special == 0, result, special).masked_fill(special.isnan(), torch.nan)


def _leading_digits(mantissa: Tensor, shift: Tensor, sign: Tensor, digits: int) -> tuple[Tensor, ...]:
    """The total as `(high * 2**60 + low) * 2**unit`, plus less than one such unit with the sign of `tail`.

    Digits are added from the lowest up. They lie on both sides of zero, so the leading one has the total's sign.
    """
    carry = first = second = third = fourth = below = high = low = tail = unit = torch.zeros_like(mantissa[0])
    for place in range(digits):
        offset = shift - place * DIGIT
        parts = (((mantissa >> (-offset).clamp(0, 63)) & _MASK) << offset.clamp(0, DIGIT)) & _MASK
        total = carry + (parts * sign).sum(0)
        digit = ((total + _HALF) & _MASK) - _HALF
        carry = (total - digit) >> DIGIT
        below = torch.where(fourth != 0, fourth, below)
        first, second, third, fourth = digit, first, second, third
        leads = digit != 0
        high = torch.where(leads, first * (1 << DIGIT) + second, high)
        low = torch.where(leads, third * (1 << DIGIT) + fourth, low)
        tail = torch.where(leads, below, tail)
        unit = torch.where(leads, (place - 3) * DIGIT, unit)
    return high, low, tail, unit


def _rounded_quotient(high: Tensor, low: Tensor, tail: Tensor, unit: Tensor, divisor: int, form: Format) -> Tensor:
    """The bits of the float nearest to a positive total over the divisor."""
    low = low - (tail < 0).long()
    high, low = (high - (low < 0).long()).clamp(min=_HALF - 1), low & ((1 << 2 * DIGIT) - 1)
    upper = high // divisor
    rest = ((high % divisor) << DIGIT) | (low >> DIGIT)
    last = ((rest % divisor) << DIGIT) | (low & _MASK)
    lower = ((rest // divisor) << DIGIT) | (last // divisor)

    # Keep 61 or 62 bits, the last of which says whether anything lies below.
    cut = (upper.double().view(torch.int64) >> 52) - 1024
    inexact = (tail != 0) | (last % divisor != 0) | ((lower >> cut) << cut != lower)
    kept, unit = (upper << (2 * DIGIT - cut)) | (lower >> cut) | inexact.long(), unit + cut
    drop = torch.maximum(60 + (kept >> 61) - form.fraction, -unit)
    exponent, drop = unit + drop, drop.clamp(max=63)
    nearest = (kept + (torch.ones_like(drop) << (drop - 1)) - 1 + ((kept >> drop) & 1)) >> drop
    return torch.where(exponent < form.top - 1, (exponent << form.fraction) + nearest, form.top << form.fraction)
