"""Launches the CPU's convolutions. Both kernels give the reference's bits, so strides may choose between them."""

import torch
from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.sizes import blocks
from samebits.ops.conv.geometry import CHAIN, Geometry
from samebits.ops.conv.reference import convolution as reference

_copy_filters = CpuKernel(__file__, "copy_filters")
_by_channels = CpuKernel(__file__, "by_channels", ["TRANSPOSED"])
_by_positions = CpuKernel(__file__, "by_positions", ["TRANSPOSED", "POSITIONS", "DEPTH", "MOST_OUTPUTS"])

# A panel of DEPTH lines stays in the first cache, and the totals of MOST_OUTPUTS channels in the second.
_LINE_BYTES, _DEPTH, _MOST_OUTPUTS, _MOST_IN_GROUPS = 256, 128, 336, 48
_ENOUGH_PROGRAMS, _FEWEST_OUTPUTS = 16, 96
_PROGRAM_ELEMENTS = 1 << 14


@cpu_kernel_for(reference.convolve)
def convolve(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, tf32: bool) -> None:
    filters, bias = geometry.filters(weight), None if bias is None else bias.contiguous()
    groups, width, channels, _ = filters.shape
    rows, phases = x.size(0) * geometry.positions_in_phase, geometry.phases
    strides = *[0] * (5 - x.dim()), *x.stride()[2:]
    if width == channels == out.stride(1) == x.stride(1) == 1:
        step, by_tap = blocks(_PROGRAM_ELEMENTS, groups), _channels_last(filters.transpose(0, 2))
        return _by_channels(
            blocks(rows, step) * phases, out, x, by_tap, bias, rows, step, phases, groups, geometry.positions,
            x.stride(0), *strides, *geometry.numbers(), geometry.transposed,
        )  # fmt: skip

    if x.size(1) <= 4 and x.stride(1) == 1:
        # An image's few channels are gathered more quickly from planes.
        x = x.contiguous()
        strides = *[0] * (5 - x.dim()), *x.stride()[2:]
    positions = _LINE_BYTES // accumulator(x.dtype).itemsize
    down = blocks(rows, positions) * phases
    step = _outputs_at_once(geometry, down)
    across = blocks(groups * width, step) if step > width else groups * blocks(width, step)
    chain = 1 << 62 if geometry.is_one_chain(x.dtype) else CHAIN
    extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    _by_positions(
        down * across, out, x, _channels_last(filters), bias, rows, phases, groups, width, channels, step, chain,
        out.stride(0), out.stride(1), out.stride(-1), extent, x.stride(0), x.stride(1), *strides, *geometry.numbers(),
        geometry.transposed, positions, _DEPTH, _MOST_OUTPUTS,
    )  # fmt: skip


def _outputs_at_once(geometry: Geometry, programs: int) -> int:
    """Several small groups, or a part of a large one. Each part gathers the same inputs anew."""
    width = geometry.width
    if geometry.groups > 1 and (together := _MOST_IN_GROUPS // max(width, geometry.channels)) > 1:
        return together * width
    most = _MOST_OUTPUTS if programs * geometry.groups >= _ENOUGH_PROGRAMS else _FEWEST_OUTPUTS
    return min(blocks(width, 48 * blocks(width, most)) * 48, width)


def _channels_last(filters: Tensor) -> Tensor:
    """As [groups, width, taps, channels], in the type that the sums are in."""
    groups, width, channels, taps = filters.shape
    if filters.dtype in (torch.float32, torch.float64) and filters.transpose(2, 3).is_contiguous():
        return filters
    out = filters.new_empty(groups, width, taps, channels, dtype=accumulator(filters.dtype))
    outputs, step = groups * width, blocks(_PROGRAM_ELEMENTS, taps * channels)
    _copy_filters(blocks(outputs, step), out, filters, outputs, step, width, channels, taps, *filters.stride())
    return out
