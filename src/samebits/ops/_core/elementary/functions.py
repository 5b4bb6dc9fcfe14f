"""The definitions. Each is within 2 ulps in float32 and float64, with IEEE's infinities, NaN, zeros and subnormals."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from samebits.ops._core.elementary.terms import Term, multiply_add, where

_F = TypeVar("_F", bound=Callable[..., Term])

FUNCTIONS: dict[str, Callable[..., Term]] = {}


def offered(function: _F) -> _F:
    FUNCTIONS[function.__name__] = function
    return function


def _fraction(x: Term) -> int:
    return 52 if x.wide else 23


def _bias(x: Term) -> int:
    return 1023 if x.wide else 127


def _ln2(x: Term) -> tuple[float, float]:
    """In two parts. The first is so short that its product with any exponent is exact."""
    if x.wide:
        return float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")
    high = float.fromhex("0x1.62e4p-1")
    return high, math.log(2) - high


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """By Horner's rule. The constant comes first."""
    total = multiply_add(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = multiply_add(total, x, coefficient)
    return total


def _reduced(x: Term) -> tuple[Term, Term]:
    """The integer k and the real r in x = k ln 2 + r, with |r| <= ln 2 / 2."""
    # The last place of this is 1, so adding it rounds to an integer, which is then in the low bits.
    shifter = x.constant(1.5 * 2.0 ** _fraction(x))
    shifted = multiply_add(x, 1 / math.log(2), shifter)
    whole, (high, low) = shifted - shifter, _ln2(x)
    return shifted.bits() - shifter.bits(), multiply_add(whole, -low, multiply_add(whole, -high, x))


def _power_of_two(k: Term) -> Term:
    return ((k + _bias(k)) << _fraction(k)).as_real()


@offered
def exp(x: Term) -> Term:
    least, most = (-746, 710) if x.wide else (-104, 89)
    # Underflow is slow on a CPU, and masked scores would meet it all the time.
    vanishes = x < least
    k, r = _reduced(where(vanishes, 0, where(x > most, most, x)))
    power = polynomial(r, [1 / math.factorial(n) for n in range(14 if x.wide else 8)])
    # In two steps, to reach subnormals and infinity with one rounding.
    half = k >> 1
    return where(vanishes, 0, power * _power_of_two(half) * _power_of_two(k - half))


def _logarithm(x: Term, extra: Term | float) -> Term:
    """log(x) + extra, for an `extra` near the last place. With m = (1 + s) / (1 - s), log m is 2 atanh s."""
    fraction, subnormal = _fraction(x), x < 2.0 ** (1 - _bias(x))
    bits = where(subnormal, x * 2.0**fraction, x).bits()
    exponent = (bits - x.constant(math.sqrt(0.5)).bits()) >> fraction
    f = (bits - (exponent << fraction)).as_real() - 1
    k = exponent.to_real() - where(subnormal, fraction, 0)
    s, half_square, (high, low) = f / (f + 2), 0.5 * f * f, _ln2(x)
    z = s * s
    series = multiply_add(z, polynomial(z, [2 / (2 * n + 3) for n in range(10 if x.wide else 4)]), half_square)
    result = multiply_add(k, high, multiply_add(s, series, multiply_add(k, low, extra)) - half_square + f)
    return where(x > 0, where(x < math.inf, result, x), where(x.equals(0), -math.inf, math.nan))


@offered
def log(x: Term) -> Term:
    return _logarithm(x, 0)
