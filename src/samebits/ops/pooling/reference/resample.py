"""One axis of a resizing's forward pass."""

from functools import lru_cache

import torch
from torch import Tensor

from samebits.ops._core.native import native
from samebits.ops._core.reference.order import accumulator
from samebits.ops.pooling.reference.windows import Axis, Kind, windows


def resize(out: Tensor, x: Tensor, kind: Kind, axis: Axis) -> None:
    """`resample` with the weights of `windows`, from a contiguous `x[outer, size, inner]`."""
    resample(out, x, *(each.to(x.device) for each in table(kind, axis, accumulator(x.dtype))))


@lru_cache(maxsize=64)
def table(kind: Kind, axis: Axis, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    first, count, weights = native(windows, kind, axis, dtype)
    return first.contiguous(), count.contiguous(), weights.contiguous()


def resample(out: Tensor, x: Tensor, first: Tensor, count: Tensor, weights: Tensor) -> None:
    """`out[o, j, i]` adds `x[o, first[j] + t, i] * weights[j, t]` for each t below `count[j]`, in order from +0.

    Products and sums are rounded to the weights' type.
    """
    total = out.new_zeros(out.shape, dtype=weights.dtype)
    for tap, factors in enumerate(weights.unbind(1)):
        terms = x.index_select(1, (first + tap).clamp(max=x.size(1) - 1)).to(weights.dtype) * factors[:, None]
        total += terms.masked_fill_((count <= tap)[:, None], 0)
    out.copy_(total)
