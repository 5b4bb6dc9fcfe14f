"""The gradients of gamma and Dirichlet samples, with which `rsample` of Beta, Student's t and their kin trains.

A sample moves with its parameter so that its quantile stays: Figurnov et al., "Implicit reparameterization gradients"
(2018). Each distribution function is a product of powers and a continued fraction, from DLMF 8.9 and 8.17.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.native import native
from samebits.ops._core.registry import Served, implements
from samebits.ops.random.drawing import RANDOM, rounded

_GRADIENT: dict[str, Any] = RANDOM | {"name": "sample_gradient"}
# A fraction's terms grow in number with the root of its parameters. Beyond this, the limit is good for five digits.
_LARGE, _MOST_TERMS = 2**16, 4096
# For a parameter and m, the numerators 2m + 1 and 2m + 2 of 1 / (1 + d1 / (1 + d2 / ...)).
_Numerators = Callable[[Tensor, int], tuple[Tensor, Tensor]]


def _fraction(numerators: _Numerators, alpha: Tensor) -> Tensor:
    """Lentz's method, in IEEE's operations alone. Each element stops by itself, and a NaN at once."""
    value, upper, lower = torch.ones_like(alpha), torch.ones_like(alpha), torch.zeros_like(alpha)
    goes_on = torch.ones_like(alpha, dtype=torch.bool)
    for m in range(_MOST_TERMS):
        before = value
        for numerator in numerators(alpha, m):
            upper, lower = _nonzero(numerator / upper + 1), _nonzero(numerator * lower + 1).reciprocal()
            value = torch.where(goes_on, value * (upper * lower), value)
        goes_on = (value - before).abs() > value.abs() * 2**-48
        if not goes_on.any():
            break
    return value.reciprocal().masked_fill(goes_on, torch.nan)


def _nonzero(x: Tensor) -> Tensor:
    return x.masked_fill(x == 0, 2**-500)


def _ratio(a: Tensor, m: int) -> Tensor | int:
    """A step may take a tiny parameter to 0."""
    return (a + m) / (a + 2 * m) if m else 1


def _slope(numerators: _Numerators, alpha: Tensor, log_slope: Tensor) -> Tensor:
    """Of the fraction times a factor, over that factor. The central difference is good for six digits or more."""
    step = (alpha + 1).sqrt() * 2**-15
    above, below = native(_fraction, numerators, torch.stack([alpha + step, alpha - step]))
    slope: Tensor = (above + below) * 0.5 * log_slope + (above - below) / (step * 2)
    return slope


def _in_the_limit(ratio: Tensor) -> Tensor:
    """From the leading term of Temme's expansion, for a sample over its mean."""
    return (ratio.xlogy(ratio) / (ratio - 1)).masked_fill(ratio == 1, 1)


def _suit(*tensors: Tensor) -> bool:
    return tensors[0].dtype in FLOATS and len({(x.dtype, x.device) for x in tensors}) == 1


@implements("_standard_gamma_grad", **_GRADIENT)
def gamma_gradient(alpha: Tensor, sample: Tensor) -> Served:
    if not _suit(alpha, sample):
        return None
    a, x = torch.broadcast_tensors(alpha.double(), sample.double())
    # The fraction of the nearer tail converges quickly.
    high, large = x > a + 1, a > _LARGE

    def numerators(a: Tensor, m: int) -> tuple[Tensor, Tensor]:
        odd = -x / (a + (2 * m + 1)) * _ratio(a, m)
        even = x * (m + 1) / ((a + (2 * m + 1)) * (a + (2 * m + 2)))
        return torch.where(high, (m + 1 - a) / x, odd), torch.where(high, x.reciprocal() * (m + 1), even)

    slope = _slope(numerators, a.masked_fill(large, torch.nan), x.log() - torch.where(high, a, a + 1).digamma())
    gradient = torch.where(large, _in_the_limit(x / a), torch.where(high, slope, -x / a * slope))
    return rounded(gradient.masked_fill(x == 0, 0), alpha.dtype), "fraction"


@implements("_dirichlet_grad", **_GRADIENT)
def dirichlet_gradient(sample: Tensor, alpha: Tensor, total: Tensor) -> Served:
    """That of a beta sample, over 1 - sample."""
    if not _suit(sample, alpha, total):
        return None
    x, a, both = torch.broadcast_tensors(sample.double(), alpha.double(), total.double())
    # The total may have rounded the others away.
    b = (both - a).clamp(min=2**-20)
    high, large = x > (a + 1) / (a + b + 2), (a > _LARGE) & (b > _LARGE)
    near = torch.where(high, 1 - x, x)

    def numerators(a: Tensor, m: int) -> tuple[Tensor, Tensor]:
        p, q = torch.where(high, b, a), torch.where(high, a, b)
        odd = -(p + q + m) * near / (p + (2 * m + 1)) * _ratio(p, m)
        return odd, (q - (m + 1)) * near * (m + 1) / ((p + (2 * m + 1)) * (p + (2 * m + 2)))

    log_slope = x.log() - torch.where(high, a, a + 1).digamma() + (a + b).digamma()
    slope = _slope(numerators, a.masked_fill(large, torch.nan), log_slope)
    gradient = torch.where(large, _in_the_limit(x * both / a) / both, x / torch.where(high, b, -a) * slope)
    return rounded(gradient.masked_fill(x == 0, 0), sample.dtype), "fraction"
