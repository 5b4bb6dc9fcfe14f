"""Where boxes are sampled or pooled. Edge cases follow torchvision's CUDA kernels.

A box is a row of `rois`: an image's number, then x1, y1, x2, y2. Axis 0 is x. Divisors are tensors, because on a GPU
PyTorch divides by a Python number through its reciprocal.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.reference.terms import in_range
from samebits.ops.sampling.reference.splat import Points, number

# Adaptive samples are over half a pixel apart, so this many, from just before a pixel's reach, hold all within it.
NEARBY_SAMPLES = 6


class Alignment(NamedTuple):
    scale: float
    ratio: int  # samples along each axis of a bin; if not positive, one for each pixel that the bin spans
    aligned: bool


def _extent(edges: Tensor, bins: int, how: Alignment) -> tuple[Tensor, Tensor]:
    """Where boxes start and how long their bins are, with the roundings of `edges.dtype`."""
    scale = edges.new_full((), how.scale)
    if edges.dtype == torch.float32:
        # The forward pass fuses this product and sum, and the rounding can decide how many samples a bin gets.
        edges = (edges.double() * scale.double() - how.aligned / 2).float()
    else:
        edges = edges * scale - how.aligned / 2
    length = edges[:, 1] - edges[:, 0]
    return edges[:, 0], (length if how.aligned else torch.where(length > 1, length, 1)) / edges.new_full((), bins)


def bins_of(rois: Tensor, axis: int, bins: int, how: Alignment) -> tuple[Tensor, Tensor, Tensor]:
    """Each bin's start, length and count of samples, broadcastable to [boxes, bins]."""
    edges, dtype = rois[:, 1 + axis :: 2], accumulator(rois.dtype)
    start, length = (x.unsqueeze(1) for x in _extent(edges.to(dtype), bins, how))
    if how.ratio > 0:
        count = torch.full_like(length, how.ratio)
    else:
        # In float16 too it is the forward pass's count.
        count = (_extent(edges, bins, how)[1].unsqueeze(1) if rois.dtype == torch.float16 else length).ceil().to(dtype)
    return start + torch.arange(bins, device=rois.device, dtype=dtype) * length, length, count


def sample_in(start: Tensor, length: Tensor, count: Tensor, i: Tensor, pixels: int) -> tuple[Tensor, Tensor, Tensor]:
    """The pixel before a bin's i-th sample, how far the sample is past it, and whether it is near enough to count."""
    x = start + (i + 0.5) * length / count
    counts = (i < count) & ~((x < -1) | (x > pixels))
    x = x.clamp(0, pixels - 1)
    low = x.masked_fill(x.isnan(), 0).long().clamp(max=pixels - 1)
    return low, x - low, counts


def locate(rois: Tensor, bins: Sequence[int], shape: Sequence[int], how: Alignment) -> Points:
    """The samples for a fixed ratio: by their row in a bin, their column in it, the box, then the bin."""
    i = torch.arange(how.ratio, device=rois.device, dtype=accumulator(rois.dtype)).view(-1, 1, 1)
    across = [x[None, :, :, None, :] for x in sample_in(*bins_of(rois, 0, bins[1], how), i, shape[3])]
    down = [y[:, None, :, :, None] for y in sample_in(*bins_of(rois, 1, bins[0], how), i, shape[2])]
    image_of = in_range(rois[:, 0], shape[0], wrap=False).view(-1, 1, 1)
    cells = number(image_of, (across[0], down[0]), across[2] & down[2], shape[0], shape[2:])
    fractions = torch.stack(torch.broadcast_tensors(across[1], down[1])).flatten(1)
    return Points(cells, fractions, torch.full_like(fractions[0], 1 / how.ratio**2))


def tabulate(rois: Tensor, axis: int, bins: int, pixels: int, how: Alignment) -> Tensor:
    """[boxes, bins, pixels]: each pixel's shares of a bin's samples along one axis, added in order and averaged."""
    start, length, count = (x.unsqueeze(2) for x in bins_of(rois, axis, bins, how))
    pixel = torch.arange(pixels, device=rois.device)
    total = first = start.new_zeros(rois.size(0), bins, pixels)
    if how.ratio <= 0:
        passed = (pixel - 1 - start) / (length / count)
        first = torch.where(passed > 1, passed.floor() - 1, 0)
    for step in range(how.ratio if how.ratio > 0 else NEARBY_SAMPLES):
        low, past, counts = sample_in(start, length, count, first + step, pixels)
        total = total + torch.where(
            counts & (low == pixel), 1 - past, torch.where(counts & (low + 1 == pixel), past, 0)
        )
    return torch.where(count > 0, total / count, 0)


def mark(argmax: Tensor, height: int, width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Tables for both axes that are 1 where a bin has a maximum in some channel. An empty bin's maximum is -1."""
    boxes, _, rows, columns = argmax.shape
    down = argmax.new_zeros(boxes, rows, height, dtype=dtype)
    across = argmax.new_zeros(boxes, columns, width, dtype=dtype)
    k, channel, row, column = ((argmax >= 0) & (argmax < height * width)).nonzero().unbind(1)
    pixel = argmax[k, channel, row, column]
    down[k, row, pixel // width] = across[k, column, pixel % width] = 1
    return down, across


def averages(rois: Tensor, axis: int, bins: int, pixels: int, scale: float) -> Tensor:
    """Each pixel's weight in each bin along one axis. The bounds are rounded in `rois.dtype`, as torchvision does."""
    edges = rois[:, 1 + axis :: 2] * rois.new_full((), scale)
    wide = edges.float().double()
    start, end = (wide + wide.sign() * 0.5).trunc().unbind(1)
    length = (end - start).clamp(min=1).to(edges.dtype) / edges.new_full((), bins)
    bounds = (torch.arange(bins + 1, device=edges.device).to(edges.dtype) * length.unsqueeze(1)).double()
    first, last = ((x + start.unsqueeze(1)).unsqueeze(2) for x in (bounds[:, :-1].floor(), bounds[:, 1:].ceil()))
    pixel = torch.arange(pixels, device=edges.device)
    inside = ((pixel >= first) & (pixel < last)).to(accumulator(edges.dtype))
    return inside / inside.sum(2, keepdim=True).clamp(min=1)
