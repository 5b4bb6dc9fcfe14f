"""Picks each token's experts, and lays the picks out over all experts. Values are only moved, never rounded."""

import torch
from torch import Tensor


def top(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each row's `k` greatest and their columns, greatest first. NaN is greatest; of equals the lowest column wins."""
    columns = (
        scores.sort(dim=1, descending=True, stable=True).indices[:, :k].clone(memory_format=torch.contiguous_format)
    )
    return scores.gather(1, columns), columns


def lay_out(values: Tensor, columns: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Rows of `width` that hold the values at their columns and zero elsewhere, and the mask of those columns."""
    columns, dense = columns.long(), values.new_zeros(len(values), width + 1)
    if len(wrong := columns[(columns < 0) | (columns > width)]):
        raise IndexError(f"expert {int(wrong[0])} is out of bounds: use 0 to {width - 1}, or {width} to drop a choice")
    taken = torch.zeros_like(dense, dtype=torch.int64).scatter_add_(1, columns, torch.ones_like(columns))
    if len(twice := (taken[:, :width] > 1).nonzero()):
        raise ValueError("token {} names expert {} twice; its experts must be distinct".format(*twice[0].tolist()))
    dense = dense.scatter_(1, columns, values)[:, :width].clone(memory_format=torch.contiguous_format)
    return dense, taken[:, :width] > 0
