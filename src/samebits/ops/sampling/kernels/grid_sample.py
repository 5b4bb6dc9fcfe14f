"""Where grid_sample reads, its result, and the gradient of its grid, to the bits of `reference.grid_sample`."""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import store_rounded, widen
from samebits.ops._core.kernels.launch import Kernel, blocks
from samebits.ops.sampling.kernels.interpolation import (
    BLOCK,
    WARPS,
    blend_taps,
    correlate,
    floor,
    in_reach,
    point_and_lane,
    within,
)
from samebits.ops.sampling.kernels.splat import new_points, store_cell
from samebits.ops.sampling.reference import grid_sample as reference
from samebits.ops.sampling.reference.grid_sample import Sampling
from samebits.ops.sampling.reference.interpolation import lanes_for
from samebits.ops.sampling.reference.splat import Points, slot_count

# The channels that share the work of finding a point's taps.
CHANNELS = 8


@triton.jit
def _in_pixels(value: tl.tensor, length: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    x = value + 1
    if ALIGN:
        x = x * 0.5 * (length - 1).to(x.dtype)
    elif x.dtype == tl.float64:
        high = (x.to(tl.int64, bitcast=True) >> 27 << 27).to(tl.float64, bitcast=True)
        x = (high * length.to(x.dtype) - 1 + tl.where(high == x, 0.0, x - high) * length.to(x.dtype)) * 0.5
    else:
        x = (x.to(tl.float64) * length.to(tl.float64) - 1).to(x.dtype) * 0.5
    return x


@triton.jit
def _padded(x: tl.tensor, length: tl.tensor, PADDING: tl.constexpr, ALIGN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    rate = tl.full(x.shape, 1, x.dtype)
    if PADDING == "reflection":
        LOW: tl.constexpr = 0.0 if ALIGN else -0.5
        span = length - 1 if ALIGN else length
        x -= LOW
        distance = tl.where(x < 0, 0 - x, x).to(tl.float64)
        turns = tl.floor(distance / tl.maximum(span, 1).to(tl.float64))
        rest, odd = (distance - turns * span.to(tl.float64)).to(x.dtype), tl.floor(turns * 0.5) * 2 != turns
        rate = tl.where((x < 0) != odd, 0 - rate, rate)
        x = tl.where(span > 0, tl.where(odd, span.to(x.dtype) - rest, rest) + LOW, 0.0)
    if PADDING != "zeros":
        last = (length - 1).to(x.dtype)
        rate *= tl.where((x <= 0) | (x >= last), 0.0, 1.0)
        x = tl.where(x <= 0, 0.0, tl.where(x >= last, last, x))
    return x, rate


@triton.jit
def _axis(
    value: tl.tensor, length: tl.tensor, MODE: tl.constexpr, PADDING: tl.constexpr, ALIGN: tl.constexpr
) -> tuple[tl.tuple, tl.tuple, tl.tuple, tl.tensor]:
    """The taps, their weights, the weights' slopes, and the rate at which the place in pixels moves."""
    x = _in_pixels(value, length, ALIGN)
    rate = (length - 1 if ALIGN else length).to(x.dtype) * 0.5
    if MODE == "cubic":
        low, taps = floor(x), ()
        for step in tl.static_range(-1, 3):
            place, _ = _padded(low + step, length, PADDING, ALIGN)
            if PADDING != "zeros":
                place = tl.where(place != place, 0.0, place)
            taps += (in_reach(place).to(tl.int64),)
        b = x - low
        a, c, d = b + 1, 1 - b, 2 - b
        weights = (
            ((a * -0.75 + 3.75) * a - 6) * a + 3,
            (b * 1.25 - 2.25) * b * b + 1,
            (c * 1.25 - 2.25) * c * c + 1,
            ((d * -0.75 + 3.75) * d - 6) * d + 3,
        )
        slopes = ((a * -2.25 + 7.5) * a - 6, (b * 3.75 - 4.5) * b, (c * -3.75 + 4.5) * c, (d * 2.25 - 7.5) * d + 6)
    else:
        x, turned = _padded(x, length, PADDING, ALIGN)
        x = in_reach(x)
        low = floor(x)
        tap, past = low.to(tl.int64), x - low
        if MODE == "nearest":
            tap += ((past > 0.5) | ((past == 0.5) & (tap & 1 == 1))).to(tl.int64)
        one = tl.full(x.shape, 1, x.dtype)
        taps, weights, slopes, rate = (tap, tap + 1), (1 - past, past), (0 - one, one), rate * turned
    return taps, weights, slopes, rate


@Kernel
def _locate_grid(
    cells: tl.tensor, fractions: tl.tensor, scales: tl.tensor, grid: tl.tensor,
    count: tl.int64, points: tl.int64, slots: tl.int64, depth: tl.int64, height: tl.int64, width: tl.int64,
    grid_n: tl.int64, grid_p: tl.int64, grid_a: tl.int64,
    AXES: tl.constexpr, MODE: tl.constexpr, PADDING: tl.constexpr, ALIGN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    e = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    n, live, size = e // points, e < count, (width, height, depth)
    grid += n * grid_n + (e - n * points) * grid_p
    axes: tl.tuple = ()
    corner = ()
    for axis in tl.static_range(AXES):
        axes += (_axis(widen(tl.load(grid + axis * grid_a, live, other=0)), size[axis], MODE, PADDING, ALIGN),)
        corner += (axes[axis][0][0],)
    if MODE == "cubic":
        across, down = axes[0], axes[1]
        for tap in tl.static_range(16 if AXES == 2 else 64):
            corner = (across[0][tap % 4], down[0][tap // 4 % 4])
            scale = across[1][tap % 4] * down[1][tap // 4 % 4]
            if AXES == 3:
                corner += (axes[2][0][tap // 16],)
                scale *= axes[2][1][tap // 16]
            store_cell(cells + tap * count + e, live, n, corner, within(corner, 0, size), size, slots)
            tl.store(scales + tap * count + e, scale, live)
    else:
        store_cell(cells + e, live, n, corner, within(corner, -1 if MODE == "linear" else 0, size), size, slots)
        if MODE == "linear":
            for axis in tl.static_range(AXES):
                tl.store(fractions + axis * count + e, axes[axis][1][1], live)


@kernel_for(reference.locate)
def locate(grid: Tensor, size: Sequence[int], how: Sampling) -> Points:
    images, points, axes = grid.shape
    count, slots, cubic = images * points, slot_count(images, size), how.mode == "cubic"
    found = new_points(grid, count * (4**axes if cubic else 1), slots, axes if how.mode == "linear" else 0, cubic)
    _locate_grid(
        blocks(count, BLOCK), WARPS, *found, grid, count, points, slots, *(1, *size)[-3:], *grid.stride(),
        axes, *how, BLOCK,
    )  # fmt: skip
    return found


@Kernel
def _grid_gradient(
    out: tl.tensor, grad: tl.tensor, image: tl.tensor, grid: tl.tensor,
    count: tl.int64, points: tl.int64, channels: tl.int64, depth: tl.int64, height: tl.int64, width: tl.int64,
    grad_n: tl.int64, grad_c: tl.int64, grad_p: tl.int64, grid_n: tl.int64, grid_p: tl.int64, grid_a: tl.int64,
    image_n: tl.int64, image_c: tl.int64, image_z: tl.int64, image_y: tl.int64, image_x: tl.int64,
    AXES: tl.constexpr, MODE: tl.constexpr, PADDING: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK: tl.constexpr, LANES: tl.constexpr, ADJACENT: tl.constexpr,
) -> None:  # fmt: skip
    e, lane = point_and_lane(BLOCK, LANES, ADJACENT)
    n, live, size = e // points, e < count, (width, height, depth)
    p = e - n * points
    grid += n * grid_n + p * grid_p
    axes, taps, corner, filters = (), (), (), ()
    for axis in tl.static_range(AXES):
        axes += (_axis(widen(tl.load(grid + axis * grid_a, live, other=0)), size[axis], MODE, PADDING, ALIGN),)
        taps += (axes[axis][0],)
        corner += (taps[axis][0],)
    for moved in tl.static_range(AXES):
        factors = ()
        for axis in tl.static_range(AXES):
            factors += (axes[axis][2 if axis == moved else 1],)
        filters += (factors,)
    reads = live & within(corner, -1, size) if MODE == "linear" else live
    totals = correlate(
        grad + n * grad_n + p * grad_p, grad_c, image + n * image_n, image_c, (image_x, image_y, image_z), size,
        channels, lane, reads, taps, filters, None, LANES, ADJACENT,
    )  # fmt: skip
    for axis in tl.static_range(AXES):
        store_rounded(out + e * AXES + axis, totals[axis] * axes[axis][3], live & (lane == 0))


@kernel_for(reference.grid_gradient)
def grid_gradient(out: Tensor, grad: Tensor, input: Tensor, grid: Tensor, how: Sampling) -> None:
    """`out` is contiguous."""
    (images, points, axes), channels = grid.shape, input.size(1)
    lanes, strides = lanes_for(channels), input.stride()
    _grid_gradient(
        blocks(images * points, BLOCK // lanes), WARPS, out, grad, input, grid,
        images * points, points, channels, *(1, *input.shape[2:])[-3:], *grad.stride(), *grid.stride(),
        *strides[:2], *(0, *strides[2:])[-3:], axes, *how, BLOCK, lanes, lanes > 1 and strides[1] == 1,
    )  # fmt: skip


@Kernel
def _sample(
    out: tl.tensor, image: tl.tensor, grid: tl.tensor,
    count: tl.int64, points: tl.int64, channels: tl.int64, depth: tl.int64, height: tl.int64, width: tl.int64,
    grid_n: tl.int64, grid_p: tl.int64, grid_a: tl.int64,
    image_n: tl.int64, image_c: tl.int64, image_z: tl.int64, image_y: tl.int64, image_x: tl.int64,
    AXES: tl.constexpr, MODE: tl.constexpr, PADDING: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    program, down = tl.program_id(0).to(tl.int64), tl.cdiv(count, BLOCK)
    e, first = program % down * BLOCK + tl.arange(0, BLOCK), program // down * CHANNELS
    n, live, size, strides = e // points, e < count, (width, height, depth), (image_x, image_y, image_z)
    p = e - n * points
    grid += n * grid_n + p * grid_p
    taps, weights = (), ()
    for axis in tl.static_range(AXES):
        found = _axis(widen(tl.load(grid + axis * grid_a, live, other=0)), size[axis], MODE, PADDING, ALIGN)
        taps += (found[0],)
        weights += (found[1],)
    pointers, masks = (image + n * image_n,), (live,)
    for axis in tl.static_range(AXES - 1, -1, -1):
        more_pointers, more_masks = (), ()
        for at in tl.static_range(len(pointers)):
            for tap in tl.static_range(1 if MODE == "nearest" else len(taps[axis])):
                more_pointers += (pointers[at] + taps[axis][tap] * strides[axis],)
                more_masks += (masks[at] & (taps[axis][tap] >= 0) & (taps[axis][tap] < size[axis]),)
        pointers, masks = more_pointers, more_masks
    for c in range(first, tl.minimum(first + CHANNELS, channels)):
        values: tl.tuple = ()
        for at in tl.static_range(len(pointers)):
            values += (widen(tl.load(pointers[at] + c * image_c, masks[at], other=0)),)
        value = values[0] if MODE == "nearest" else blend_taps(values, weights)
        store_rounded(out + (n * channels + c) * points + p, value, live)


@kernel_for(reference.sample)
def sample(out: Tensor, input: Tensor, grid: Tensor, how: Sampling) -> None:
    (images, points, axes), channels, strides = grid.shape, input.size(1), input.stride()
    _sample(
        blocks(images * points, BLOCK) * blocks(channels, CHANNELS), WARPS, out, input, grid,
        images * points, points, channels, *(1, *input.shape[2:])[-3:], *grid.stride(),
        *strides[:2], *(0, *strides[2:])[-3:], axes, *how, BLOCK, CHANNELS,
    )  # fmt: skip
