"""Numbers of twice the precision, as unevaluated sums of two terms. They hold for finite values far from overflow."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

from samebits.ops._core.elementary.terms import Term, multiply_add, where

PI = Fraction("3.14159265358979323846264338327950288")
LN2 = Fraction("0.693147180559945309417232121458176568")
LN10 = Fraction("2.30258509299404568401799145468436421")
SQRT2 = Fraction("1.41421356237309504880168872420969808")


@dataclass(frozen=True, eq=False)
class Pair:
    high: Term
    low: Term

    def rounded(self) -> Term:
        return self.high + self.low

    def __neg__(self) -> Pair:
        return Pair(-self.high, -self.low)

    def __add__(self, other: Pair | Term) -> Pair:
        if isinstance(other, Term):
            total = exact_sum(self.high, other)
            return Pair(total.high, total.low + self.low)
        total = exact_sum(self.high, other.high)
        return Pair(total.high, total.low + (self.low + other.low))

    def __mul__(self, other: Pair | Term) -> Pair:
        if isinstance(other, Term):
            product = exact_product(self.high, other)
            return Pair(product.high, multiply_add(self.low, other, product.low))
        product = self * other.high
        return Pair(product.high, multiply_add(self.high, other.low, product.low))

    def __truediv__(self, other: Pair) -> Pair:
        inverse = 1 / other.high
        rough = self.high * inverse
        product = other * rough
        return Pair(rough, ((self.high - product.high) + (self.low - product.low)) * inverse)

    def times_exactly(self, factor: Term | float) -> Pair:
        """By a power of two, a sign or zero."""
        return Pair(self.high * factor, self.low * factor)


def pair_of(x: Term) -> Pair:
    return Pair(x, x.constant(0))


def constant(like: Term, value: Fraction) -> Pair:
    high = like.rounded(float(value))
    return Pair(like.constant(high), like.constant(float(value - Fraction(high))))


def either(condition: Term, a: Pair, b: Pair) -> Pair:
    return Pair(where(condition, a.high, b.high), where(condition, a.low, b.low))


def exact_sum(a: Term, b: Term) -> Pair:
    total = a + b
    share = total - a
    return Pair(total, (a - (total - share)) + (b - share))


def ordered_sum(larger: Term, smaller: Term) -> Pair:
    """As `exact_sum`, in half the steps."""
    total = larger + smaller
    return Pair(total, smaller - (total - larger))


def exact_product(a: Term, b: Term) -> Pair:
    product = a * b
    if not a.wide:
        return Pair(product, multiply_add(a, b, -product))
    # Dekker's, since float64 has no fused multiply-add here.
    x, y = _halves(a), _halves(b)
    return Pair(product, x.high * y.high - product + x.high * y.low + x.low * y.high + x.low * y.low)


def _halves(x: Term) -> Pair:
    spread = x * float((1 << 27) + 1)
    high = spread - (spread - x)
    return Pair(high, x - high)
