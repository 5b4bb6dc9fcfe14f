"""Fixed-point accumulation, for scattered scalars."""

import torch
from torch import Tensor

from samebits.ops._core.reference.order import bin_span
from samebits.ops._core.reference.terms import keys


def fixed_point_sum(out: Tensor, index: Tensor, src: Tensor, wrap: bool) -> None:
    """Add float32 or narrower terms, with a result that does not depend on their order.

    A destination has one int64 bin for each span of exponents. A term's mantissa, shifted to its bin's unit, is added
    to that bin, which loses nothing. The bins are then added in float64 from the smallest unit up, the old value is
    added last, and the result is rounded to float32.
    """
    span = bin_span(src.size(1))
    where = keys(index.expand(src.shape), out.size(1), wrap, torch.int64)
    terms = src.float().reshape(-1)
    bits = terms.contiguous().view(torch.int32).long()
    exponent = (bits >> 23) & 255
    finite = exponent != 255
    mantissa = (bits & 0x7FFFFF) | ((exponent > 0).long() << 23)
    exponent = exponent.clamp(min=1)
    shifted = torch.where(bits < 0, -mantissa, mantissa) << (exponent % span)
    bins = torch.where(finite & (mantissa != 0), exponent // span, -1)

    # A float sum of the non-finite terms and zeros is exact in any order, and carries the sign of a zero total.
    special = torch.where(finite & (mantissa != 0), 0.0, terms).double()
    total = special.new_full((out.numel(),), -0.0).index_add_(0, where, special)
    for b in bins[bins >= 0].unique().tolist():
        mine = bins == b
        exact = where.new_zeros(out.numel()).index_add_(0, where[mine], shifted[mine])
        total = torch.where(exact == 0, total, total + exact.double() * 2.0 ** (b * span - 150))
    out.copy_((out.double() + total.view(out.shape)).float())
