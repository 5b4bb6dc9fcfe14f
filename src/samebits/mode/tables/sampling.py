"""Ops that sample an image at computed places. Their `out=` forms call these ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

from samebits.mode.tables.entry import Override
from samebits.ops.sampling import deform, grid_sample, roi


def _torchvision(op: str, adapter: Callable[..., Any]) -> Override:
    # Some detectors pass a new number of boxes at every step.
    return Override(op, f"torchvision::_{op}", adapter, patience=8)


ENTRIES = (
    Override("grid_sample_backward", "grid_sampler_2d_backward", partial(grid_sample.backward, 2)),
    Override("grid_sample_backward", "grid_sampler_3d_backward", partial(grid_sample.backward, 3)),
    Override("grid_sample_backward", "cudnn_grid_sampler_backward", grid_sample.cudnn_backward, on_cpu="never"),
    _torchvision("roi_align_backward", roi.align_backward),
    _torchvision("roi_pool_backward", roi.pool_backward),
    _torchvision("ps_roi_align_backward", roi.ps_align_backward),
    _torchvision("ps_roi_pool_backward", roi.ps_pool_backward),
    Override("deform_conv2d_backward", "torchvision::_deform_conv2d_backward", deform.backward),
)
