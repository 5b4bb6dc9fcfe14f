"""Convolutions of one to three dimensions, grouped, dilated or transposed."""

from collections import Counter
from itertools import product

import torch
from torch import Tensor

from samebits.ops._core.reference.elementary import multiply_add
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.sizes import blocks
from samebits.ops.conv.geometry import CHAIN, Axis, Geometry


def convolve(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, tf32: bool) -> None:
    """Each element of `out` adds its terms by tap and within a tap by channel, and then its bias.

    Terms form chains of multiply-adds, cut as `geometry.CHAIN` says, whose totals are added in order. They are fused
    and in float32, but for float64, whose products are rounded. Padding is multiplied like any zero, and a total of
    zero is positive. Where tensor cores serve, which `tf32` allows for float32, they round in their own way.
    """
    dtype, groups, spread = accumulator(x.dtype), geometry.groups, (1,) * len(geometry.axes)
    filters = geometry.filters(weight).to(dtype)
    total = x.new_zeros(x.size(0), groups, geometry.width, *out.shape[2:], dtype=dtype)
    chain, restarts = torch.zeros_like(total), not geometry.is_one_chain(x.dtype)
    taps_so_far: Counter[tuple[int, ...]] = Counter()  # in each phase
    for tap, place in enumerate(product(*(range(axis.taps) for axis in geometry.axes))):
        window, totals, chains, phase = x.unflatten(1, (groups, 1, -1)), total, chain, []
        for dim, (axis, at) in enumerate(zip(geometry.axes, place, strict=True), -len(place)):
            outputs, inputs = _pairs(axis, at, geometry.transposed, x.device)
            outside = ((inputs < 0) | (inputs >= axis.size)).view(-1, *(1,) * (-1 - dim))
            window = window.index_select(dim, inputs.clamp(0, axis.size - 1)).masked_fill_(outside, 0)
            totals, chains = (each.movedim(dim, 0)[outputs].movedim(0, dim) for each in (totals, chains))
            phase.append(outputs.start)
        first = taps_so_far[tuple(phase)] * blocks(geometry.channels, 4) * 4
        taps_so_far[tuple(phase)] += 1
        terms = zip(window.to(dtype).unbind(3), filters[..., tap].unbind(2), strict=True)
        for at, (inputs, factors) in enumerate(terms, first):
            if restarts and at % CHAIN == 0:
                totals += chains
                chains.zero_()
            chains.copy_(multiply_add(inputs, factors.view(*factors.shape, *spread), chains))
    total = (total + chain).flatten(1, 2)
    out.copy_(total if bias is None else total + bias.to(dtype).view(-1, *spread))


def _pairs(axis: Axis, tap: int, transposed: bool, device: torch.device) -> tuple[slice, Tensor]:
    """The outputs that use a tap, and the input that each multiplies by it."""
    shift, every = tap * axis.dilation - axis.padding, torch.arange(axis.length, device=device)
    if not transposed:
        return slice(None), every * axis.stride + shift
    outputs = slice(shift % axis.stride, None, axis.stride)
    return outputs, (every[outputs] - shift) // axis.stride
