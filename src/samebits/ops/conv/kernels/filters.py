"""The gradient of a convolution's weight, with the bits of `reference.filters`. A row is a position of a sample.

One launch makes `sums`, which is [segments, groups, places, width], and a second adds the segments. A place is
`channel * per_channel + tap * per_tap`.
"""

from __future__ import annotations

import torch
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import add_pairs, as_index, store_rounded, widen
from samebits.ops._core.kernels.launch import DotKernel, Kernel, block_for, blocks
from samebits.ops._core.reference.order import accumulator
from samebits.ops.conv.geometry import GRADIENT_CHAIN, Geometry
from samebits.ops.conv.kernels import implicit
from samebits.ops.conv.kernels.convolution import NARROW
from samebits.ops.conv.kernels.implicit import Tile
from samebits.ops.conv.kernels.packing import pack
from samebits.ops.conv.kernels.windows import first_pixel, locate, quotient, reach
from samebits.ops.conv.reference import filters as reference

# By the outputs that a program covers. They change the speed, never the bits. Larger ones spill registers.
TILES = {64: Tile(4, 64, 64, 16, 3), 32: Tile(4, 64, 32, 16, 3), 16: Tile(4, 64, 16, 32, 3)}
LANE_WARPS, LANE_COLUMNS = 4, 32
SUM_WARPS, SUM_BLOCK, SUM_UNROLL = 4, 256, 8


