"""Picks each token's experts, and lays the picks out over all experts. Values are only moved, never rounded."""

import torch
from torch import Tensor


def require(holds: Tensor, message: str) -> None:
    """The references' form of a kernel's assertion."""
    if not holds.all():
        raise ValueError(message)


def top(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each row's `k` greatest and their columns, greatest first. NaN is greatest; of equals the lowest column wins."""
    columns = scores.sort(dim=1, descending=True, stable=True).indices[:, :k].contiguous()
    return scores.gather(1, columns), columns


def lay_out(values: Tensor, columns: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Rows of `width` that hold the values at their columns and zero elsewhere, and the mask of those columns."""
    require((columns >= 0) & (columns <= width), f"experts must lie between 0 and num_experts ({width})")
    dense = values.new_zeros(len(values), width + 1)
    columns = columns.long()
    taken = torch.zeros_like(dense, dtype=torch.int32).scatter_add_(1, columns, torch.ones_like(columns).int())
    require(taken[:, :width] <= 1, "a token names one expert twice; each row of experts must hold distinct ones")
    return dense.scatter_(1, columns, values)[:, :width].contiguous(), taken[:, :width] > 0
