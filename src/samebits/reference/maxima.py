"""Backward of max pooling: each window's gradient goes to the element that won it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samebits.reference.order import accumulator
from samebits.reference.terms import keys


def to_winners(grad: Tensor, winners: Tensor, size: int, reach: Sequence[int]) -> Tensor:
    """The gradient `[outer, size, inner]` from contiguous `[outer, *outputs, inner]` gradients and flat positions.

    An element starts from +0 and adds the gradients of the windows that it won, in their order, and is rounded once.
    Windows with one winner are at most `reach` apart along each axis.
    """
    outer, inner = grad.size(0), grad.size(-1)
    target, order = keys(winners.view(outer, -1, inner), size, False, torch.int64).sort(stable=True)
    terms = grad.view(-1)[order].to(accumulator(grad.dtype))
    rank = torch.arange(len(target), device=grad.device) - torch.searchsorted(target, target)
    total = terms.new_zeros(outer * size * inner)
    # No element has two terms of one rank.
    for picked in rank.argsort(stable=True).split(rank.bincount().tolist()):
        total.index_copy_(0, target[picked], total[target[picked]] + terms[picked])
    return total.to(grad.dtype).view(outer, size, inner)
