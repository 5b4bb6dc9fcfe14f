"""Convolutions of one to three dimensions, grouped, dilated or transposed."""

from itertools import product

import torch
from torch import Tensor

from samebits.ops._core.reference.elementary import multiply_add
from samebits.ops._core.reference.order import accumulator
from samebits.ops.conv.geometry import Axis, Geometry


def convolve(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, tf32: bool) -> None:
    """Each element of `out` is one chain of multiply-adds, by tap and within a tap by channel, and then its bias.

    They are fused and in float32, but for float64, whose products are rounded. Padding is multiplied like any zero, and
    a total of zero is positive. Where tensor cores serve, which `tf32` allows for float32, they round in their own way.
    """
    dtype, groups, spread = accumulator(x.dtype), geometry.groups, (1,) * len(geometry.axes)
    filters = geometry.filters(weight).to(dtype)
    total = x.new_zeros(x.size(0), groups, geometry.width, *out.shape[2:], dtype=dtype)
    for tap, place in enumerate(product(*(range(axis.taps) for axis in geometry.axes))):
        window, targets = x.unflatten(1, (groups, 1, -1)), total
        for dim, (axis, at) in enumerate(zip(geometry.axes, place, strict=True), -len(place)):
            outputs, inputs = _pairs(axis, at, geometry.transposed, x.device)
            outside = ((inputs < 0) | (inputs >= axis.size)).view(-1, *(1,) * (-1 - dim))
            window = window.index_select(dim, inputs.clamp(0, axis.size - 1)).masked_fill_(outside, 0)
            targets = targets.movedim(dim, 0)[outputs].movedim(0, dim)
        for inputs, factors in zip(window.to(dtype).unbind(3), filters[..., tap].unbind(2), strict=True):
            factors = factors.view(*factors.shape, *spread)
            targets.copy_(multiply_add(inputs, factors, targets))
    total = total.flatten(1, 2) + 0.0
    out.copy_(total if bias is None else total + bias.to(dtype).view(-1, *spread))


def _pairs(axis: Axis, tap: int, transposed: bool, device: torch.device) -> tuple[slice, Tensor]:
    """The outputs that use a tap, and the input that each multiplies by it."""
    shift, every = tap * axis.dilation - axis.padding, torch.arange(axis.length, device=device)
    if not transposed:
        return slice(None), every * axis.stride + shift
    outputs = slice(shift % axis.stride, None, axis.stride)
    return outputs, (every[outputs] - shift) // axis.stride
