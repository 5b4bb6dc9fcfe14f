"""Where boxes are sampled or pooled, to the bits of `reference.roi`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import accumulator_of, divide, widen
from samebits.ops._core.kernels.launch import Kernel, blocks, float_bits
from samebits.ops._core.kernels.terms import assert_in_range
from samebits.ops._core.reference.order import accumulator
from samebits.ops.sampling.kernels.interpolation import floor
from samebits.ops.sampling.kernels.splat import new_points, store_cell
from samebits.ops.sampling.reference import roi as reference
from samebits.ops.sampling.reference.roi import NEARBY_SAMPLES, Alignment
from samebits.ops.sampling.reference.splat import Points, slot_count

BLOCK = 256
WARPS = 8


@triton.jit
def _divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = tl.broadcast(a, b.to(a.dtype))
    return divide(a, b)


@triton.jit
def _rounded(x: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return x.to(tl.float16).to(tl.float32) if HALF else x


@triton.jit
def _edge(x: tl.tensor, scale: tl.tensor, shift: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    if HALF:
        x = _rounded(_rounded(x * _rounded(scale, True), True) - shift, True)
    else:
        x = (x.to(tl.float64) * scale.to(tl.float64) - shift.to(tl.float64)).to(x.dtype)
    return x


@triton.jit
def _extent(
    first: tl.tensor, last: tl.tensor, scale: tl.tensor, aligned: tl.tensor, bins: tl.tensor, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    shift = aligned.to(first.dtype) * 0.5
    start = _edge(first, scale, shift, HALF)
    length = _rounded(_edge(last, scale, shift, HALF) - start, HALF)
    return start, _rounded(_divide(tl.where((aligned != 0) | (length > 1), length, 1.0), bins), HALF)


@triton.jit
def _bin(
    edges: tl.tensor, live: tl.tensor, at: tl.tensor, bins: tl.tensor, scale: tl.tensor, aligned: tl.tensor,
    ratio: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A bin's start, length and count of samples."""
    first, last = widen(tl.load(edges, live, other=0)), widen(tl.load(edges + 2, live, other=0))
    scale = accumulator_of(scale, edges)
    start, length = _extent(first, last, scale, aligned, bins, False)
    spanned = length
    if edges.dtype.element_ty == tl.float16:
        _, spanned = _extent(first, last, scale, aligned, bins, True)
    count = tl.where(ratio > 0, ratio.to(length.dtype), 0 - floor(0 - spanned))
    return start + at.to(length.dtype) * length, length, count


