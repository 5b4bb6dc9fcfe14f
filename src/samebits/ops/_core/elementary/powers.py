"""Powers, logarithms to other bases and hyperbolic functions, for float32 and float64."""

import math
from fractions import Fraction

from samebits.ops._core.elementary import functions, pairs
from samebits.ops._core.elementary.functions import at_most, bias, fraction_bits, ln2_parts, polynomial, power_of_two
from samebits.ops._core.elementary.pairs import Pair, ordered_sum, pair_of
from samebits.ops._core.elementary.terms import (
    Term,
    copysign,
    is_finite,
    is_nan,
    multiply_add,
    nearest,
    signbit,
    sqrt,
    where,
)


def reach(x: Term) -> int:
    """Past this, e^x is infinite and e^-x is zero, even times a small factor."""
    return 760 if x.wide else 120


def exp_parts(x: Pair) -> tuple[Term, Pair]:
    """The integer k and the pair p near 1 in e^x = 2^k p. `x` is within `reach`."""
    shifter, (high, low) = x.high.constant(float(3 << fraction_bits(x.high) - 1)), ln2_parts(x.high)
    shifted = multiply_add(x.high, 1 / functions.LN2, shifter)
    whole = shifted - shifter
    exact, small = multiply_add(whole, -high, x.high), multiply_add(whole, -low, x.low)
    r, head = exact + small, ordered_sum(whole.constant(1), exact)
    series = polynomial(r, [1 / math.factorial(n) for n in range(2, 15 if r.wide else 8)])
    return shifted.bits() - shifter.bits(), ordered_sum(head.high, multiply_add(r * r, series, small + head.low))


def scaled(x: Term, k: Term) -> Term:
    """x 2^k, in two steps, to reach subnormals and infinity."""
    half = k >> 1
    return x * power_of_two(half) * power_of_two(k - half)


def _exp_of(x: Pair) -> Term:
    inside = abs(x.high) < reach(x.high)
    k, power = exp_parts(pairs.either(inside, x, pair_of(x.high.constant(0))))
    return where(inside, scaled(power.high, k), where(x.high < 0, 0, x.high * math.inf))


def exp2(x: Term) -> Term:
    return _exp_of(pairs.constant(x, pairs.LN2) * x)


def _log_of(x: Term) -> Pair:
    """Of a finite, positive number. With m = (1 + s) / (1 - s), log m is 2 atanh s."""
    fraction, subnormal = fraction_bits(x), x < math.ldexp(1, 1 - bias(x))
    bits = where(subnormal, x * float(1 << fraction), x).bits()
    exponent = (bits - x.constant(math.sqrt(0.5)).bits()) >> fraction
    m, k = (bits - (exponent << fraction)).as_real(), exponent.to_real() - where(subnormal, fraction, 0)
    s = pair_of(m - 1) / ordered_sum(x.constant(1), m)
    square = s * s
    rest = square.high * polynomial(square.high, [2 / (2 * n + 5) for n in range(11 if x.wide else 5)])
    total = (
        pairs.constant(x, pairs.LN2) * k + s.times_exactly(2) + s * square * (pairs.constant(x, Fraction(2, 3)) + rest)
    )
    return ordered_sum(total.high, total.low)


def _log_to(base: Fraction, x: Term) -> Term:
    """Exact for the base's powers. `base` is given by its natural logarithm."""
    result = (_log_of(x) * pairs.constant(x, 1 / base)).rounded()
    return where(x > 0, where(x < math.inf, result, x), where(x.equals(0), -math.inf, math.nan))


def log2(x: Term) -> Term:
    return _log_to(pairs.LN2, x)


def log10(x: Term) -> Term:
    return _log_to(pairs.LN10, x)


def power(x: Term, y: Term) -> Term:
    """With the special cases of C's `pow`. A result that the type holds is exact."""
    size, most = abs(x), float(1 << 80)
    result = _exp_of(_log_of(size) * where(y < -most, -most, at_most(y, most)))
    result = where(size.equals(0) | size.equals(math.inf), where((size > 1) ^ (y < 0), math.inf, 0), result)
    whole = nearest(y).equals(y)
    result = where(signbit(x) & whole & nearest(y * 0.5).differs(y * 0.5), -result, result)
    undefined = is_nan(x) | is_nan(y) | ((x < 0) & is_finite(x) & ~whole)
    return where(y.equals(0) | x.equals(1), 1, where(undefined, math.nan, result))


def times_sigmoid(x: Term, u: Pair) -> Term:
    """x / (1 + e^-u), where `u` has the sign of `x` and is at least as large."""
    negative, inside = x < 0, abs(u.high) < reach(x)
    k, decay = exp_parts(pairs.either(inside, u, pair_of(x.constant(0))).times_exactly(where(negative, 1, -1)))
    # Anything less would change nothing, and could be subnormal, which is slow.
    share = decay.times_exactly(power_of_two(where(k < -70, -70, k)))
    total = ordered_sum(x.constant(1), share.high)
    quotient = pairs.either(negative, decay * x, pair_of(x)) / Pair(total.high, total.low + share.low)
    result = scaled(quotient.rounded(), where(negative, k, 0))
    return copysign(where(inside, result, x * where(negative, 0, 1)), x)


def _half_exp(size: Term) -> Term:
    """It is finite for a while after e^x is not."""
    k, growth = exp_parts(pair_of(at_most(size, reach(size))))
    return scaled(growth.high, k - 1)


def cosh(x: Term) -> Term:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def sinh(x: Term) -> Term:
    size, square = abs(x), x * x
    half, series = _half_exp(size), polynomial(square, [1 / math.factorial(2 * n + 3) for n in range(9)])
    return copysign(where(size < 1, size + size * square * series, half - 0.25 / half), x)


def _log1p_or_twice(size: Term, excess: Term) -> Term:
    """log(1 + excess), which is log(2 size) once the squares that make `excess` would overflow."""
    large = size > float(1 << 60)
    return functions.log1p(where(large, size, excess)) + where(large, functions.LN2, 0)


def asinh(x: Term) -> Term:
    size, square = abs(x), x * x
    return copysign(_log1p_or_twice(size, size + square / (1 + sqrt(1 + square))), x)


def acosh(x: Term) -> Term:
    excess = x - 1
    return where(x < 1, math.nan, _log1p_or_twice(x, excess + sqrt(excess * (excess + 2))))


def atanh(x: Term) -> Term:
    size = abs(x)
    return copysign(0.5 * functions.log1p(2 * size / (1 - size)), x)


def hypot(x: Term, y: Term) -> Term:
    far = math.ldexp(1, bias(x) * 5 // 8)
    a, b = abs(x), abs(y)
    larger, edge = where(a > b, a, b), math.ldexp(1, bias(x) // 3)
    scale = where(larger > edge, 1 / far, where(larger < 1 / edge, far, 1))
    a, b = a * scale, b * scale
    return where(a.equals(math.inf) | b.equals(math.inf), math.inf, sqrt(multiply_add(a, a, b * b)) / scale)
