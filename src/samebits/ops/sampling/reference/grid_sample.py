"""Where grid_sample reads, and the gradient of its grid. Edge cases follow PyTorch's CUDA backward."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops._core.reference.order import accumulator
from samebits.ops.sampling.reference.interpolation import blend, over_channels, read_taps, whole
from samebits.ops.sampling.reference.splat import Points, number

# In the order of ATen's codes.
MODES = ("linear", "nearest", "cubic")
PADDINGS = ("zeros", "border", "reflection")


class Sampling(NamedTuple):
    mode: str
    padding: str
    align_corners: bool


class _Axis(NamedTuple):
    taps: list[Tensor]
    weights: list[Tensor]
    slopes: Sequence[Tensor | float]  # of the weights, by the place in pixels
    rate: Tensor  # of the place in pixels, by the grid's value


def _in_pixels(value: Tensor, length: int, align_corners: bool) -> Tensor:
    x = value + 1
    if align_corners:
        return x * 0.5 * (length - 1)
    # The forward pass fuses this product and sum, and the rounding decides which pixel a point on a boundary reads.
    wide = x.double()
    if x.dtype != torch.float64:
        return (wide * length - 1).to(x.dtype) * 0.5
    high = (wide.view(torch.int64) & -(1 << 27)).view(torch.float64)
    return (high * length - 1 + torch.where(high == wide, 0, wide - high) * length) * 0.5


def _padded(x: Tensor, length: int, how: Sampling) -> tuple[Tensor, Tensor]:
    """The place that stands in for `x`, and its derivative."""
    rate = torch.ones_like(x)
    if how.padding == "reflection":
        low, span = (0.0, length - 1) if how.align_corners else (-0.5, length)
        x = x - low
        distance = x.abs().double()
        turns = (distance / distance.new_full((), max(span, 1))).floor()
        rest, odd = (distance - turns * span).to(x.dtype), (turns * 0.5).floor() * 2 != turns
        rate = torch.where((x < 0) != odd, -rate, rate)
        x = torch.where(odd, span - rest, rest) + low if span else torch.zeros_like(x)
    if how.padding != "zeros":
        rate = rate * ~((x <= 0) | (x >= length - 1))
        x = x.clamp(0, length - 1)
    return x, rate


def _axis(value: Tensor, length: int, how: Sampling) -> _Axis:
    x = _in_pixels(value, length, how.align_corners)
    rate = torch.full_like(x, length - how.align_corners) * 0.5
    if how.mode == "cubic":
        # Each tap is padded by itself.
        low = x.floor()
        places = [_padded(low + step, length, how)[0] for step in (-1, 0, 1, 2)]
        taps = [whole(at if how.padding == "zeros" else at.masked_fill(at.isnan(), 0)) for at in places]
        t = x - low
        a, b, c, d = t + 1, t, 1 - t, 2 - t
        outer = [((u * -0.75 + 3.75) * u - 6) * u + 3 for u in (a, d)]
        inner = [(u * 1.25 - 2.25) * u * u + 1 for u in (b, c)]
        slopes = [(a * -2.25 + 7.5) * a - 6, (b * 3.75 - 4.5) * b, (c * -3.75 + 4.5) * c, (d * 2.25 - 7.5) * d + 6]
        return _Axis(taps, [outer[0], *inner, outer[1]], slopes, rate)
    x, turned = _padded(x, length, how)
    x = torch.where(x.abs() < 2.0**40, x, -9)
    if how.mode == "nearest":
        return _Axis([x.round().long()], [], [], rate)
    low = x.floor()
    return _Axis([low.long(), low.long() + 1], [1 - (x - low), x - low], [-1.0, 1.0], rate * turned)


def _axes(grid: Tensor, size: Sequence[int], how: Sampling) -> list[_Axis]:
    values = grid.to(accumulator(grid.dtype)).unbind(2)
    return [_axis(value, length, how) for value, length in zip(values, reversed(size), strict=True)]


def _within(corner: Sequence[Tensor], lowest: int, size: Sequence[int]) -> Tensor:
    inside = [(at >= lowest) & (at < length) for at, length in zip(corner, reversed(size), strict=True)]
    return torch.stack(inside).all(0)


def locate(grid: Tensor, size: Sequence[int], how: Sampling) -> Points:
    """The points of an [images, points, axes] grid. A cubic point counts as 16, or 64 in 3-D, listed tap by tap."""
    axes, images = _axes(grid, size, how), grid.size(0)
    image = torch.arange(images, device=grid.device).unsqueeze(1)
    if how.mode == "cubic":
        taps = torch.arange(4 ** len(axes), device=grid.device)
        corner = [torch.stack(axis.taps)[taps // 4**at % 4] for at, axis in enumerate(axes)]
        scales = reduce(torch.mul, (torch.stack(axis.weights)[taps // 4**at % 4] for at, axis in enumerate(axes)))
        return Points(number(image, corner, _within(corner, 0, size), images, size), None, scales.flatten())
    corner, linear = [axis.taps[0] for axis in axes], how.mode == "linear"
    cells = number(image, corner, _within(corner, -linear, size), images, size)
    return Points(cells, torch.stack([axis.weights[1].flatten() for axis in axes]) if linear else None, None)


def grid_gradient(out: Tensor, grad: Tensor, input: Tensor, grid: Tensor, how: Sampling) -> None:
    """Fill `out`, shaped as the grid, from an [images, channels, points] gradient. Not for the nearest mode.

    Each channel's slope is a `blend` of its taps. Those times the gradient are added by `over_channels`.
    """
    size, dtype = input.shape[2:], accumulator(grad.dtype)
    axes, grad = _axes(grid, size, how), grad.to(dtype)
    values = read_taps(input.to(dtype), [axis.taps for axis in axes])
    if how.mode == "linear":
        grad = grad.masked_fill(~_within([axis.taps[0] for axis in axes], -1, size).unsqueeze(1), 0)
    for at, moved in enumerate(axes):
        chosen = [axis.slopes if axis is moved else axis.weights for axis in axes]
        factors = [[x.unsqueeze(1) if isinstance(x, Tensor) else x for x in along] for along in chosen]
        out[..., at] = over_channels(blend(values, factors) * grad) * moved.rate


def sample(out: Tensor, input: Tensor, grid: Tensor, how: Sampling) -> None:
    """Fill the contiguous [images, channels, points] `out`: each value is a `blend` of its taps, rounded once."""
    axes = _axes(grid, input.shape[2:], how)
    values = read_taps(input.to(accumulator(input.dtype)), [axis.taps for axis in axes])
    factors = [[weight.unsqueeze(1) for weight in axis.weights] for axis in axes]
    out.copy_(values[0] if how.mode == "nearest" else blend(values, factors))
