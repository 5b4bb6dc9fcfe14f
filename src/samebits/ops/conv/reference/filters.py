"""The gradient of a convolution's weight."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from samebits.ops._core.reference.elementary import multiply_add
from samebits.ops._core.reference.order import accumulator, add_pairs
from samebits.ops._core.sizes import blocks
from samebits.ops.conv.geometry import GRADIENT_CHAIN, Geometry

_AT_ONCE = 1 << 20  # elements of windows or of chains


def filter_gradient(out: Tensor, x: Tensor, grad: Tensor, geometry: Geometry) -> None:
    """Fill `out`, which is dense with its channels first or last, for a convolution that is not transposed.

    An element has a term for each position of each sample: the gradient there, times the input or the padding under
    its tap. In that order the terms are cut into segments of `geometry.segment_length`. A segment is cut into chains
    of `geometry.gradient_chain` multiply-adds, whose totals are added in order. Or, if `geometry.in_lanes`, its terms
    are dealt in turn to GRADIENT_CHAIN chains, and neighbouring ones are added in pairs. The segments' totals are added
    in order, in float64 and from +0. Other types than float64 do all else in float32, and round to that first.
    """
    dtype, rows = accumulator(x.dtype), len(x) * geometry.positions
    length, shape = geometry.segment_length(len(x), x.dtype), geometry.filters(out).shape
    total = x.new_zeros(shape, dtype=torch.float64)
    for start in range(0, rows, length):
        factors = _factors(x, grad, geometry, start, min(start + length, rows))
        if geometry.in_lanes(x.dtype):
            lanes = x.new_zeros(GRADIENT_CHAIN, *shape, dtype=dtype)
            for inputs, gradients in factors:
                for a, b in zip(inputs, gradients, strict=True):
                    lanes = multiply_add(a, b, lanes)
            total += add_pairs(lanes[None])[0]
            continue
        segment = x.new_zeros(shape, dtype=dtype)
        for both in factors:
            inputs, gradients = (each.reshape(-1, geometry.gradient_chain(len(x)), *each.shape[2:]) for each in both)
            chains = x.new_zeros(len(inputs), *shape, dtype=dtype)
            for a, b in zip(inputs.unbind(1), gradients.unbind(1), strict=True):
                chains = multiply_add(a, b, chains)
            for chain in chains:
                segment += chain
        total += segment
    out.copy_(total.to(dtype).view(out.shape))


def _factors(x: Tensor, grad: Tensor, geometry: Geometry, start: int, end: int) -> Iterator[tuple[Tensor, Tensor]]:
    """In parts that broadcast to [chains, GRADIENT_CHAIN, groups, width, channels, taps]. Zeros fill the last chain."""
    groups, dtype = geometry.groups, accumulator(x.dtype)
    each = groups * geometry.channels * geometry.taps * max(geometry.width, GRADIENT_CHAIN)
    step = blocks(_AT_ONCE, each) * GRADIENT_CHAIN
    taps = torch.tensor([*product(*(range(axis.taps) for axis in geometry.axes))], device=x.device)
    for first in range(start, end, step):
        chains = blocks(min(step, end - first), GRADIENT_CHAIN)
        row = torch.arange(first, first + chains * GRADIENT_CHAIN, device=x.device)[:, None]
        outside = spare = row >= end
        sample = row.clamp(max=end - 1)
        outputs: list[Tensor] = []
        inputs: list[Tensor] = []
        for axis, tap in zip(reversed(geometry.axes), reversed(taps.unbind(1)), strict=True):
            sample, at = sample // axis.length, sample % axis.length
            place = at * axis.stride + tap * axis.dilation - axis.padding
            outside = outside | (place < 0) | (place >= axis.size)
            outputs.insert(0, at)
            inputs.insert(0, place.clamp(0, axis.size - 1))
        windows = x.movedim(1, -1)[sample, *inputs].masked_fill_(outside[..., None], 0).mT
        gradients = grad.movedim(1, -1)[sample, *outputs].masked_fill_(spare[..., None], 0)
        yield (
            windows.to(dtype).reshape(chains, GRADIENT_CHAIN, groups, 1, geometry.channels, geometry.taps),
            gradients.to(dtype).reshape(chains, GRADIENT_CHAIN, groups, geometry.width, 1, 1),
        )


def strides_in_filter(out: Tensor, geometry: Geometry) -> tuple[int, int]:
    """From one channel to the next, and from one tap to the next."""
    return (geometry.taps, 1) if out.is_contiguous() else (1, geometry.channels)
