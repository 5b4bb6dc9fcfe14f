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


def _window(x: Term, digits: int, count: int, skips: tuple[int, ...]) -> tuple[Term, list[Term | float]]:
    """Payne and Hanek's method skips the pieces of 2 / pi whose products with `x` are whole turns.

    It gives the next `count` pieces, and `x` scaled to suit them, below 2^(digits + 27).
    """
    assert x.wide
    window: list[Term | float] = [math.ldexp(each, -_PIECE) for each in _pieces(count + sum(skips))]
    for skip in skips:
        large = abs(x) >= math.ldexp(1, digits + 1 + _PIECE * skip)
        x = where(large, x * math.ldexp(1, -_PIECE * skip), x)
        window = [where(large, later, own) for own, later in zip(window, window[skip:], strict=False)]
    return x, window


def _quarter_turns(x: Term) -> tuple[Term, Pair]:
    """The integer k, right modulo 4, and |r| <= pi / 4 in x = k pi / 2 + r."""
    x, window = _window(x, 53, 8, (32, 16, 8, 4, 2, 1))
    high = (x.bits() & -(1 << 27)).as_real()
    turns, total, lost = x.constant(_SHIFTER), x.constant(0), x.constant(0)
    for at, piece in enumerate(window):
        for part, most in ((high, 80), (x - high, 55)):
            product = part * piece * math.ldexp(1, -_PIECE * at)
            may_wrap = most - _PIECE * at > -8
            added = exact_sum(total, product - 4 * nearest(product * 0.25) if may_wrap else product)
            total, lost = added.high, lost + added.low
            if may_wrap:
                whole = total + _SHIFTER - _SHIFTER
                turns, total = turns + whole, total - whole
    return turns.bits(), exact_sum(total, lost) * pairs.constant(x, pairs.PI / 2)


def _narrow_quarter_turns(x: Term) -> tuple[Term, Term]:
    """The same for a float32, to which float64 has digits to spare."""
    x, window = _window(x, 24, 5, (2, 1))
    turns, total = x.constant(_SHIFTER), x.constant(0)
    for at, piece in enumerate(window):
        total = total + x * piece * math.ldexp(1, -_PIECE * at)
        if at < 3:
            whole = total + _SHIFTER - _SHIFTER
            turns, total = turns + whole, total - whole
    return turns.bits(), total * (_PI / 2)


def _series(z: Term, terms: int) -> tuple[Term, Term]:
    """(sin r - r) / r^3 and (cos r - 1 + z / 2) / r^4, where z is r^2 and |r| <= pi / 4."""
    odd = polynomial(z, [(-1) ** (n + 1) / math.factorial(2 * n + 3) for n in range(terms)])
    return odd, polynomial(z, [(-1) ** n / math.factorial(2 * n + 4) for n in range(terms)])


def _sine_and_cosine(r: Pair) -> tuple[Term, Term]:
    z = r.high * r.high
    (odd, even), head = _series(z, 8), ordered_sum(z.constant(1), -0.5 * z)
    return r.high + (r.high * z * odd + r.low * head.high), head.high + (z * z * even - r.high * r.low + head.low)


def _turned(k: Term, sine: Term, cosine: Term) -> Term:
    """sin(k pi / 2 + r)."""
    value = where((k & 1).equals(0), sine, cosine)
    return where((k & 2).equals(0), value, -value)


def sincos(x: Term, narrow: bool) -> tuple[Term, Term]:
    """`narrow` says that the argument and the results fit float32."""
    if narrow:
        k, r = _narrow_quarter_turns(x)
        odd, even = _series(z := r * r, 5)
        both = r + r * z * odd, 1 + z * (z * even - 0.5)
    else:
        k, rest = _quarter_turns(x)
        both = _sine_and_cosine(rest)
    finite = is_finite(x)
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


NARROW, WIDE = _circular(True), _circular(False)


def sincos_pi(x: Term) -> tuple[Term, Term]:
    """Of pi x, for finite x."""
    x = x - 2 * nearest(x * 0.5)
    shifted = x + x + _SHIFTER
    both = _sine_and_cosine(pairs.constant(x, pairs.PI) * (x - (shifted - _SHIFTER) * 0.5))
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
