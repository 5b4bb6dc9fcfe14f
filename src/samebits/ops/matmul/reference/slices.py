"""A product of two bfloat16 matrices across hardware, from integers, which every tensor core multiplies exactly.

In each SEGMENT of terms, a line (a row on the left, a column on the right) is scaled by a power of two, rounded to 24
bits and cut into three signed bytes: its slices. Of the nine products of slices, the six that weigh most are taken.
Small terms lose bits that way, which matters where they meet large ones, or nothing else. An element for which that may
be so takes the chains of float32 instead. Its own two lines decide that, so it depends on no other row or column.

The segments' float32 results are added in order.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops.matmul.reference.chains import finish, in_groups, in_order

# Short enough that no sum leaves int32.
SEGMENT = 16384
# Logarithms are in 128ths of a doubling, which is how the bits of a bfloat16 count.
DOUBLING = 128
# Where two lines' spreads add up to this, slices may lose about as much as rounding the result to bfloat16 does.
MOST_SPREAD = 18 * DOUBLING
# The exponent fields of a line's largest term for which its scale is a normal number, and all its terms are finite.
LEAST_EXPONENT, MOST_EXPONENT = 24, 254
# The spread of a line that can't be scaled, and the count of one that has only zeros.
VERY_LARGE = 1 << 20


class Lines(NamedTuple):
    """What is known of each line, in int32. Zeros count for nothing, so padding changes none of it."""

    exponent: Tensor
    # The logarithm of its range over its geometric mean. No scaling of the terms that cancels between two dense lines
    # makes their products smaller, on the whole, than the product of those means.
    spread: Tensor
    terms: Tensor
    # The terms that are too small for the slices to hold whole.
    rounded: Tensor


def product(out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None, beta: float, alpha: float) -> None:
    """`chains.product`, for two bfloat16 matrices."""
    pairs = zip(a.split(SEGMENT, 1), b.split(SEGMENT), strict=True)
    finish(out, in_order([_segment(*pair) for pair in pairs]), addend, beta, alpha)


def lines_of(x: Tensor) -> Lines:
    sizes = (x.view(torch.int16) & 0x7FFF).int()
    terms = (sizes != 0).sum(1, dtype=torch.int32)
    # One more keeps the highest slice under 128.
    needed = (sizes.amax(1) + 1) >> 7
    exponent = needed.clamp(LEAST_EXPONENT, MOST_EXPONENT)
    spread = (exponent + 1) * DOUBLING - sizes.sum(1, dtype=torch.int32) // terms.clamp(min=1)
    spread = torch.where(terms == 0, 0, torch.where(needed == exponent, spread, VERY_LARGE))
    rounded = ((sizes != 0) & (sizes < (exponent[:, None] - 15) << 7)).sum(1, dtype=torch.int32)
    return Lines(exponent, spread, torch.where(terms == 0, VERY_LARGE, terms), rounded)


def takes_chain(left: Lines, right: Lines) -> Tensor:
    """For each element. A line with few terms, such as the identity's, may meet only those that the other rounded."""
    wide = left.spread[:, None] + right.spread > MOST_SPREAD
    return wide | (left.terms[:, None] <= 4 * right.rounded) | (right.terms <= 4 * left.rounded[:, None])


def _power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent + 127) << 23).view(torch.float32)


def _slices_of(x: Tensor, lines: Lines) -> list[Tensor]:
    scaled = x.float() * _power_of_two(149 - lines.exponent)[:, None]
    biased = scaled.masked_fill(lines.spread[:, None] == VERY_LARGE, 0).round().int() + 0x8080
    return [each.double() for each in (biased >> 16, (biased >> 8 & 255) - 128, (biased & 255) - 128)]


def _segment(a: Tensor, b: Tensor) -> Tensor:
    left, right = lines_of(a), lines_of(b.T)
    x, y = _slices_of(a, left), _slices_of(b.T, right)
    # Whole numbers of this size are exact in float64, in any order.
    high, middle, low = (in_order([x[i] @ y[level - i].T for i in range(level + 1)]).float() for level in range(3))
    total = high + (middle + low * (1 / 256)) * (1 / 256)
    # In two steps, since the whole scale may be no float32.
    exponent = left.exponent[:, None] + right.exponent - 2 * 133
    total = total * _power_of_two(exponent >> 1) * _power_of_two(exponent - (exponent >> 1))
    chained = takes_chain(left, right)
    return torch.where(chained, in_groups(a, b), total) if chained.any() else total
