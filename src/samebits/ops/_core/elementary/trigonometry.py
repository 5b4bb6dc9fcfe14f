"""Trigonometric functions and their inverses, at any argument. They are computed in float64."""

import math
from collections.abc import Callable
from functools import cache

from samebits.ops._core.elementary import pairs
from samebits.ops._core.elementary.functions import polynomial
from samebits.ops._core.elementary.pairs import Pair, exact_sum, ordered_sum
from samebits.ops._core.elementary.terms import Term, copysign, is_finite, is_nan, nearest, signbit, sqrt, where

# Bits in a piece of 2 / pi. Its product with half a float64 is exact.
_PIECE = 26
# Adding this rounds a small number to an integer, which is then in the low bits.
_SHIFTER = float(3 << 51)
_PI = float(pairs.PI)


@cache
def _pieces(count: int) -> list[int]:
    """The digits of 2 / pi, in integers and by Machin's formula."""
    one = 1 << _PIECE * count + 64
    odd = range(1, one.bit_length() // 2, 2)
    fifth, rest = (sum((2 - k % 4) * (one // (k * n**k)) for k in odd) for n in (5, 239))
    digits = (2 * one << _PIECE * count) // (16 * fifth - 4 * rest)
    return [digits >> _PIECE * at & (1 << _PIECE) - 1 for at in reversed(range(count))]


def _quarter_turns(x: Term, narrow: bool) -> tuple[Term, Pair]:
    """The integer k, right modulo 4, and |r| <= pi / 4 in x = k pi / 2 + r. `narrow` says that `x` fits float32.

    Payne and Hanek's method: digits of 2 / pi whose products with `x` are whole turns are skipped.
    """
    assert x.wide
    digits, count, skips = (24, 5, (2, 1)) if narrow else (53, 8, (32, 16, 8, 4, 2, 1))
    window: list[Term | float] = [math.ldexp(each, -_PIECE) for each in _pieces(count + sum(skips))]
    for skip in skips:
        large = abs(x) >= math.ldexp(1, digits + 1 + _PIECE * skip)
        x = where(large, x * math.ldexp(1, -_PIECE * skip), x)
        window = [where(large, later, own) for own, later in zip(window, window[skip:], strict=False)]
    high = (x.bits() & -(1 << 27)).as_real()
    parts = [(x, 0)] if narrow else [(high, 0), (x - high, 25)]
    turns, total, lost = x.constant(_SHIFTER), x.constant(0), x.constant(0)
    for at, piece in enumerate(window):
        for part, smaller in parts:
            product = part * piece * math.ldexp(1, -_PIECE * at)
            may_wrap = digits + 1 + _PIECE - _PIECE * at - smaller > -8
            added = exact_sum(total, product - 4 * nearest(product * 0.25) if may_wrap else product)
            total, lost = added.high, lost + added.low
            if may_wrap:
                whole = total + _SHIFTER - _SHIFTER
                turns, total = turns + whole, total - whole
    return turns.bits(), exact_sum(total, lost) * pairs.constant(x, pairs.PI / 2)


def _sine_and_cosine(r: Pair, narrow: bool) -> tuple[Term, Term]:
    """For |r| <= pi / 4."""
    z, terms = r.high * r.high, range(5 if narrow else 8)
    odd = polynomial(z, [(-1) ** (n + 1) / math.factorial(2 * n + 3) for n in terms])
    even = polynomial(z, [(-1) ** n / math.factorial(2 * n + 4) for n in terms])
    head = ordered_sum(z.constant(1), -0.5 * z)
    return r.high + (r.high * z * odd + r.low * head.high), head.high + (z * z * even - r.high * r.low + head.low)


def _turned(k: Term, sine: Term, cosine: Term) -> Term:
    """sin(k pi / 2 + r)."""
    value = where((k & 1).equals(0), sine, cosine)
    return where((k & 2).equals(0), value, -value)


def sincos(x: Term, narrow: bool) -> tuple[Term, Term]:
    k, r = _quarter_turns(x, narrow)
    both, finite = _sine_and_cosine(r, narrow), is_finite(x)
    sine = where(abs(x) < math.ldexp(1, -30), x, _turned(k, *both))
    return where(finite, sine, math.nan), where(finite, _turned(k + 1, *both), math.nan)


def _circular(narrow: bool) -> dict[str, Callable[[Term], Term]]:
    def sin(x: Term) -> Term:
        return sincos(x, narrow)[0]

    def cos(x: Term) -> Term:
        return sincos(x, narrow)[1]

    def tan(x: Term) -> Term:
        sine, cosine = sincos(x, narrow)
        return sine / cosine

    return {"sin": sin, "cos": cos, "tan": tan}


# The first are for arguments and results that fit float32, and take a third of the steps.
NARROW, WIDE = _circular(True), _circular(False)


def sincos_pi(x: Term) -> tuple[Term, Term]:
    """Of pi x, for finite x."""
    x = x - 2 * nearest(x * 0.5)
    shifted = x + x + _SHIFTER
    both = _sine_and_cosine(pairs.constant(x, pairs.PI) * (x - (shifted - _SHIFTER) * 0.5), False)
    return _turned(shifted.bits(), *both), _turned(shifted.bits() + 1, *both)


def sinc(x: Term) -> Term:
    return where(abs(x) < math.ldexp(1, -30), 1, sincos_pi(x)[0] / _PI / x)


def atan2(y: Term, x: Term) -> Term:
    assert x.wide
    steep = abs(y) > abs(x)
    low, high = where(steep, abs(x), abs(y)), where(steep, abs(y), abs(x))
    ratio = where(low.equals(0), 0, where(low.equals(high), 1, low / high))
    # atan t is pi / 4 + atan((t - 1) / (t + 1)).
    middle = ratio > 0.5
    t = where(middle, (ratio - 1) / (ratio + 1), ratio)
    z = t * t
    rest = t + t * z * polynomial(z, [(-1) ** (n + 1) / (2 * n + 3) for n in range(25)])
    eighths = where(middle, 1, 0)
    eighths, rest = where(steep, 2 - eighths, eighths), where(steep, -rest, rest)
    eighths, rest = where(signbit(x), 4 - eighths, eighths), where(signbit(x), -rest, rest)
    base = pairs.constant(x, pairs.PI / 4).times_exactly(eighths)
    return where(is_nan(x) | is_nan(y), math.nan, copysign(base.high + (rest + base.low), y))


def atan(x: Term) -> Term:
    return atan2(x, x.constant(1))


def asin(x: Term) -> Term:
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Term) -> Term:
    return atan2(sqrt((1 - x) * (1 + x)), x)
