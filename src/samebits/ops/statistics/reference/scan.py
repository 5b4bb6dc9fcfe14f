"""Fixed-tree scan, for a running product or a running log of summed exponentials."""

from typing import Literal

import torch
from torch import Tensor

from samebits.ops._core.reference.order import accumulator

Scan = Literal["product", "log_sum"]


def total_type(dtype: torch.dtype, kind: Scan) -> torch.dtype:
    """Products of factors near 1 round the same way again and again, so those of float32 are kept wider."""
    return torch.float64 if kind == "product" and dtype == torch.float32 else accumulator(dtype)


def scan(x: Tensor, kind: Scan) -> Tensor:
    """The running total of a contiguous vector.

    Aligned blocks of 2, 4, 8 and so on elements are totalled as left half with right half. What comes before an element
    is cut into the largest such blocks, whose totals are joined from the left; the element joins last, and the result
    is rounded once. So a result depends only on the elements up to its own.

    A log's total is kept as (largest, rest), meaning `largest + log1p(rest)`: it does not drift as logs of logs do.
    """
    values = x.to(total_type(x.dtype, kind))
    items = values.unsqueeze(0) if kind == "product" else torch.stack([values, torch.zeros_like(values)])
    totals = _join(_before(items, kind), items, kind)
    return (totals[0] if kind == "product" else totals[0] + totals[1].log1p()).to(x.dtype)


def _before(items: Tensor, kind: Scan) -> Tensor:
    count = items.size(1)
    nothing = items.new_tensor([[1.0]] if kind == "product" else [[-torch.inf], [0.0]])
    if count == 1:
        return nothing
    left, right = (torch.cat([items, nothing], 1) if count % 2 else items).view(len(items), -1, 2).unbind(2)
    before = _before(_join(left, right, kind), kind)
    return torch.stack([before, _join(before, left, kind)], 2).flatten(1)[:, :count]


def _join(a: Tensor, b: Tensor, kind: Scan) -> Tensor:
    if kind == "product":
        return a * b
    high, low = torch.where(b[0] > a[0], b, a), torch.where(b[0] > a[0], a, b)
    share = torch.where(low[0] == high[0], 0, low[0] - high[0]).exp()
    return torch.stack([high[0], high[1] + (1 + low[1]) * share])
