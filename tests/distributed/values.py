"""Columns that are hard to add up, and their sums by rational arithmetic."""

import math
from fractions import Fraction

import torch

from samebits.ops._core.reference.exact import FORMATS

FLOATS = list(FORMATS)


def hard_columns(dtype, terms, each=40, seed=0):
    """Side by side: ordinary values, any bits, ties with a tiny term, cancellation, range's ends and special values."""
    generator, form, info = torch.Generator().manual_seed(seed), FORMATS[dtype], torch.finfo(dtype)
    shape = terms, each

    def normal():
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    def among(*values):
        values = torch.tensor(values, dtype=torch.float64)
        return torch.cat([values, -values])[torch.randint(2 * len(values), shape, generator=generator)]

    least = info.tiny * info.eps
    spread = normal() * 2.0 ** torch.randint(-70, 1, shape, generator=generator)
    ties = among(1, 1 + info.eps, info.eps / 2, 0)
    ties[-1] = among(least, info.eps**3, 0)[0]
    cancelling = spread.clone()
    cancelling[0] = normal()[0] * info.max / 16
    cancelling[-1] = -cancelling[0]
    kinds = [
        *(normal(), spread, ties, ties * terms, cancelling, among(1, 2, 3), among(0), -among(0).abs()),
        *(among(info.max, info.max / 2, info.max * info.eps / 4, least), among(least, 3 * least, info.tiny, 0)),
        among(math.inf, math.nan, info.max, 1, 1, 1, 0, least),
    ]
    noise = torch.randint(256, (terms, each * dtype.itemsize), generator=generator, dtype=torch.uint8)
    return torch.cat([*(kind.to(dtype) for kind in kinds), noise.view(form.integer).view(dtype)], 1)


def rational_sum(rows, divisor=1):
    return torch.tensor([_column(c, divisor, torch.finfo(rows.dtype)) for c in rows.T.tolist()], dtype=rows.dtype)


def _column(values, divisor, info):
    if special := [value for value in values if not math.isfinite(value)]:
        return math.nan if math.isnan(sum(special)) else sum(special)
    total = sum(map(Fraction, values)) / divisor
    if not total:
        return -0.0 if all(math.copysign(1, value) < 0 for value in values) else 0.0
    power = Fraction(2) ** (abs(total.numerator).bit_length() - total.denominator.bit_length())
    step = max(power if power <= abs(total) else power / 2, Fraction(info.tiny)) * Fraction(info.eps)
    nearest = round(abs(total) / step) * step
    return (math.inf if nearest > info.max else float(nearest)) * (1 if total > 0 else -1)


def same_bytes(a, b):
    """Unlike `assert_same_bits`, this tells one NaN from another."""
    assert (a.dtype, a.shape) == (b.dtype, b.shape)
    return torch.equal(*(x.detach().cpu().flatten().contiguous().view(torch.uint8) for x in (a, b)))
