"""The one step of `logcumsumexp` that must go term by term across hardware."""

import torch
from torch import Tensor


def accumulate(shares: Tensor, leads: Tensor) -> None:
    """Down the columns of contiguous matrices, in place and in float64.

    A share is the lesser of a term's exponential and the greatest earlier one, over the greater. Each becomes the sum
    of all exponentials so far but the greatest, over the greatest. A term `leads` if it is the new greatest.
    """
    rest = torch.zeros_like(shares[0])
    for share, leading in zip(shares, leads, strict=True):
        rest = share.copy_(torch.where(leading, (rest + 1) * share, rest + share))
