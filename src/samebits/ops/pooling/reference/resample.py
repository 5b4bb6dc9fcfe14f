"""One axis of a resizing's forward pass."""

from torch import Tensor


def resample(out: Tensor, x: Tensor, first: Tensor, count: Tensor, weights: Tensor) -> None:
    """`out[o, j, i]` adds `x[o, first[j] + t, i] * weights[j, t]` for each t below `count[j]`, in order from +0.

    Products and sums are rounded to the weights' type.
    """
    total = out.new_zeros(out.shape, dtype=weights.dtype)
    for tap, factors in enumerate(weights.unbind(1)):
        terms = x.index_select(1, (first + tap).clamp(max=x.size(1) - 1)).to(weights.dtype) * factors[:, None]
        total += terms.masked_fill_((count <= tap)[:, None], 0)
    out.copy_(total)
