"""Where a deformable convolution reads, and the gradients of its offsets and mask. See `reference.deform`."""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import store_rounded, widen
from samebits.ops._core.kernels.launch import Kernel, blocks
from samebits.ops.sampling.kernels.interpolation import BLOCK, WARPS, correlate, floor, in_reach, point_and_lane, within
from samebits.ops.sampling.kernels.splat import new_points, store_cell
from samebits.ops.sampling.reference import deform as reference
from samebits.ops.sampling.reference.deform import Window
from samebits.ops.sampling.reference.interpolation import lanes_for
from samebits.ops.sampling.reference.splat import Points, slot_count


@triton.jit
def _point(
    offset: tl.tensor, e: tl.tensor, live: tl.tensor, groups: tl.tensor, outputs: tl.tuple, taps: tl.tuple,
    stride: tl.tuple, padding: tl.tuple, dilation: tl.tuple,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tuple, tl.tuple]:  # fmt: skip
    """A point's image and group, its place in the mask and that of its y offset, its corner, and how far past it is."""
    area, pixels = taps[0] * taps[1], outputs[0] * outputs[1]
    shared = e // groups
    pixel = shared // area
    n = pixel // pixels
    group, tap, pixel = e - shared * groups, shared - pixel * area, pixel - n * pixels
    pixel_y, tap_y = pixel // outputs[0], tap // taps[0]
    at, tap_at = (pixel - pixel_y * outputs[0], pixel_y), (tap - tap_y * taps[0], tap_y)
    plane = ((n * groups + group) * area + tap) * pixels
    corner, fractions = (), ()
    for axis in tl.static_range(2):
        moved = widen(tl.load(offset + 2 * plane + (1 - axis) * pixels + pixel, live, other=0))
        place = moved + (at[axis] * stride[axis] - padding[axis] + tap_at[axis] * dilation[axis]).to(moved.dtype)
        low = floor(place)
        corner += (in_reach(low).to(tl.int64),)
        fractions += (tl.where(low == place, 0.0, place - low),)
    return n, group, plane + pixel, 2 * plane + pixel, corner, fractions


@Kernel
def _locate_taps(
    cells: tl.tensor, fractions: tl.tensor, scales: tl.tensor, offset: tl.tensor, mask: tl.tensor,
    count: tl.int64, slots: tl.int64, height: tl.int64, width: tl.int64, rows: tl.int64, columns: tl.int64,
    taps_y: tl.int64, taps_x: tl.int64, stride_y: tl.int64, stride_x: tl.int64,
    padding_y: tl.int64, padding_x: tl.int64, dilation_y: tl.int64, dilation_x: tl.int64, groups: tl.int64,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    e = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live, size = e < count, (width, height)
    n, group, in_mask, _, corner, past = _point(
        offset, e, live, groups, (columns, rows), (taps_x, taps_y),
        (stride_x, stride_y), (padding_x, padding_y), (dilation_x, dilation_y),
    )  # fmt: skip
    store_cell(cells + e, live, n * groups + group, corner, within(corner, -1, size), size, slots)
    tl.store(fractions + e, past[0], live)
    tl.store(fractions + count + e, past[1], live)
    if mask is not None:
        tl.store(scales + e, widen(tl.load(mask + in_mask, live)), live)


def _geometry(offset: Tensor, size: Sequence[int], window: Window) -> tuple[int, ...]:
    return *size, *offset.shape[2:], *window.taps, *window.stride, *window.padding, *window.dilation, window.groups


@kernel_for(reference.locate)
def locate(offset: Tensor, mask: Tensor | None, size: Sequence[int], window: Window) -> Points:
    """Both tensors are contiguous."""
    count, slots = offset.numel() // 2, slot_count(offset.size(0) * window.groups, size)
    found = new_points(offset, count, slots, 2, mask is not None)
    _locate_taps(
        blocks(count, BLOCK), WARPS, *found, offset, mask, count, slots, *_geometry(offset, size, window), BLOCK
    )
    return found


@Kernel
def _resample(
    for_offset: tl.tensor, for_mask: tl.tensor, grad: tl.tensor, image: tl.tensor, offset: tl.tensor, mask: tl.tensor,
    count: tl.int64, channels: tl.int64, height: tl.int64, width: tl.int64, rows: tl.int64, columns: tl.int64,
    taps_y: tl.int64, taps_x: tl.int64, stride_y: tl.int64, stride_x: tl.int64,
    padding_y: tl.int64, padding_x: tl.int64, dilation_y: tl.int64, dilation_x: tl.int64, groups: tl.int64,
    BLOCK: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    e, lane = point_and_lane(BLOCK, LANES, True)
    live, pitch = e < count, groups * channels
    n, group, in_mask, in_offset, corner, past = _point(
        offset, e, live, groups, (columns, rows), (taps_x, taps_y),
        (stride_x, stride_y), (padding_x, padding_y), (dilation_x, dilation_y),
    )  # fmt: skip
    one = tl.full((BLOCK,), 1, past[0].dtype)
    scale = one if mask is None else widen(tl.load(mask + in_mask, live))
    across, down, slope = (1 - past[0], past[0]), (1 - past[1], past[1]), (0 - one, one)
    totals = correlate(
        grad + e * channels, 1, image + n * (height * width * pitch) + group * channels, 1, (pitch, width * pitch),
        (width, height), channels, lane, live, ((corner[0], corner[0] + 1), (corner[1], corner[1] + 1)),
        ((across, slope), (slope, down), (across, down)), scale, LANES, True,
    )  # fmt: skip
    for axis in tl.static_range(2):
        store_rounded(for_offset + in_offset + axis * rows * columns, totals[axis] * scale, live & (lane == 0))
    if mask is not None:
        store_rounded(for_mask + in_mask, totals[2], live & (lane == 0))


@kernel_for(reference.resample)
def resample(
    for_offset: Tensor, for_mask: Tensor | None, columns: Tensor, input: Tensor, offset: Tensor, mask: Tensor | None,
    window: Window,
) -> None:  # fmt: skip
    """`input` has its channels last in memory, and the rest are contiguous."""
    count, channels = offset.numel() // 2, input.size(1) // window.groups
    lanes = lanes_for(channels)
    _resample(
        blocks(count, BLOCK // lanes), WARPS, for_offset, for_mask, columns, input, offset, mask,
        count, channels, *_geometry(offset, input.shape[2:], window), BLOCK, lanes,
    )  # fmt: skip
