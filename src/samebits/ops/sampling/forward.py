"""The forward pass of grid_sample across batches, where strides choose between kernels that round differently."""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.native import native
from samebits.ops._core.registry import Served, implements
from samebits.ops.pooling.planes import channels_first


@implements("grid_sampler_2d", name="grid_sample", across="batches", devices=("CPU",), all_forms=False, planned=False)
def grid_sample(x: Tensor, grid: Tensor, *modes: Any) -> Served:
    dtype = x.dtype
    if dtype in (torch.bfloat16, torch.float16) and grid.dtype == dtype:
        # At any width, where `guards` widens only large images.
        x, grid = x.float(), grid.float()
    return native(torch.grid_sampler_2d, channels_first(x), channels_first(grid), *modes).to(dtype), "channels_first"


@implements("cudnn_grid_sampler", name="grid_sample", across="batches", all_forms=False, planned=False)
def _without_cudnn(x: Tensor, grid: Tensor) -> Served:
    """PyTorch's own GPU kernel gives each point a thread, and serves what cuDNN can't."""
    return native(torch.grid_sampler_2d, x, grid, 0, 0, True), "channels_first"
