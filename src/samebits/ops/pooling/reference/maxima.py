"""Backward of max pooling, and unpooling: each window's value goes to the element that won it."""

from collections.abc import Sequence
from math import prod
from typing import Literal

import torch
from torch import Tensor

from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.reference.terms import keys, last_write, rounds
from samebits.ops.pooling.reference.windows import Axis

# How windows are laid along an axis. Only sliding ones reach into padding.
Placing = Literal["sliding", "adaptive", "random"]


def without_strays(grad: Tensor, winners: Tensor, sliding: Sequence[Axis]) -> tuple[Tensor, Tensor]:
    """Drops the windows whose winner lies outside them. Compiled code names the padding where all values are -inf."""
    rest, stray = winners, (winners < 0) | (winners >= prod(axis.size for axis in sliding))
    for dim, axis in reversed(list(enumerate(sliding, 1))):
        starts = torch.arange(axis.outputs, device=grad.device) * axis.step - axis.before
        place = rest % axis.size - starts.view(-1, *[1] * (grad.dim() - dim - 1))
        rest, stray = rest // axis.size, stray | (place < 0) | (place >= axis.width)
    return grad.masked_fill(stray, 0), winners.masked_fill(stray, 0)


def to_winners(grad: Tensor, winners: Tensor, placing: Placing, axes: Sequence[Axis], reach: Sequence[int]) -> Tensor:
    """The gradient `[outer, size, inner]` from contiguous `[outer, *outputs, inner]` gradients and flat positions.

    An element starts from +0 and adds the gradients of the windows that it won, in their order, and is rounded once.
    Windows with one winner are at most `reach` apart along each axis.
    """
    if placing == "sliding":
        grad, winners = without_strays(grad, winners, axes)
    outer, size, inner = grad.size(0), prod(axis.size for axis in axes), grad.size(-1)
    target, order = keys(winners.view(outer, -1, inner), size, False, torch.int64).sort(stable=True)
    terms = grad.view(-1)[order].to(accumulator(grad.dtype))
    total = terms.new_zeros(outer * size * inner)
    for picked in rounds(target):
        total.index_copy_(0, target[picked], total[target[picked]] + terms[picked])
    return total.to(grad.dtype).view(outer, size, inner)


def unpool(values: Tensor, places: Tensor, size: int) -> Tensor:
    """Rows of `size` zeros, with each row's values at their places. Of those that meet the last stays."""
    out = values.new_zeros(len(values), size)
    if out.is_cpu:
        return out.scatter_(1, places, values)  # which goes along a row in order
    last_write(out.unsqueeze(2), places.unsqueeze(2), values.unsqueeze(2), False, True)
    return out


def first_holders(maxima: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
    """For each bag and column, the first of the bag's terms whose index is the one that won. If none is, -1."""
    first, count = offsets[:-1, None], offsets.diff()[:, None]
    found = first.new_full(maxima.shape, -1)
    for k in reversed(range(int(count.max()))):
        holds = (k < count) & (indices[(first + k).clamp(max=len(indices) - 1)] == maxima)
        found = torch.where(holds, first + k, found)
    return found
