"""Where a deformable convolution reads, and the gradients of its offsets and mask.

A point is one tap of the filter at one output pixel, for one group of channels that shares offsets. Points are
numbered by image, output pixel, tap, then group. `columns` has a row of that group's channels for each.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops._core.reference.order import accumulator
from samebits.ops.sampling.reference.interpolation import Filter, blend, over_channels, read_taps, whole
from samebits.ops.sampling.reference.splat import Points, number


class Window(NamedTuple):
    """Pairs are (y, x)."""

    taps: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int  # of channels that share offsets


def _by_group(x: Tensor, window: Window) -> Tensor:
    """[images, groups * taps, height, width] as [images, groups, height, width, taps down, taps across]."""
    return torch.unflatten(x, 1, (window.groups, *window.taps)).permute(0, 1, 4, 5, 2, 3)


def _corners(offset: Tensor, window: Window) -> tuple[list[Tensor], list[Tensor]]:
    """The pixel before each point and how far the point is past it, x first, shaped by `_by_group`."""
    corner, fractions = [], []
    for axis in (1, 0):
        moved = _by_group(offset[:, axis::2].to(accumulator(offset.dtype)), window)
        pixel, tap = (torch.arange(moved.size(dim + axis), device=offset.device) for dim in (2, 4))
        plain = pixel.unsqueeze(1) * window.stride[axis] - window.padding[axis] + tap * window.dilation[axis]
        place = moved + (plain[:, None, :] if axis else plain[:, None, :, None])
        corner.append(whole(place.floor()))
        fractions.append(torch.where(place.isinf(), 0, place - place.floor()))
    return corner, fractions


def locate(offset: Tensor, mask: Tensor | None, size: Sequence[int], window: Window) -> Points:
    """Each group of each image counts as an image."""
    (x, y), fractions = _corners(offset, window)
    images = offset.size(0) * window.groups
    image = torch.arange(images, device=offset.device).view(-1, window.groups, 1, 1, 1, 1)
    hits = (x >= -1) & (x < size[1]) & (y >= -1) & (y < size[0])
    cells = number(image, (x, y), hits, images, size).view(x.shape)

    def listed(values: Tensor) -> Tensor:
        return values.movedim(1, -1).flatten()

    scales = None if mask is None else listed(_by_group(mask, window)).to(fractions[0].dtype)
    return Points(listed(cells), torch.stack([listed(fraction) for fraction in fractions]), scales)


def resample(
    for_offset: Tensor, for_mask: Tensor | None, columns: Tensor, input: Tensor, offset: Tensor, mask: Tensor | None,
    window: Window,
) -> None:  # fmt: skip
    """Fill the two gradients from those in `columns`, and then overwrite `columns` with what the forward pass read.

    Each channel's slopes and value are a `blend` of its taps. Those times the gradient are added by `over_channels`.
    """
    corner, fractions = _corners(offset, window)
    shape, images = corner[0].shape, offset.size(0) * window.groups
    planes = input.reshape(images, -1, *input.shape[2:]).to(columns.dtype)
    rows = columns.view(shape[0], -1, window.groups, planes.size(1)).permute(0, 2, 3, 1)
    grad = rows.reshape(images, planes.size(1), -1)
    values = read_taps(planes, [[at.reshape(images, -1) + step for step in (0, 1)] for at in corner])
    across, down = ([1 - past, past] for past in (fraction.reshape(images, 1, -1) for fraction in fractions))
    scale = 1 if mask is None else _by_group(mask, window).to(columns.dtype)

    slope = (-1.0, 1.0)
    filters: list[Filter] = [(across, slope), (slope, down)]
    for axis, factors in enumerate(filters):
        _by_group(for_offset[:, axis::2], window).copy_(
            over_channels(blend(values, factors) * grad).view(shape) * scale
        )
    sampled = blend(values, (across, down))
    if for_mask is not None:
        _by_group(for_mask, window).copy_(over_channels(sampled * grad).view(shape))
    rows.copy_((sampled * scale.reshape(images, 1, -1) if isinstance(scale, Tensor) else sampled).view(rows.shape))
