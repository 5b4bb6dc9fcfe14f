"""The error function, the gamma function and their kin. The tables interpolate at Chebyshev's points."""

import math
from fractions import Fraction

from samebits.ops._core.elementary import pairs
from samebits.ops._core.elementary.functions import at_most, exp, log, polynomial
from samebits.ops._core.elementary.pairs import Pair, exact_sum, pair_of
from samebits.ops._core.elementary.powers import exp_parts, scaled
from samebits.ops._core.elementary.terms import Term, copysign, multiply_add, nearest, sqrt, where
from samebits.ops._core.elementary.trigonometry import sincos_pi

_PI = float(pairs.PI)
# Phi(-x) exp(x^2 / 2) (x + 4) in (x - 4) / (x + 4), up to `_last`.
_TAIL = (
    *(0.7552851306, -0.6078966591, 0.387137368, -0.1865212814, 0.06039753309, -0.007545268266, -0.003489317276),
    *(0.001645219297, 0.0001710546116, -0.0002317986783, -5.15565933e-05),
)
_WIDE_TAIL = (
    *(0.7552851304157515, -0.6078966419718921, 0.38713740074221453, -0.18652185795965726, 0.06039657489093656),
    *(-0.007540188966726791, -0.003479692367393595, 0.0016308184575887011, 0.00013334431240964574),
    *(-0.000231094935169459, -1.9082584797734333e-06, 3.5144686053003464e-05, 7.166663245221031e-07),
    *(-5.9201733230161025e-06, -6.296965605815823e-07, 1.0215540371961016e-06, 2.7180452962592834e-07),
    *(-1.549649174224745e-07, -8.540841815685125e-08, 1.3280797787310328e-08, 1.961961086135556e-08),
    *(1.91827702037334e-09, -2.5220994578780736e-09, -7.262419810409579e-10),
)
# erfinv(x) / (x sqrt(w + 8)) in (w - 8) / (w + 8), with w = -log(1 - x^2) up to 37.
_INVERSE = (
    *(0.6653596603952782, 0.37274929401881146, -0.05400330839121907, -0.01091782674511143, 0.07051800580331218),
    *(-0.07006258095749163, -0.029591040189168537, 0.11810219286987395, -0.012640311211533353),
    *(-0.14079389766987335, 0.03779042603656004, 0.13561526207581642, -0.03316107287948901, -0.08687383548241116),
    *(0.015145402111704743, -0.00560928115899143, -0.022390704506087794, 0.09957104518723396, 0.07302964783497205),
    *(-0.12284019335641552, -0.11295805728589577, 0.06276449718472564, 0.06624756766649773, -0.012522927394916686),
    *(0.03867710495170277, 0.05371507135079049, -0.0734468752155018, -0.1163703027793302, 0.005589926760581847),
    *(0.08957890423866943, 0.04608142499414569, -0.014893773902821004, -0.023494242187770784),
    *(-0.009025167447717496, -0.0012385403283725295),
)
# lgamma(2 + d) / d, for |d| <= 0.5.
_NEAR_TWO = (
    *(0.42278433509846713, 0.3224670334241132, -0.06735230105319563, 0.02058080842778338, -0.007385551028935545),
    *(0.002890510330865901, -0.0011927539009983087, 0.0005096695196526673, -0.00022315497746292723),
    *(9.945761692157133e-05, -4.4923727564247656e-05, 2.050601970174762e-05, -9.45628851510172e-06),
    *(4.3828545383846665e-06, -1.9743106888421067e-06, 9.242852225162277e-07, -5.811277768921246e-07),
    2.7475390051909663e-07,
)
# B2, B4 and so on.
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510
# From here on, the series in those numbers are good enough.
_LARGE = 10


def _last(x: Term) -> int:
    """Where the normal distribution's tail has become zero."""
    return 39 if x.wide else 15


def _normal_tail(x: Pair, half_square: Pair) -> tuple[Term, Pair]:
    """The integer k and the pair p in Phi(-x) = 2^k p, for x from 0 to `_last`."""
    table, like = _WIDE_TAIL if x.high.wide else _TAIL, x.high
    inverse = pair_of(like.constant(1)) / (x + like.constant(4))
    t = inverse.times_exactly(-8) + like.constant(1)
    total = t * polynomial(t.rounded(), table[2:]) + pairs.constant(like, Fraction(table[1]))
    total = t * total + pairs.constant(like, Fraction(table[0]))
    k, power = exp_parts(-half_square)
    return k, total * inverse * power


