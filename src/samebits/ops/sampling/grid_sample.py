"""The backward of grid_sample: a splat for the input, and a sum over channels at each point for the grid."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.registry import Served, implements
from samebits.ops.sampling.reference import grid_sample as reference
from samebits.ops.sampling.reference.grid_sample import MODES, PADDINGS, Sampling
from samebits.ops.sampling.reference.splat import slot_count
from samebits.ops.sampling.splat import splat

# Up to these sizes one sort takes our quick path, and scratch memory is bounded.
_MOST_POINTS = 1 << 22
_MOST_SLOTS = (1 << 20) - 1


def _splat(out: Tensor, grad: Tensor, grid: Tensor, size: tuple[int, ...], how: Sampling) -> None:
    splat(out, grad, backend.pick(reference.locate, out)(grid, size, how), size)


def _input_gradient(grad: Tensor, grid: Tensor, shape: torch.Size, how: Sampling) -> Tensor:
    """Images are independent, so slabs of them change no bits. One image's slabs of points are added in order."""
    (images, channels, points), size = grad.shape, tuple(shape[2:])
    result, pixels = grad.new_empty(shape), prod(size)
    out = result.view(images, channels, pixels)
    # Every slab passes over the whole image, so a larger image gets larger slabs.
    most = max(_MOST_POINTS, pixels // 4) // (4 ** len(size) if how.mode == "cubic" else 1)
    step = max(min(most // points, _MOST_SLOTS // slot_count(1, size)), 1)
    slabs = [(out, grad, grid)] if step >= images else zip(*(x.split(step) for x in (out, grad, grid)), strict=True)
    for target, upstream, places in slabs:
        if points <= most:
            _splat(target, upstream, places, size, how)
            continue
        total = target.new_zeros(target.shape, dtype=accumulator(target.dtype))
        part = torch.empty_like(total)
        for first in range(0, points, most):
            _splat(part, upstream[..., first : first + most], places[:, first : first + most], size, how)
            total += part
        target.copy_(total)
    return result


def _usable(grad: Tensor, input: Tensor, grid: Tensor, mode: int, padding: int) -> bool:
    axes = input.dim() - 2
    return (
        grid.dim() == input.dim()
        and (grid.size(0), grid.size(-1)) == (input.size(0), axes)
        and grad.shape == input.shape[:2] + grid.shape[1:-1]
        and 0 not in input.shape[2:]
        and grad.dtype == input.dtype == grid.dtype
        and grad.dtype in FLOATS
        and grad.device == input.device == grid.device
        and 0 <= mode < 3
        and 0 <= padding < 3
    )


@implements("grid_sampler_2d_backward", name="grid_sample_backward", given={"axes": 2})
@implements("grid_sampler_3d_backward", name="grid_sample_backward", given={"axes": 3})
def backward(
    grad: Tensor, input: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool,
    wanted: Sequence[bool], *, axes: int,
) -> Served:  # fmt: skip
    """The grid's gradient must be a tensor even if it is not wanted, and is then zero."""
    if input.dim() != axes + 2 or not _usable(grad, input, grid, mode, padding):
        return None
    if not grad.numel():
        return (input.new_zeros(input.shape) if wanted[0] else None, grid.new_zeros(grid.shape)), "empty"
    how = Sampling(MODES[mode], PADDINGS[padding], align_corners)
    upstream, places = grad.flatten(2), grid.flatten(1, -2)
    for_input = _input_gradient(upstream, places, input.shape, how) if wanted[0] else None
    if wanted[1] and how.mode != "nearest":
        for_grid = grid.new_empty(grid.shape)
        backend.pick(reference.grid_gradient, grad)(for_grid.view(places.shape), upstream, input, places, how)
    else:
        for_grid = grid.new_zeros(grid.shape)
    return (for_input, for_grid), "segment" if wanted[0] else "gather"


@implements("cudnn_grid_sampler_backward", name="grid_sample_backward")
def cudnn_backward(input: Tensor, grid: Tensor, grad: Tensor) -> Served:
    """PyTorch sends cuDNN the bilinear calls with zero padding and aligned corners."""
    return backward(grad, input, grid, 0, 0, True, (True, True), axes=2)
