"""Backward of max pooling: each window's gradient goes to the element that won it."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from samebits.reference.order import accumulator
from samebits.reference.terms import keys, rounds
from samebits.reference.windows import Axis


def without_strays(grad: Tensor, winners: Tensor, sliding: Sequence[Axis]) -> tuple[Tensor, Tensor]:
    """Drops the windows whose winner lies outside them. Compiled code names the padding where all values are -inf."""
    rest, stray = winners, (winners < 0) | (winners >= prod(axis.size for axis in sliding))
    for dim, axis in reversed(list(enumerate(sliding, 1))):
        starts = torch.arange(axis.outputs, device=grad.device) * axis.step - axis.before
        place = rest % axis.size - starts.view(-1, *[1] * (grad.dim() - dim - 1))
        rest, stray = rest // axis.size, stray | (place < 0) | (place >= axis.width)
    return grad.masked_fill(stray, 0), winners.masked_fill(stray, 0)


def to_winners(grad: Tensor, winners: Tensor, size: int, reach: Sequence[int], sliding: Sequence[Axis]) -> Tensor:
    """The gradient `[outer, size, inner]` from contiguous `[outer, *outputs, inner]` gradients and flat positions.

    An element starts from +0 and adds the gradients of the windows that it won, in their order, and is rounded once.
    Windows with one winner are at most `reach` apart along each axis. `sliding` has the three axes of windows that may
    reach into padding, and is otherwise empty.
    """
    if sliding:
        grad, winners = without_strays(grad, winners, sliding)
    outer, inner = grad.size(0), grad.size(-1)
    target, order = keys(winners.view(outer, -1, inner), size, False, torch.int64).sort(stable=True)
    terms = grad.view(-1)[order].to(accumulator(grad.dtype))
    total = terms.new_zeros(outer * size * inner)
    for picked in rounds(target):
        total.index_copy_(0, target[picked], total[target[picked]] + terms[picked])
    return total.to(grad.dtype).view(outer, size, inner)
