"""Gather-form backward of resizing, average pooling and padding: each input element reads the outputs that it fed."""

from collections.abc import Sequence
from math import ceil
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.reference.terms import rounds

# "average" divides by the part of a window inside the input, "padded_average" by that inside the padding, and
# "scaled" multiplies by `Axis.scale`. The "smooth" kinds are antialiased.
Kind = Literal[
    "reflect", "replicate", "adaptive", "average", "padded_average", "scaled",
    "linear", "cubic", "smooth_linear", "smooth_cubic",
]  # fmt: skip


class Axis(NamedTuple):
    """How the forward pass made one dimension's `outputs` from its `size` inputs."""

    size: int
    outputs: int
    before: int = 0  # padding; in resizing, 1 where pixels' centres lie half a step in
    step: int = 1
    width: int = 1
    scale: float = 1.0  # in resizing, inputs for each output; exact in the accumulator's type


def adjoint(grad: Tensor, kind: Kind, axes: Sequence[Axis]) -> Tensor:
    """The gradient `[outer, *sizes, inner]` from a contiguous `[outer, *outputs, inner]`.

    The axes are undone one at a time, the first first. Along an axis an element starts from +0 and adds, in the order
    of the outputs, each one's gradient times its weight. The result is rounded once, after the last axis.
    """
    total = grad.to(accumulator(grad.dtype))
    for dim, axis in enumerate(axes, 1):
        total = _along(total.movedim(dim, -1), kind, axis).movedim(-1, dim)
    return total.to(grad.dtype).contiguous()


def _along(grad: Tensor, kind: Kind, axis: Axis) -> Tensor:
    first, count, weights = windows(kind, axis, grad.dtype)
    output, tap = (torch.arange(weights.size(1), device="cpu") < count.unsqueeze(1)).nonzero().unbind(1)
    target, order = (first[output] + tap).sort(stable=True)
    output, weights = output[order], weights[output, tap][order]
    total = grad.new_zeros(*grad.shape[:-1], axis.size)
    for picked in rounds(target):
        i, j, weight = (x[picked].to(grad.device) for x in (target, output, weights))
        total.index_copy_(-1, i, total.index_select(-1, i) + grad.index_select(-1, j) * weight)
    return total


def windows(kind: Kind, axis: Axis, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """For each output, the first input that it read, how many it read, and their weights."""
    j, last = torch.arange(axis.outputs, device="cpu"), axis.size - 1
    if kind in ("linear", "cubic"):
        return _interpolated(kind == "cubic", axis, j.to(dtype))
    if kind in ("smooth_linear", "smooth_cubic"):
        return _smoothed(kind == "smooth_cubic", axis, j.to(dtype))
    start = j * axis.step - axis.before
    if kind in ("reflect", "replicate"):
        first = last - (last - start.abs()).abs() if kind == "reflect" else start.clamp(0, last)
        return first, torch.ones_like(j), torch.ones_like(j, dtype=dtype).unsqueeze(1)
    if kind == "adaptive":
        start, end = j * axis.size // axis.outputs, ((j + 1) * axis.size - 1) // axis.outputs + 1
    else:
        end = (start + axis.width).clamp(max=axis.size + axis.before)
    first = start.clamp(min=0)
    count = end.clamp(max=axis.size) - first
    length = (end - start if kind == "padded_average" else count).to(dtype)
    weights = torch.full_like(length, axis.scale) if kind == "scaled" else length.reciprocal()
    return first, count, weights.unsqueeze(1).expand(-1, int(count.max()))


def _interpolated(cubic: bool, axis: Axis, j: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    half, last = axis.before / 2, axis.size - 1
    place = (j + half) * axis.scale - half
    place = place if cubic else place.clamp(min=0)
    below = place.floor()
    t = place - below
    shares = [1 - t, t]
    if cubic:
        shares = [_far(t + 1, -0.75), _near(t, -0.75), _near(1 - t, -0.75), _far((1 - t) + 1, -0.75)]
    start = below.long() - int(cubic)
    first, weights = start.clamp(0, last), j.new_zeros(len(j), len(shares))
    # Taps past an edge fall on it.
    for k, share in enumerate(shares):
        weights.scatter_add_(1, ((start + k).clamp(0, last) - first).unsqueeze(1), share.unsqueeze(1))
    return first, (start + len(shares) - 1).clamp(0, last) - first + 1, weights


def _smoothed(cubic: bool, axis: Axis, j: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    stretch = j.new_tensor(max(axis.scale, 1))
    centre, reach = (j + 0.5) * axis.scale, stretch * (2 if cubic else 1)
    first = ((centre - reach) + 0.5).long().clamp(min=0)
    count = ((centre + reach) + 0.5).long().clamp(max=axis.size) - first
    taps = torch.arange(2 * ceil(reach) + 2, device="cpu")
    x = ((((first.unsqueeze(1) + taps).to(j.dtype) - centre.unsqueeze(1)) + 0.5) * stretch.reciprocal()).abs()
    weights = torch.where(x < 1, _near(x, -0.5), _far(x, -0.5) * (x < 2)) if cubic else (1 - x).clamp(min=0)
    total = torch.zeros_like(j)
    for column in torch.where(taps < count.unsqueeze(1), weights, 0).unbind(1):
        total += column
    return first, count, weights / torch.where(total == 0, 1, total).unsqueeze(1)


def _near(x: Tensor, a: float) -> Tensor:
    """Keys' cubic within one pixel."""
    return (x * (a + 2) - (a + 3)) * x * x + 1


def _far(x: Tensor, a: float) -> Tensor:
    return ((x * a - 5 * a) * x + 8 * a) * x - 4 * a