def gelu(x: Term) -> Term:
    size = at_most(abs(x), _last(x))
    k, tail = _normal_tail(pair_of(size), pairs.exact_product(size, 0.5 * size))
    # For a large x the power must only be small, and not subnormal, which is slow.
    lost = scaled((tail * size).rounded(), where((x > 0) & (k < -70), -70, k))
    return copysign(where(x < 0, where(x.equals(-math.inf), math.nan, lost), x - lost), x)


def normal_cdf_and_density(x: Term) -> tuple[Term, Term]:
    """In plain arithmetic, for gradients. Far out, they are less exact than `gelu`."""
    size = at_most(abs(x), _last(x))
    inverse, power = 1 / (size + 4), exp(size * size * -0.5)
    tail = polynomial((size - 4) * inverse, _WIDE_TAIL if x.wide else _TAIL) * inverse * power
    return where(x < 0, tail, 1 - tail), power * (1 / math.sqrt(2 * _PI))


def _erfc_of_size(x: Term) -> Term:
    size = at_most(abs(x), _last(x) * math.sqrt(0.5))
    k, tail = _normal_tail(pairs.constant(x, pairs.SQRT2) * size, pairs.exact_product(size, size))
    return scaled(tail.rounded(), k + 1)


def erfc(x: Term) -> Term:
    rest = _erfc_of_size(x)
    return where(x < 0, 2 - rest, rest)


def erf(x: Term) -> Term:
    series = [(-1) ** n * 2 / math.sqrt(_PI) / (math.factorial(n) * (2 * n + 1)) for n in range(18 if x.wide else 10)]
    small = multiply_add(x, polynomial(x * x, [0.12837916709551257, *series[1:]]), x)
    return where(abs(x) < 0.85, small, copysign(1 - _erfc_of_size(at_most(abs(x), 7)), x))


def erfinv(x: Term) -> Term:
    """This and those below are for float64 only."""
    w = -log((1 - x) * (1 + x))
    return x * where(w.equals(math.inf), w, sqrt(w + 8) * polynomial((w - 8) / (w + 8), _INVERSE))


def _is_pole(x: Term) -> Term:
    return (x <= 0) & nearest(x).equals(x)


def lgamma(x: Term) -> Term:
    size = abs(x)
    whole = nearest(size)
    # Steps to 2 + d, by gamma(x + 1) = x gamma(x).
    d, product = size - whole, where(whole > 1, 1, where(whole > 0, size, size * (size + 1)))
    for step in range(1, _LARGE - 1):
        product = where(whole >= step + 2, product * (size - step), product)
    small = size < _LARGE
    logarithm, inverse = log(where(small, product, size)), 1 / size
    near = d * polynomial(d, _NEAR_TWO) + where(whole > 1, logarithm, -logarithm)
    series = polynomial(inverse * inverse, [b / ((2 * n + 2) * (2 * n + 1)) for n, b in enumerate(_BERNOULLI)])
    # Stirling's. The constant is (log(2 pi) - 1) / 2.
    result = where(small, near, (size - 0.5) * (logarithm - 1) + (0.4189385332046727 + series * inverse))
    reflected = where(size < 1e-20, result, -log(abs(sincos_pi(x)[0]) * (size / _PI)) - result)
    return where(_is_pole(x) | size.equals(math.inf), math.inf, where(x < 0, reflected, result))


def digamma(x: Term) -> Term:
    z, total = where(x < 0, 1 - x, x), pair_of(x.constant(0))
    for _ in range(_LARGE):
        total, z = total + where(z < _LARGE, -1 / z, 0), where(z < _LARGE, z + 1, z)
    inverse = 1 / z
    square = inverse * inverse
    series = polynomial(square, [b / (2 * n + 2) for n, b in enumerate(_BERNOULLI)])
    head = exact_sum(log(z), total.high)
    lost = head.low + total.low
    result = head.high + (where(lost.equals(lost), lost, 0) - (0.5 * inverse + series * square))
    sine, cosine = sincos_pi(x)
    return where(x < 0, where(_is_pole(x), math.nan, result - _PI * cosine / sine), result)


def trigamma(x: Term) -> Term:
    z, total = where(x < 0, 1 - x, x), x.constant(0)
    for _ in range(_LARGE):
        total, z = total + where(z < _LARGE, 1 / (z * z), 0), where(z < _LARGE, z + 1, z)
    inverse = 1 / z
    square = inverse * inverse
    result = total + (inverse + square * (0.5 + inverse * polynomial(square, _BERNOULLI)))
    cosecant = _PI / sincos_pi(x)[0]
    return where(x < 0, cosecant * cosecant - result, result)
