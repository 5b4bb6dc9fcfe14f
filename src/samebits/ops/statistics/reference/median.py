"""The lower median along a dimension, and the first place that holds it."""

import torch
from torch import Tensor


def median(x: Tensor, dim: int, skip_nan: bool) -> tuple[Tensor, Tensor]:
    """Both keep the dimension. Zeros of either sign are equal. Unless NaNs are skipped, the first is the median."""
    length, missing = x.size(dim), x.isnan()
    if skip_nan and x.is_floating_point():
        # NaNs sort last, whatever their sign, once all are the same one.
        middle = (length - 1 - missing.sum(dim, keepdim=True)).clamp_(min=0) // 2
        values = x.masked_fill(missing, torch.nan).sort(dim).values.gather(dim, middle)
        merit = (x == values).view(torch.uint8)
    else:
        values = x.kthvalue((length + 1) // 2, dim, keepdim=True).values
        merit = (x == values).view(torch.uint8).add_(missing.view(torch.uint8), alpha=2)
    places = merit.argmax(dim, keepdim=True)
    return x.gather(dim, places), places
