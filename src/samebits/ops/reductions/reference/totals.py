"""Sums that depend on no order, and so on no layout, tile, thread count or padding.

A row's terms are scaled by the power of two that brings the largest into [1, 2), rounded to multiples of 2**-47, and
added as integers. So float32 terms down to 2**-24 of the largest lose nothing. For a float64 result, what that
rounding left is added in the same way, for 48 more bits.
"""

from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

# What is added for each element. "number" takes NaN as zero, and "deviation" is the squared distance from the mean.
Term = Literal["value", "number", "magnitude", "square", "deviation"]

BITS = 47


class Finish(NamedTuple):
    """A total is divided by `divisor - correction`, and then its root may be taken. The divisor may be a length."""

    divisor: int = 1
    correction: float = 0
    root: bool = False


def reduce(out: Tensor, means: Tensor | None, rows: Tensor, term: Term, finish: Finish) -> None:
    """Store each row's finished total, and for "deviation" its mean.

    `rows` is [outer, inner, terms] with any strides, and not empty. `out` and `means` are contiguous.
    """
    divisor = finish.divisor - finish.correction
    if term == "deviation":
        mean, result = moments(rows, divisor)
        if means is not None:
            store(means, mean)
    else:
        result = total(rows, term, divisor, out.dtype == torch.float64)
    store(out, square_root(result) if finish.root else result)


def total(rows: Tensor, term: Term, divisor: float, precise: bool = False) -> Tensor:
    """In float64."""
    x = rows.double()
    x = x.masked_fill(x.isnan(), 0) if term == "number" else x
    x = x.abs() if term == "magnitude" else x * x if term == "square" else x
    low, high = x.amin(-1), x.amax(-1)
    peak = torch.maximum(-low, high)
    scale, unscale = _scales(peak)
    fixed = x * scale[..., None] * 2.0**BITS
    result = integer_sum(fixed)
    if precise:
        result = result + integer_sum((fixed - fixed.round()) * 2.0**48) * 2.0**-48
    return torch.where(peak.isfinite(), _divide(result * 2.0**-BITS, divisor) * unscale, low + high)


def moments(rows: Tensor, divisor: float) -> tuple[Tensor, Tensor]:
    """The mean, and the squared deviations' total over the divisor, of float32 or narrower rows. Both in float64.

    Terms are taken from the middle of the row's range. Both ends of it are among them, so of the 46 bits of their
    squares, the subtraction cancels at most the logarithm of the length.
    """
    x, count = rows.double(), rows.size(-1)
    low, high = x.amin(-1), x.amax(-1)
    centre = (low + high) * 0.5
    scale, unscale = _scales(torch.maximum(high - centre, centre - low))
    near = (x - centre[..., None]) * scale[..., None]
    first, second = integer_sum(near * 2.0**BITS) * 2.0**-BITS, integer_sum(near * near * 2.0**46) * 2.0**-46
    offset, finite = _divide(first, count), centre.isfinite()
    spread = _divide((second - first * offset).clamp(min=0), divisor) * unscale * unscale
    return torch.where(finite, centre + offset * unscale, centre), spread.masked_fill(~finite, torch.nan)


def integer_sum(fixed: Tensor) -> Tensor:
    """Round each term to an integer, add them exactly, and round the total to float64."""
    whole = fixed.round().long()
    low = (whole & 0xFFFFFFFF).sum(-1)
    return ((whole >> 32).sum(-1) + (low >> 32)).double() * 2.0**32 + (low & 0xFFFFFFFF).double()


def square_root(x: Tensor) -> Tensor:
    """Correctly rounded, which PyTorch's is not on a CPU."""
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(np.sqrt(x.detach().cpu().numpy())).to(x.device)


def store(out: Tensor, x: Tensor) -> None:
    """Half types are reached through float32."""
    out.copy_((x if out.dtype == torch.float64 else x.float()).reshape(out.shape))


def _scales(peak: Tensor) -> tuple[Tensor, Tensor]:
    """The power of two that brings `peak` into [1, 2), and its reciprocal."""
    field = ((peak.view(torch.int64) >> 52) & 2047).clamp(1, 2046)
    return ((2047 - field) << 52).view(torch.float64) * 0.5, (field << 52).view(torch.float64)


def _divide(x: Tensor, divisor: float) -> Tensor:
    """On a GPU, PyTorch would multiply by a number's reciprocal."""
    return x / x.new_full((), divisor)
