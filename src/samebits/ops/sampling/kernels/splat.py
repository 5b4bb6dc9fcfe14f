"""Lays out the terms of a splat for `segment_reduce`. `reference.splat` states their order.

Only points are sorted, not their 4 or 8 corners. A corner is a fixed distance from its cell, so the sorted cells are
in order for every corner, and a term's position is a sum of counts of cells, one count for each corner.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import as_index
from samebits.ops._core.kernels.launch import Kernel, block_for, blocks, vector_for
from samebits.ops._core.kernels.sort import sort_keys
from samebits.ops._core.kernels.terms import count_below
from samebits.ops._core.reference.order import Segments, accumulator
from samebits.ops.sampling.reference import splat as reference
from samebits.ops.sampling.reference.splat import Points, Terms, cell_type, slot_count

BLOCK = 256
WARPS = 8
_TILE = 1024  # elements that a program transposes


def new_points(like: Tensor, count: int, slots: int, axes: int, scaled: bool) -> Points:
    dtype = accumulator(like.dtype)
    return Points(
        like.new_empty(count, dtype=cell_type(slots)),
        like.new_empty(axes, count, dtype=dtype) if axes else None,
        like.new_empty(count, dtype=dtype) if scaled else None,
    )


@triton.jit
def store_cell(
    pointer: tl.tensor, live: tl.tensor, image: tl.tensor, corner: tl.tuple, hits: tl.tensor, size: tl.tuple,
    slots: tl.tensor,
) -> None:  # fmt: skip
    """`reference.splat.number`, with the size given x first too."""
    for axis in tl.static_range(len(corner) - 1, -1, -1):
        image = image * (size[axis] + 1) + corner[axis] + 1
    tl.store(pointer, tl.where(hits, image, slots).to(pointer.dtype.element_ty), live)


@Kernel
def _spread(
    offsets: tl.tensor, source: tl.tensor, weights: tl.tensor,
    starts: tl.tensor, cells: tl.tensor, order: tl.tensor, fractions: tl.tensor, scales: tl.tensor,
    count: tl.int64, rows: tl.int64, slots: tl.int64, line: tl.int64, plane: tl.int64,
    AXES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    CORNERS: tl.constexpr = 1 << AXES
    first = tl.program_id(0).to(tl.int64) * BLOCK
    i = first + tl.arange(0, BLOCK)
    shifts = ()
    for k in tl.static_range(CORNERS):
        shifts += ((k & 1) + (k >> 1 & 1) * line + (k >> 2) * plane,)

    if first <= slots:
        before = tl.zeros((BLOCK,), offsets.dtype.element_ty)
        for k in tl.static_range(CORNERS):
            before += tl.load(starts + i - shifts[k], (i >= shifts[k]) & (i <= slots), other=0)
        tl.store(offsets + i, before, i <= slots)

    if first < count:
        cell = tl.load(cells + i, i < count, other=0).to(tl.int64)
        live = (i < count) & (cell < slots)
        point = tl.load(order + i, live, other=0).to(tl.int64)
        row = (point % rows).to(source.dtype.element_ty)
        shares: tl.tuple = ()
        for axis in tl.static_range(AXES):
            fraction = tl.load(fractions + axis * count + point, live)
            shares += (1 - fraction, fraction)
        if scales is not None:
            scale = tl.load(scales + point, live)
        for k in tl.static_range(CORNERS):
            kept, position = live & (cell + shifts[k] < slots), i
            for other in tl.static_range(CORNERS):
                if other != k:
                    # The cells whose other corner is an earlier pixel, or this pixel if that corner comes first.
                    bound = cell + (shifts[k] - shifts[other] + (1 if other < k else 0))
                    position += tl.load(starts + bound, kept & (bound >= 0), other=0)
            tl.store(source + position, row, kept)
            if AXES > 0:
                weight = shares[k & 1]
                for axis in tl.static_range(1, AXES):
                    weight *= shares[2 * axis + (k >> axis & 1)]
                if scales is not None:
                    weight *= scale
                tl.store(weights + position, weight, kept)
            elif scales is not None:
                tl.store(weights + position, scale, kept)


@kernel_for(reference.arrange)
def arrange(points: Points, rows: int, images: int, size: Sequence[int]) -> Terms:
    """The terms of `reference.splat.arrange`."""
    cells, fractions, scales = points
    count, slots, axes = cells.size(0), slot_count(images, size), 0 if fractions is None else fractions.size(0)
    cells, order = sort_keys(cells, slots)
    starts = count_below(cells, 0, slots + 1)
    terms, factor = count << axes, scales if fractions is None else fractions
    offsets = cells.new_empty(slots + 1, dtype=cell_type(terms))
    source = cells.new_empty(terms, dtype=torch.int32 if rows < 2**31 else torch.int64)
    weights = None if factor is None else factor.new_empty(1, terms)
    _spread(
        blocks(max(count, slots + 1), BLOCK), WARPS, offsets, source, weights, starts, cells, order, fractions, scales,
        count, rows, slots, slot_count(1, size[-1:]), slot_count(1, size[-2:]), axes, BLOCK,
    )  # fmt: skip
    return Terms(Segments(offsets, terms), source, weights)


@Kernel
def _transpose(
    planes: tl.tensor, rows: tl.tensor,
    count: tl.int64, pixels: tl.int64, vectors: tl.int64, height: tl.int64, width: tl.int64,
    planes_n: tl.int64, planes_c: tl.int64, planes_p: tl.int64,
    PADDED_AXES: tl.constexpr, WIDE: tl.constexpr, VECTOR: tl.constexpr, CHANNELS: tl.constexpr, PIXELS: tl.constexpr,
) -> None:  # fmt: skip
    """Planes to plain rows, or padded rows to planes."""
    channels = vectors * VECTOR
    across = tl.cdiv(channels, CHANNELS).to(tl.int32)
    left = (tl.program_id(0) % across).to(tl.int64) * CHANNELS
    top = as_index(tl.program_id(0) // across, WIDE) * PIXELS
    count, pixels = as_index(count, WIDE), as_index(pixels, WIDE)
    height, width = as_index(height, WIDE), as_index(width, WIDE)

    # This side is flat, which makes every release of Triton give neighbouring pixels to neighbouring threads.
    at = tl.arange(0, CHANNELS * PIXELS)
    c, q = left + at // PIXELS, top + at % PIXELS
    in_planes = planes + (q // pixels * planes_n + q % pixels * planes_p) + c * planes_c
    in_plane = (c < channels) & (q < count)

    c, q = left + tl.arange(0, CHANNELS)[:, None], top + tl.arange(0, PIXELS)[None, :]
    in_row = (c < channels) & (q < count)
    if PADDED_AXES == 0:
        tl.store(rows + q * channels + c, tl.reshape(tl.load(in_planes, in_plane), (CHANNELS, PIXELS)), in_row)
    else:
        line = q // width
        plane = line // height
        spare = q // pixels + 1 if PADDED_AXES == 3 else 0
        row = (line + plane + 1 + spare * (height + 1)) * (width + 1) + (q - line * width) + 1
        tl.store(in_planes, tl.reshape(tl.load(rows + row * channels + c, in_row), (CHANNELS * PIXELS,)), in_plane)


def _copy(planes: Tensor, rows: Tensor, size: Sequence[int]) -> None:
    images, channels, pixels = planes.shape
    vector, across = vector_for(rows, channels), block_for(channels, 32)
    height, width = size[-2:] or (1, 1)
    _transpose(
        blocks(channels, across) * blocks(images * pixels, _TILE // across), 4, planes, rows,
        images * pixels, pixels, channels // vector, height, width, *planes.stride(),
        len(size), rows.numel() // channels >= 2**30, vector, across, _TILE // across,
    )  # fmt: skip


@kernel_for(reference.to_rows)
def to_rows(rows: Tensor, planes: Tensor) -> None:
    _copy(planes, rows, ())


@kernel_for(reference.to_planes)
def to_planes(planes: Tensor, rows: Tensor, size: Sequence[int]) -> None:
    _copy(planes, rows, size)
