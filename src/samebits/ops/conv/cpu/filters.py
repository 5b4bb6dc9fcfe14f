"""Launches the CPU's gradient of a convolution's weight: the sums of each segment, and then their total."""

from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.sizes import blocks
from samebits.ops.conv.geometry import GRADIENT_CHAIN, Geometry
from samebits.ops.conv.reference import filters as reference

_CONSTANTS = "POSITIONS", "DEPTH", "MOST"
_by_products = CpuKernel(__file__, "by_products", _CONSTANTS)
_by_lanes = CpuKernel(__file__, "by_lanes", _CONSTANTS)
_add_segments = CpuKernel(__file__, "add_segments", ["PLACES"])

# A panel of DEPTH lines and the gradients of 64 outputs stay in the first cache, and a program's sums in the second.
_DEPTH, _MOST_OUTPUTS, _MOST_SUMS, _LANE_BYTES = 48, 256, 1 << 17, 160 << 10
_ENOUGH_PROGRAMS, _PLACES = 32, 16


@cpu_kernel_for(reference.filter_gradient)
def filter_gradient(out: Tensor, x: Tensor, grad: Tensor, geometry: Geometry) -> None:
    groups, width, channels, taps = geometry.groups, geometry.width, geometry.channels, geometry.taps
    rows, length = x.size(0) * geometry.positions, geometry.segment_length(x.size(0), x.dtype)
    segments, grad = blocks(rows, length), grad.flatten(2)
    if x.size(1) <= 4 and x.stride(1) == 1:
        # An image's few channels are gathered more quickly from planes.
        x = x.contiguous()
    sums = x.new_empty(segments, groups, channels * taps, width, dtype=accumulator(x.dtype))
    if geometry.in_lanes(x.dtype):
        kernel, most = _by_lanes, _LANE_BYTES // (GRADIENT_CHAIN * sums.element_size())
        step = min(max(most // taps // 16 * 16, 16), _DEPTH)
        other_step = blocks(taps, blocks(taps, most // step))
        programs = width * blocks(groups * channels, step) * blocks(taps, other_step)
    else:
        kernel, most = _by_products, _MOST_OUTPUTS
        other_step = min(blocks(width, 64 * blocks(width, most)) * 64, width)
        step = blocks(_MOST_SUMS, other_step * taps * _DEPTH) * _DEPTH
        if segments * groups * blocks(width, other_step) * blocks(channels, step) < _ENOUGH_PROGRAMS:
            step = min(step, blocks(4, taps) * _DEPTH)
        programs = groups * blocks(channels, step) * blocks(width, other_step)
    kernel(
        segments * programs, sums, x, grad, rows, length, geometry.gradient_chain(x.size(0)),
        groups, width, channels, step, other_step,
        *reference.strides_in_filter(out, geometry), _extent(grad), *grad.stride(),
        _extent(x), *x.stride()[:2], *[0] * (5 - x.dim()), *x.stride()[2:], *geometry.numbers(),
        GRADIENT_CHAIN, _DEPTH, most,
    )  # fmt: skip
    _add_segments(
        groups * blocks(channels * taps, _PLACES), out, sums, segments, groups, channels * taps, width, _PLACES
    )


def _extent(x: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
