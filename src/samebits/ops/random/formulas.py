"""Turns random bits into each distribution. The arguments that come first hold the bits: 32 each, or 64 in float64."""

import math
from collections.abc import Callable

from samebits.ops._core.elementary.functions import exp, log, log1p
from samebits.ops._core.elementary.terms import Term, floor, multiply_add, sqrt, where

# What a rejection sampler gives for a candidate that it turns down.
REJECTED = -1.0
# With a mean below 10, a count above this has a probability below 2**-53.
_FEW, _MOST_OF_FEW = 10, 46


def _width(bits: Term) -> int:
    return 64 if bits.wide else 32


def _unit(bits: Term) -> Term:
    """In [0, 1), evenly spaced."""
    digits = 53 if bits.wide else 24
    return ((bits.bits() >> (_width(bits) - digits)) & ((1 << digits) - 1)).to_real() * (1 / (1 << digits))


def _signed_half(bits: Term) -> Term:
    """In [-1/2, 1/2] and never 0, with every bit used near 0."""
    return (bits.bits().to_real() + 0.5) * (1 / (1 << _width(bits)))


def _exponential(bits: Term) -> Term:
    """-log(u), where u is as fine near 1 as near 0. So both tails are whole, and the result is above 0."""
    half = _signed_half(bits)
    u = where(half < 0, half + 1, half)
    return -(log(u) + where(half < 0, half - (u - 1), 0) / u)


def _sine(turn: Term) -> Term:
    """sin(pi * turn), for a turn from -1/2 to 1/2, by Taylor's series."""
    x = turn * math.pi
    square, last = x * x, 11 if turn.wide else 6
    total = x.constant((-1) ** last / math.factorial(2 * last + 1))
    for n in range(last - 1, 0, -1):
        total = multiply_add(total, square, (-1) ** n / math.factorial(2 * n + 1))
    return multiply_add(x * square, total, x)


def _normal(radius: Term, angle: Term) -> Term:
    """One of Box and Muller's pair, so that an element needs no neighbour."""
    return sqrt(_exponential(radius) * 2) * _sine(_signed_half(angle))


def _at_least(x: Term, least: Term) -> Term:
    return where(x < least, least, x)


def uniform(bits: Term, start: Term, span: Term, least: Term, most: Term) -> Term:
    x = _at_least(multiply_add(_unit(bits), span, start), least)
    return where(x > most, most, x)


def normal(radius: Term, angle: Term, mean: Term, std: Term) -> Term:
    return multiply_add(_normal(radius, angle), std, mean)


def log_normal(radius: Term, angle: Term, mean: Term, std: Term) -> Term:
    return exp(normal(radius, angle, mean, std))


def exponential(bits: Term, rate: Term, least: Term) -> Term:
    return _at_least(_exponential(bits) / rate, least)


def cauchy(angle: Term, side: Term, median: Term, sigma: Term) -> Term:
    """A tangent up to 1, or its inverse, which is as likely."""
    sine = _sine(_signed_half(angle) * 0.5)
    cosine, inverse = sqrt(1 - sine * sine), side.bits() < 0
    return multiply_add(where(inverse, cosine, sine) / where(inverse, sine, cosine), sigma, median)


def geometric(bits: Term, p: Term, most: Term) -> Term:
    trials = floor(_exponential(bits) / -log1p(-p)) + 1
    return where(trials > most, most, trials)


def bernoulli(bits: Term, p: Term) -> Term:
    return where(_unit(bits) < p, 1, 0)


def slope(bits: Term, x: Term, lower: Term, upper: Term) -> Term:
    return where(x <= 0, multiply_add(_unit(bits), upper - lower, lower), 1)


def arrival(bits: Term, weight: Term) -> Term:
    """Categories that are drawn without replacement come in the order of these."""
    return _exponential(bits) / abs(weight)


def gamma(radius: Term, angle: Term, test: Term, boost: Term, alpha: Term) -> Term:
    """Marsaglia and Tsang, "A simple method for generating gamma variables" (2000)."""
    d, x = where(alpha < 1, alpha + 1, alpha) - 1 / 3, _normal(radius, angle)
    root = 1 + x / sqrt(d * 9)
    v = root * root * root
    rejected = (root <= 0) | (-_exponential(test) >= 0.5 * x * x + d * (1 - v + log(v)))
    return where(rejected, REJECTED, d * v * where(alpha < 1, exp(-_exponential(boost) / alpha), 1))


def _log_factorial(k: Term) -> Term:
    """Stirling's series, 8 further on."""
    n, product = k + 9, k + 1
    for step in range(2, 9):
        product = product * (k + step)
    s = 1 / (n * n)
    series = (1 / 12 - s * (1 / 360 - s * (1 / 1260 - s * (1 / 1680 - s * (1 / 1188))))) / n
    return (n - 0.5) * log(n) - n + 0.9189385332046728 + series - log(product)


def _by_search(bits: Term, first: Term, ratio: Callable[[int], Term]) -> Term:
    """`first` is the probability of 0, and `ratio(k)` that of k over that of k - 1."""
    u, share, total, count = _unit(bits), first, first, first.constant(0)
    for k in range(1, _MOST_OF_FEW + 1):
        share = share * ratio(k)
        count, total = where((u >= total) & (share > 0), k, count), total + share
    return count


def poisson(place: Term, test: Term, rate: Term) -> Term:
    """Hormann, "The transformed rejection method for generating Poisson random variables" (1993)."""
    b, u, v = 0.931 + 2.53 * sqrt(rate), _signed_half(place), 1 - _unit(test)
    a, edge = 0.02483 * b - 0.059, 0.5 - abs(u)
    k = floor((2 * a / edge + b) * u + rate + 0.43)
    height = log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b))
    surely = (edge >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
    never = (k < 0) | ((edge < 0.013) & (v > edge))
    rejected = ~surely & (never | (height > k * log(rate) - rate - _log_factorial(k)))
    few = _by_search(place, exp(-rate), lambda k: rate * (1 / k))
    return where(rate < _FEW, few, where(rate < math.inf, where(rejected, REJECTED, k), rate))


def binomial(place: Term, test: Term, n: Term, probability: Term) -> Term:
    """Hormann, "The generation of binomial random variates" (1993). It counts the rarer outcome."""
    p = where(probability > 0.5, 1 - probability, probability)
    odds, spread, u, v = p / (1 - p), sqrt(n * p * (1 - p)), _signed_half(place), 1 - _unit(test)
    b, edge, mode = 1.15 + 2.53 * spread, 0.5 - abs(u), floor((n + 1) * p)
    a = 0.0248 * b + 0.01 * p - 0.0873
    k = floor((2 * a / edge + b) * u + n * p + 0.5)
    height = log(v * (2.83 + 5.1 / b) * spread / (a / (edge * edge) + b))
    bound = _log_factorial(mode) - _log_factorial(k) + (_log_factorial(n - mode) - _log_factorial(n - k))
    surely = (edge >= 0.07) & (v <= 0.92 - 4.2 / b)
    rejected = (n * p >= _FEW) & ((k < 0) | (k > n) | (~surely & (height > bound + (k - mode) * log(odds))))
    few = _by_search(place, exp(n * log1p(-p)), lambda k: (n - (k - 1)) * odds * (1 / k))
    rare = where(n * p < _FEW, where(few > n, floor(n), few), k)
    count = where(rejected, REJECTED, where(probability > 0.5, n - rare, rare))
    return where((n <= 0) | (probability <= 0), 0, where(probability >= 1, n, count))