@triton.jit
def _sample(
    start: tl.tensor, length: tl.tensor, count: tl.tensor, i: tl.tensor, pixels: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    x, last = start + _divide((i + 0.5) * length, count), (pixels - 1).to(start.dtype)
    counts = (i < count) & ~((x < -1) | (x > pixels.to(x.dtype)))
    x = tl.where(x < 0, 0.0, tl.where(x > last, last, x))
    # The minimum is for an axis so long that its last pixel has no float32.
    low = tl.minimum(tl.where(x != x, 0.0, x).to(tl.int64), pixels - 1)
    return low, x - low.to(x.dtype), counts


@Kernel
def _locate_samples(
    cells: tl.tensor, fractions: tl.tensor, scales: tl.tensor, rois: tl.tensor,
    count: tl.int64, boxes: tl.int64, rows: tl.int64, columns: tl.int64,
    images: tl.int64, height: tl.int64, width: tl.int64, slots: tl.int64,
    share: tl.int64, scale: tl.int64, ratio: tl.int64, aligned: tl.int64,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    e = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live, line = e < count, e // columns
    sample = line // rows // boxes
    k = line // rows - sample * boxes
    start, length, samples = _bin(rois + k * 5 + 1, live, e - line * columns, columns, scale, aligned, ratio)
    x, past_x, x_counts = _sample(start, length, samples, (sample % ratio).to(start.dtype), width)
    start, length, samples = _bin(rois + k * 5 + 2, live, line % rows, rows, scale, aligned, ratio)
    y, past_y, y_counts = _sample(start, length, samples, (sample // ratio).to(start.dtype), height)
    n = widen(tl.load(rois + k * 5, live, other=0)).to(tl.int64)
    known = live & (n >= 0) & (n < images)
    assert_in_range(known, live)
    store_cell(cells + e, live, n, (x, y), x_counts & y_counts & known, (width, height), slots)
    tl.store(fractions + e, past_x, live)
    tl.store(fractions + count + e, past_y, live)
    tl.store(scales + e, accumulator_of(share, scales), live)


@kernel_for(reference.locate)
def locate(rois: Tensor, bins: Sequence[int], shape: Sequence[int], how: Alignment) -> Points:
    """`rois` is contiguous."""
    count, slots = how.ratio**2 * rois.size(0) * bins[0] * bins[1], slot_count(shape[0], shape[2:])
    found = new_points(rois, count, slots, 2, True)
    _locate_samples(
        blocks(count, BLOCK), WARPS, *found, rois, count, rois.size(0), *bins, shape[0], *shape[2:], slots,
        float_bits(1 / how.ratio**2), float_bits(how.scale), how.ratio, int(how.aligned), BLOCK,
    )  # fmt: skip
    return found


@Kernel
def _tabulate(
    table: tl.tensor, rois: tl.tensor,
    count: tl.int64, axis: tl.int64, bins: tl.int64, pixels: tl.int64, steps: tl.int64,
    scale: tl.int64, ratio: tl.int64, aligned: tl.int64,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    e = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live, line = e < count, e // pixels
    k, pixel = line // bins, e - line * pixels
    start, length, samples = _bin(rois + k * 5 + 1 + axis, live, line - k * bins, bins, scale, aligned, ratio)
    passed = _divide((pixel - 1).to(start.dtype) - start, _divide(length, samples))
    first, total = tl.where((ratio <= 0) & (passed > 1), floor(passed) - 1, 0.0), tl.zeros((BLOCK,), start.dtype)
    for step in range(steps):
        low, past, counts = _sample(start, length, samples, first + step, pixels)
        total += tl.where(counts & (low == pixel), 1 - past, tl.where(counts & (low + 1 == pixel), past, 0.0))
    tl.store(table + e, tl.where(samples > 0, _divide(total, samples), 0.0), live)


@kernel_for(reference.tabulate)
def tabulate(rois: Tensor, axis: int, bins: int, pixels: int, how: Alignment) -> Tensor:
    """`rois` is contiguous."""
    table = rois.new_empty(rois.size(0), bins, pixels, dtype=accumulator(rois.dtype))
    _tabulate(
        blocks(table.numel(), BLOCK), WARPS, table, rois, table.numel(), axis, bins, pixels,
        how.ratio if how.ratio > 0 else NEARBY_SAMPLES, float_bits(how.scale), how.ratio, int(how.aligned), BLOCK,
    )  # fmt: skip
    return table


@Kernel
def _mark(
    down: tl.tensor, across: tl.tensor, argmax: tl.tensor,
    each: tl.int64, rows: tl.int64, columns: tl.int64, height: tl.int64, width: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program serves a box. Threads that meet all store 1."""
    k, rows, columns, width = tl.program_id(0).to(tl.int64), rows.to(tl.int32), columns.to(tl.int32), width.to(tl.int32)
    for first in range(0, each.to(tl.int32), BLOCK):
        e = first + tl.arange(0, BLOCK)
        pixel = tl.load(argmax + k * each + e, e < each, other=-1)
        live = (pixel >= 0) & (pixel < height * width)
        tl.store(down + (k * rows + e // columns % rows) * height + pixel // width, 1, live)
        tl.store(across + (k * columns + e % columns) * width + pixel % width, 1, live)


@kernel_for(reference.mark)
def mark(argmax: Tensor, height: int, width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`argmax` is contiguous."""
    boxes, channels, rows, columns = argmax.shape
    down = argmax.new_zeros(boxes, rows, height, dtype=dtype)
    across = argmax.new_zeros(boxes, columns, width, dtype=dtype)
    _mark(boxes, WARPS, down, across, argmax, channels * rows * columns, rows, columns, height, width, 4 * BLOCK)
    return down, across


@triton.jit
def _nearest(edge: tl.tensor, live: tl.tensor, scale: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """A scaled edge's whole number in float64, with halves away from 0."""
    x = _rounded(widen(tl.load(edge, live, other=0)) * _rounded(accumulator_of(scale, edge), HALF), HALF)
    x = x.to(tl.float32).to(tl.float64)
    return tl.where(x < 0, 0 - floor(0.5 - x), floor(x + 0.5))


@Kernel
def _averages(
    table: tl.tensor, rois: tl.tensor, count: tl.int64, axis: tl.int64, bins: tl.int64, pixels: tl.int64,
    scale: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    HALF: tl.constexpr = rois.dtype.element_ty == tl.float16
    kind: tl.constexpr = table.dtype.element_ty
    e = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live, line = e < count, e // pixels
    edges, pixel = rois + line // bins * 5 + 1 + axis, (e - line * pixels).to(tl.float64)
    start = _nearest(edges, live, scale, HALF)
    extent = _nearest(edges + 2, live, scale, HALF) - start
    extent = _rounded(tl.where(extent < 1, 1.0, extent).to(kind), HALF)
    length, at = _rounded(_divide(extent, _rounded(bins.to(kind), HALF)), HALF), (line % bins).to(kind)
    first = start + floor(_rounded(_rounded(at, HALF) * length, HALF).to(tl.float64))
    end = start - floor(0 - _rounded(_rounded(at + 1, HALF) * length, HALF).to(tl.float64))
    inside = (pixel >= first) & (pixel < end)
    covered = tl.where(inside, tl.minimum(end, pixels.to(tl.float64)) - tl.maximum(first, 0), 1.0)
    tl.store(table + e, _divide(inside.to(kind), covered), live)


@kernel_for(reference.averages)
def averages(rois: Tensor, axis: int, bins: int, pixels: int, scale: float) -> Tensor:
    """`rois` is contiguous."""
    if rois.dtype == torch.bfloat16:  # which torchvision's forward pass doesn't take
        return reference.averages(rois, axis, bins, pixels, scale)
    table = rois.new_empty(rois.size(0), bins, pixels, dtype=accumulator(rois.dtype))
    sizes = table.numel(), axis, bins, pixels
    _averages(blocks(table.numel(), BLOCK), WARPS, table, rois, *sizes, float_bits(scale), BLOCK)
    return table
