"""Splatting, the backward of sampling an image: each point hands its row of gradients to the pixels around it.

Pixels are numbered as if every axis had one more in front, which gives a number to a corner that is just outside the
image on either side. Those spare pixels are summed like the rest, and then left behind.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops._core.reference.order import Segments
from samebits.ops._core.reference.terms import count_below


class Points(NamedTuple):
    """Point e carries row `e % rows` of the gradient."""

    cells: Tensor  # the number of its first corner, or the count of all numbers if it misses the image
    fractions: Tensor | None  # [axes, points], x first: how far it lies past that corner. None: it has one corner.
    scales: Tensor | None  # a factor for all of its corners


class Terms(NamedTuple):
    """The arguments of `segment_reduce`, with a segment for each numbered pixel."""

    segments: Segments
    source: Tensor
    weights: Tensor | None


def slot_count(images: int, size: Sequence[int]) -> int:
    return images * prod(length + 1 for length in size)


def cell_type(slots: int) -> torch.dtype:
    return torch.int32 if slots < 2**31 - 1 else torch.int64


def number(image: Tensor, corner: Sequence[Tensor], hits: Tensor, images: int, size: Sequence[int]) -> Tensor:
    """`Points.cells` for corners given x first, from -1 up."""
    for at, length in zip(reversed(corner), size, strict=True):
        image = image * (length + 1) + at + 1
    slots = slot_count(images, size)
    return torch.where(hits, image, slots).flatten().to(cell_type(slots))


def arrange(points: Points, rows: int, images: int, size: Sequence[int]) -> Terms:
    """List each pixel's terms by the corner that it is to them (x varying fastest), and then by point.

    A corner's weight is the product of its shares along x, y and z, and then the point's scale.
    """
    cells, fractions, scales = points
    slots, keys, weights = slot_count(images, size), cells.long().unsqueeze(0), None
    for axis, fraction in enumerate(() if fractions is None else fractions):
        keys = torch.cat([keys, keys + slot_count(1, size[len(size) - axis :])])
        shares = torch.stack([1 - fraction, fraction])
        weights = shares if weights is None else (weights * shares.unsqueeze(1)).flatten(0, 1)
    if scales is not None:
        weights = scales if weights is None else weights * scales
    ascending, order = keys.flatten().sort(stable=True)
    segments = Segments(count_below(ascending, 0, slots + 1), order.size(0))
    return Terms(segments, order % rows, None if weights is None else weights.flatten()[order].unsqueeze(0))


def to_rows(rows: Tensor, planes: Tensor) -> None:
    """Copy [images, channels, points] to a row for each point."""
    rows.view(planes.size(0), planes.size(2), -1).copy_(planes.mT)


def to_planes(planes: Tensor, rows: Tensor, size: Sequence[int]) -> None:
    """Copy a row for each numbered pixel to [images, channels, pixels]."""
    padded = rows.view(planes.size(0), *(length + 1 for length in size), -1).movedim(-1, 1)
    for dim, length in enumerate(size, 2):
        padded = padded.narrow(dim, 1, length)
    planes.view(padded.shape).copy_(padded)
