"""Counts in equal bins. The counts are integers, so no order shows."""

from torch import Tensor


def histc(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    """int64 counts of a contiguous float32 or float64 vector. `low` and `high` are exact in its dtype, and count."""
    start, end = x.new_tensor([low]), x.new_tensor([high])
    inside = x[(x >= start) & (x <= end)]
    place = (inside - start) * x.new_tensor([bins]) / (end - start)
    # Where the range overflows, the place is infinite or NaN.
    return place.nan_to_num(0).clamp(max=bins).long().clamp(max=bins - 1).bincount(minlength=bins)
