"""The definitions, for float32 and float64. Infinities, NaN, zeros and subnormals give what they do in PyTorch.

exp, expm1, log, log1p, tanh and sigmoid are within 2 ulps. The activations below them take a few more.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from samebits.ops._core.elementary.terms import Term, multiply_add, where

_F = TypeVar("_F", bound=Callable[..., Term])

# Written out, since `math.log` is the C library's.
LN2 = 0.6931471805599453

# Every C kernel has these.
FUNCTIONS: dict[str, Callable[..., Term]] = {}


def offered(function: _F) -> _F:
    FUNCTIONS[function.__name__] = function
    return function


def fraction_bits(x: Term) -> int:
    return 52 if x.wide else 23


def bias(x: Term) -> int:
    return 1023 if x.wide else 127


def ln2_parts(x: Term) -> tuple[float, float]:
    """In two parts. The first is so short that its product with any exponent is exact."""
    if x.wide:
        return float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")
    high = float.fromhex("0x1.62e4p-1")
    return high, LN2 - high


def _sign(x: Term) -> Term:
    return x.bits() & x.constant(-0.0).bits()


def _abs(x: Term) -> Term:
    return (x.bits() ^ _sign(x)).as_real()


def at_most(x: Term, most: float) -> Term:
    return where(x > most, most, x)


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """By Horner's rule. The constant comes first."""
    total = multiply_add(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = multiply_add(total, x, coefficient)
    return total


def _reduced(x: Term) -> tuple[Term, Term]:
    """The integer k and the real r in x = k ln 2 + r, with |r| <= ln 2 / 2."""
    # The last place of this is 1, so adding it rounds to an integer, which is then in the low bits.
    shifter = x.constant(1.5 * 2.0 ** fraction_bits(x))
    shifted = multiply_add(x, 1 / LN2, shifter)
    whole, (high, low) = shifted - shifter, ln2_parts(x)
    return shifted.bits() - shifter.bits(), multiply_add(whole, -low, multiply_add(whole, -high, x))


def power_of_two(k: Term) -> Term:
    return ((k + bias(k)) << fraction_bits(k)).as_real()


@offered
def exp(x: Term) -> Term:
    least, most = (-746, 710) if x.wide else (-104, 89)
    # Underflow is slow on a CPU, and masked scores would meet it all the time.
    vanishes = x < least
    k, r = _reduced(where(vanishes, 0, at_most(x, most)))
    power = polynomial(r, [1 / math.factorial(n) for n in range(14 if x.wide else 8)])
    # In two steps, to reach subnormals and infinity with one rounding.
    half = k >> 1
    return where(vanishes, 0, power * power_of_two(half) * power_of_two(k - half))


@offered
def expm1(x: Term) -> Term:
    # Past these, the 1 or the power is below the other's last place.
    k, r = _reduced(where(x < -40, -40, at_most(x, 40)))
    rest = r * r * polynomial(r, [1 / math.factorial(n) for n in range(2, 15 if x.wide else 9)])
    scale = power_of_two(k)
    return where(x > 40, exp(x), where(x.equals(0), x, multiply_add(rest, scale, multiply_add(r, scale, scale - 1))))


def _logarithm(x: Term, extra: Term | float) -> Term:
    """log(x) + extra, for an `extra` near the last place. With m = (1 + s) / (1 - s), log m is 2 atanh s."""
    fraction, subnormal = fraction_bits(x), x < 2.0 ** (1 - bias(x))
    bits = where(subnormal, x * 2.0**fraction, x).bits()
    exponent = (bits - x.constant(math.sqrt(0.5)).bits()) >> fraction
    f = (bits - (exponent << fraction)).as_real() - 1
    k = exponent.to_real() - where(subnormal, fraction, 0)
    s, half_square, (high, low) = f / (f + 2), 0.5 * f * f, ln2_parts(x)
    z = s * s
    series = multiply_add(z, polynomial(z, [2 / (2 * n + 3) for n in range(10 if x.wide else 4)]), half_square)
    result = multiply_add(k, high, multiply_add(s, series, multiply_add(k, low, extra)) - half_square + f)
    return where(x > 0, where(x < math.inf, result, x), where(x.equals(0), -math.inf, math.nan))


@offered
def log(x: Term) -> Term:
    return _logarithm(x, 0)


@offered
def log1p(x: Term) -> Term:
    total = x + 1
    lost = where(x > 1, 1 - (total - x), x - (total - 1))
    return where(total.equals(1), x, _logarithm(total, lost / total))


# Chebyshev fits of (tanh x - x) / x^3 in x^2, up to |x| = 0.625.
_TANH = (-0.333333332, 0.133333036, -0.0539592596, 0.0217689187, -0.00834394552, 0.00229274482)
_WIDE_TANH = (
    *(-0.3333333333333333, 0.13333333333333322, -0.0539682539682359, 0.021869488535133222, -0.008863235499801992),
    *(0.003592127507599252, -0.0014558283998303246, 0.0005899818158388232, -0.00023888944636751174),
    *(9.604109157026265e-05, -3.708106921544234e-05, 1.2209921790162781e-05, -2.438831631472088e-06),
)


@offered
def tanh(x: Term) -> Term:
    size = at_most(_abs(x), 20)
    square = size * size
    small = multiply_add(size * square, polynomial(square, _WIDE_TANH if x.wide else _TANH), size)
    return (where(size < 0.625, small, 1 - 2 / (exp(size + size) + 1)).bits() | _sign(x)).as_real()


@offered
def sigmoid(x: Term) -> Term:
    power = exp(0 - _abs(x))
    total = power + 1
    rough = where(x < 0, power, 1) / total
    # Make up for what the sum lost.
    inverse = where(x < 0, 1 - rough, rough)
    return multiply_add(rough * inverse, (total - 1) - power, rough)


@offered
def silu(x: Term) -> Term:
    power = exp(0 - _abs(x))
    return where(x < 0, power * x, x) / (power + 1)


# A fit of Phi(-x) exp(x^2 / 2) (x + 4) in (x - 4) / (x + 4), from 0 to 15. It is only as good as float32 needs.
_NORMAL_TAIL = (
    *(0.755285134, -0.607896574, 0.387136976, -0.186523798, 0.0604027669),
    *(-0.0075233861, -0.0035071742, 0.00156848065, 0.000170425177, -0.000136614005),
)


@offered
def gelu(x: Term) -> Term:
    """For float32 only."""
    size = at_most(_abs(x), 15)
    inverse, half = 1 / (size + 4), size * -0.5
    exponent = half * size
    # The exponent's rounding error would grow a hundredfold in the power.
    power = exp(exponent)
    power = multiply_add(power, multiply_add(half, size, 0 - exponent), power)
    tail = polynomial((size - 4) * inverse, _NORMAL_TAIL) * inverse * power
    return x * where(x < 0, tail, 1 - tail)


@offered
def gelu_tanh(x: Term) -> Term:
    """With 1 + tanh u as 2 sigmoid 2u, which doesn't cancel."""
    twice = 2 * math.sqrt(2 / math.pi)
    power = exp(0 - _abs(x * multiply_add(x * x, twice * 0.044715, twice)))
    return where(x < 0, power * x, x) / (power + 1)


@offered
def mish(x: Term) -> Term:
    """tanh(log(1 + e)) is n / (n + 2), with n = e (e + 2)."""
    power = exp(at_most(x, 20))
    n = power * (power + 2)
    return x * (n / (n + 2))


@offered
def softplus(x: Term, beta: Term, threshold: Term) -> Term:
    scaled = x * beta
    return where(scaled > threshold, x, log1p(exp(scaled)) / beta)


@offered
def elu(x: Term, alpha: Term, scale: Term, input_scale: Term) -> Term:
    return where(x < 0, expm1(x * input_scale) * (alpha * scale), x * scale)
