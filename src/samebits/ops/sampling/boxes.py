"""torchvision's `roi_align` and `nms` across hardware. A GPU's kernels fuse products that a CPU's don't."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.native import native
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.registry import Served, implements
from samebits.ops.sampling import roi
from samebits.ops.sampling.reference.roi import Alignment, bins_of, sample_in

_PORTABLE: dict[str, Any] = {"across": "hardware", "devices": ("CUDA", "CPU"), "planned": False}

implements("torchvision::_roi_align_backward", name="roi_align", **_PORTABLE)(roi.align_backward)


@implements("torchvision::roi_align", **_PORTABLE)
def roi_align(x: Tensor, rois: Tensor, scale: float, rows: int, columns: int, ratio: int, aligned: bool) -> Served:
    if x.dim() != 4 or rois.shape[1:] != (5,) or x.dtype not in FLOATS:
        return None
    if (rois.dtype, rois.device) != (x.dtype, x.device):
        return None
    out = x.new_zeros(len(rois), rows, columns, x.size(1), dtype=accumulator(x.dtype))
    if out.numel() and x.numel():
        native(_align, out, x, rois, Alignment(scale, ratio, aligned))
    return out.permute(0, 3, 1, 2).to(x.dtype).contiguous(), "taps"


def _align(out: Tensor, x: Tensor, rois: Tensor, how: Alignment) -> None:
    """A bin adds its samples by row and then by column, and each sample's four pixels likewise."""
    (_, channels, height, width), image = x.shape, rois[:, 0].long().view(-1, 1, 1)
    pixels = x.permute(0, 2, 3, 1).reshape(-1, channels).to(out.dtype)
    down, across = bins_of(rois, 1, out.size(1), how), bins_of(rois, 0, out.size(2), how)
    # A box that is not finite has no samples.
    counts = [each[2].nan_to_num(0, 0, 0).clamp(min=0) for each in (down, across)]
    for i, j in itertools.product(*(range(int(each.max())) for each in counts)):
        own = ((counts[0] > i) & (counts[1] > j)).nonzero()[:, 0]
        total = out.index_select(0, own)
        taps = _taps([each[own] for each in down], i, height), _taps([each[own] for each in across], j, width)
        for (row, row_share, row_counts), (column, column_share, column_counts) in itertools.product(*taps):
            places = (image[own] * height + row[:, :, None]) * width + column[:, None]
            values = pixels.index_select(0, places.flatten()).view(total.shape)
            values *= (row_share[:, :, None] * column_share[:, None])[..., None]
            total += values.masked_fill_(~(row_counts[:, :, None] & column_counts[:, None])[..., None], 0)
        out.index_copy_(0, own, total)
    out /= (counts[0] * counts[1]).clamp(min=1).view(-1, 1, 1, 1)


def _taps(bins: list[Tensor], i: int, size: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """The pixels on either side of each bin's i-th sample, their shares, and whether the sample counts."""
    start, length, count = bins
    low, past, counts = sample_in(start, length, count, start.new_full((), i), size)
    return [(low, 1 - past, counts), ((low + 1).clamp(max=size - 1), past, counts)]


@implements("torchvision::nms", **_PORTABLE)
def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Served:
    """On the host, in float32 or float64. Of equal scores the earliest comes first."""
    if boxes.shape[1:] != (4,) or scores.shape != boxes.shape[:1] or boxes.dtype not in FLOATS:
        return None
    order = scores.detach().argsort(descending=True)
    corners = boxes.detach()[order].to("cpu", accumulator(boxes.dtype)).T.contiguous().numpy()
    with np.errstate(all="ignore"):
        return order[torch.tensor(_survivors(corners, threshold), dtype=torch.int64, device=order.device)], "in_order"


def _survivors(corners: Any, threshold: float) -> list[int]:
    areas = (corners[2] - corners[0]) * (corners[3] - corners[1])
    kept, alive = [], np.ones(len(areas), bool)
    for at in range(len(areas)):
        if alive[at]:
            kept.append(at)
            own, rest = corners[:, at, None], corners[:, at + 1 :]
            sides = np.maximum(np.minimum(own[2:], rest[2:]) - np.maximum(own[:2], rest[:2]), 0)
            shared = sides[0] * sides[1]
            overlap = shared / (areas[at] + areas[at + 1 :] - shared)
            alive[at + 1 :] &= ~(overlap.astype(np.float64) > threshold)
    return kept
