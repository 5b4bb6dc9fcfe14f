"""Launches the CPU's forward pass of grid_sample."""

from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.sizes import blocks
from samebits.ops.sampling.reference import grid_sample as reference
from samebits.ops.sampling.reference.grid_sample import MODES, PADDINGS, Sampling

_sample = CpuKernel(__file__, "sample", ["POINTS"])
_POINTS = 256


@cpu_kernel_for(reference.sample)
def sample(out: Tensor, input: Tensor, grid: Tensor, how: Sampling) -> None:
    (images, points, axes), strides = grid.shape, input.stride()
    _sample(
        images * blocks(points, _POINTS), out, input, grid, points, input.size(1), *(1, *input.shape[2:])[-3:],
        *grid.stride(), *strides[:2], *(0, *strides[2:])[-3:],
        axes, MODES.index(how.mode), PADDINGS.index(how.padding), how.align_corners, _POINTS,
    )  # fmt: skip