@DotKernel
def _filter_products(
    sums: tl.tensor, x: tl.tensor, grad: tl.tensor,
    first: tl.int64, end: tl.int64, length: tl.int64, segment: tl.int64, groups: tl.int64, taps: tl.int64,
    channels: tl.int64, width: tl.int64, per_channel: tl.int64, per_tap: tl.int64,
    a0: tl.int64, a1: tl.int64, a2: tl.int64, a3: tl.int64, a4: tl.int64, a5: tl.int64,
    b0: tl.int64, b1: tl.int64, b2: tl.int64, b3: tl.int64, b4: tl.int64, b5: tl.int64,
    c0: tl.int64, c1: tl.int64, c2: tl.int64, c3: tl.int64, c4: tl.int64, c5: tl.int64,
    RANK: tl.constexpr, WIDE: tl.constexpr, CHAIN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """For the rows from `first` to `end`, whose segments count from `segment`.

    `x` and `grad` are float32, as [pixels, groups, channels], with the channels padded to vectors of 4.
    """
    first, end, length = as_index(first, WIDE), as_index(end, WIDE), as_index(length, WIDE)
    groups, taps = as_index(groups, WIDE), as_index(taps, WIDE)
    channels, width = as_index(channels, WIDE), as_index(width, WIDE)
    vectors, padded = tl.cdiv(channels, 4), tl.cdiv(width, 4) * 4
    # Neighbouring programs read the same rows.
    program, across, down = as_index(tl.program_id(0), WIDE), tl.cdiv(width, COLUMNS), tl.cdiv(taps * vectors * 4, ROWS)
    column = program % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    k, part = tl.arange(0, ROWS), program // across // down
    vector, lane = (program // across % down * (ROWS // 4) + k // 4)[:, None], (k % 4)[:, None]
    tap = quotient(vector, vectors)
    vector -= tap * vectors
    group, start = part % groups, first + part // groups * length
    end = tl.minimum(start + length, end)
    numbers = (a0, a1, a2, a3, a4, a5, b0, b1, b2, b3, b4, b5, c0, c1, c2, c3, c4, c5)

    chain, total = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in tl.range(0, end - start, STEP, num_stages=STAGES):
        if done % CHAIN == 0:
            total += chain
            chain = tl.zeros((ROWS, COLUMNS), tl.float32)
        row = start + done + tl.arange(0, STEP)[None, :]
        sample, _, _, walks, starts = locate(row, group * 0, numbers, RANK, False, WIDE)
        distance, _, inside = reach(walks, starts, tap, (row < end) & (tap < taps), 0, RANK)
        pixel = first_pixel(walks, starts, sample, RANK) + distance
        a = tl.load(x + (((pixel * groups + group) * vectors + vector) * 4 + lane), inside, other=0)
        line = start + done + tl.arange(0, STEP)[:, None]
        b = tl.load(grad + ((line * groups + group) * padded + column), (line < end) & (column < padded), other=0)
        chain = tl.dot(a, b, chain, input_precision="ieee")

    channel = vector * 4 + lane
    place = (segment * groups + part) * taps * channels + channel * per_channel + tap * per_tap
    tl.store(sums + place * width + column, total + chain, (tap < taps) & (channel < channels) & (column < width))


@Kernel
def _filter_lanes(
    sums: tl.tensor, x: tl.tensor, grad: tl.tensor,
    rows: tl.int64, length: tl.int64, groups: tl.int64, taps: tl.int64,
    channels: tl.int64, width: tl.int64, per_channel: tl.int64, per_tap: tl.int64,
    pixels: tl.int64, positions: tl.int64,
    a0: tl.int64, a1: tl.int64, a2: tl.int64, a3: tl.int64, a4: tl.int64, a5: tl.int64,
    b0: tl.int64, b1: tl.int64, b2: tl.int64, b3: tl.int64, b4: tl.int64, b5: tl.int64,
    c0: tl.int64, c1: tl.int64, c2: tl.int64, c3: tl.int64, c4: tl.int64, c5: tl.int64,
    RANK: tl.constexpr, WIDE: tl.constexpr, CHANNELS_LAST: tl.constexpr, LANES: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """For one segment, one tap, one output of each group, and COLUMNS of all the channels. Both operands are dense."""
    rows, length, groups = as_index(rows, WIDE), as_index(length, WIDE), as_index(groups, WIDE)
    taps, channels, width = as_index(taps, WIDE), as_index(channels, WIDE), as_index(width, WIDE)
    pixels, positions, inputs = as_index(pixels, WIDE), as_index(positions, WIDE), groups * channels
    program, down = as_index(tl.program_id(0), WIDE), tl.cdiv(inputs, COLUMNS)
    tap, output, block = program % taps, program // taps % width, program // taps // width
    source, segment = block % down * COLUMNS + tl.arange(0, COLUMNS)[:, None], block // down
    group = quotient(source, channels)
    start = segment * length
    end = tl.minimum(start + length, rows)
    numbers = (a0, a1, a2, a3, a4, a5, b0, b1, b2, b3, b4, b5, c0, c1, c2, c3, c4, c5)

    lanes = tl.zeros((COLUMNS, LANES), sums.dtype.element_ty)
    for done in range(0, end - start, LANES):
        row = start + done + tl.arange(0, LANES)[None, :]
        sample, position, _, walks, starts = locate(row, tap * 0, numbers, RANK, False, WIDE)
        distance, _, inside = reach(walks, starts, tap, row < end, 0, RANK)
        if CHANNELS_LAST:
            left = (first_pixel(walks, starts, sample, RANK) + distance) * inputs + source
            right = (row * groups + group) * width + output
        else:
            left = first_pixel(walks, starts, sample * inputs, RANK) + distance + source * pixels
            right = ((sample * groups + group) * width + output) * positions + position
        a = tl.load(x + left, inside & (source < inputs), other=0)
        b = tl.load(grad + right, (row < end) & (source < inputs), other=0)
        if a.dtype == tl.float64:
            lanes += a * b
        else:
            lanes = tl.fma(widen(a), widen(b), lanes)

    place = (segment * groups + group).to(tl.int64) * taps * channels
    place += (source - group * channels) * per_channel + tap * per_tap
    tl.store(sums + place * width + output, add_pairs(lanes, COLUMNS, LANES), source < inputs)


@Kernel
def _add_segments(
    out: tl.tensor, sums: tl.tensor, segments: tl.int64, count: tl.int64, places: tl.int64, width: tl.int64,
    WIDE: tl.constexpr, BLOCK: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """`out` is [groups, width, places]. Adding +0 changes nothing, since no total is -0."""
    at = as_index(tl.program_id(0), WIDE) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float64)
    for first in range(0, segments, UNROLL):
        terms = ()
        for u in tl.static_range(UNROLL):
            terms += (tl.load(sums + (first + u) * count + at, (at < count) & (first + u < segments), other=0),)
        for u in tl.static_range(UNROLL):
            total += terms[u].to(tl.float64)
    places, width = as_index(places, WIDE), as_index(width, WIDE)
    line = quotient(at, width)
    group = quotient(line, places)
    target = (group * width + at - line * width) * places + line - group * places
    store_rounded(out + target, total.to(sums.dtype.element_ty), at < count)


@kernel_for(reference.filter_gradient)
def filter_gradient(out: Tensor, x: Tensor, grad: Tensor, geometry: Geometry) -> None:
    groups, width, places = geometry.groups, geometry.width, geometry.channels * geometry.taps
    length = geometry.segment_length(x.size(0), x.dtype)
    segments = blocks(x.size(0) * geometry.positions, length)
    sums = x.new_empty(segments, groups, places, width, dtype=accumulator(x.dtype))
    wide = max(x.numel(), grad.numel(), out.numel(), *geometry.numbers()) >= NARROW
    add = _in_lanes if geometry.in_lanes(x.dtype) else _by_products
    add(sums, x, grad, geometry, length, reference.strides_in_filter(out, geometry), wide)
    _add_segments(
        blocks(out.numel(), SUM_BLOCK), SUM_WARPS, out, sums, segments, out.numel(), places, width,
        wide, SUM_BLOCK, SUM_UNROLL,
    )  # fmt: skip


def _in_lanes(
    sums: Tensor, x: Tensor, grad: Tensor, geometry: Geometry, length: int, strides: tuple[int, int], wide: bool
) -> None:
    (batch, inputs), (_, groups, channels, width, _) = x.shape[:2], geometry
    if channels_last := x.stride(1) == 1 and inputs > 1:
        x, grad = x.movedim(1, -1), grad.movedim(1, -1)
    columns = LANE_COLUMNS if inputs > 8 else 8
    _filter_lanes(
        sums.size(0) * blocks(inputs, columns) * width * geometry.taps, LANE_WARPS,
        sums, x.contiguous(), grad.contiguous(),
        batch * geometry.positions, length, groups, geometry.taps, channels, width, *strides,
        x.numel() // (batch * inputs), geometry.positions, *geometry.numbers(),
        len(geometry.axes), wide, channels_last, GRADIENT_CHAIN, columns,
    )  # fmt: skip


def _by_products(
    sums: Tensor, x: Tensor, grad: Tensor, geometry: Geometry, length: int, strides: tuple[int, int], wide: bool
) -> None:
    """Some segments at a time, so that the packed copies of their samples stay small."""
    segments, positions, (_, groups, channels, width, _) = sums.size(0), geometry.positions, geometry
    rows, tile = x.size(0) * positions, TILES[max(block_for(width, 64), 16)]
    chain = geometry.gradient_chain(x.size(0))
    programs = groups * blocks(geometry.taps * blocks(channels, 4) * 4, tile.rows) * blocks(width, tile.columns)
    copied = sum(4 * each.numel() for each in (x, grad) if not _is_packed(each, groups))
    # A sample is packed whole, so more parts than samples would save nothing.
    parts = min(max(blocks(copied, 2 * implicit.MOST_PACKED_BYTES), 1), x.size(0))
    step = blocks(segments, parts)
    for part in range(blocks(segments, step)):
        first, end = part * step * length, min((part + 1) * step * length, rows)
        samples = slice(skipped := first // positions, blocks(end, positions))
        _filter_products(
            blocks(end - first, length) * programs, tile.warps,
            sums, _packed(x[samples], groups), _packed(grad[samples], groups),
            first - skipped * positions, end - skipped * positions, length, part * step,
            groups, geometry.taps, channels, width, *strides, *geometry.numbers(),
            0 if geometry.pointwise else len(geometry.axes), wide, chain,
            tile.rows, tile.columns, min(tile.step, chain), tile.stages,
        )  # fmt: skip


def _is_packed(x: Tensor, groups: int) -> bool:
    return x.dtype == torch.float32 and x.size(1) % (4 * groups) == 0 and x.movedim(1, -1).is_contiguous()


def _packed(x: Tensor, groups: int) -> Tensor:
    if _is_packed(x, groups):
        return x
    x = x.reshape(x.size(0), groups, x.size(1) // groups, -1)
    packed = x.new_empty(x.size(0), x.size(3), groups, blocks(x.size(2), 4) * 4, dtype=torch.float32)
    pack(packed.transpose(1, 2), x, 4)
    return packed
