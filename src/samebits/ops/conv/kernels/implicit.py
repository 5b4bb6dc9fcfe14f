"""A convolution as a matrix product whose left factor, the windows, is read from the input as it is needed.

One program adds all of an element's terms, by tap and then by channel, so the tile's shape moves no bit.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.kernels.arithmetic import as_index, store_quickly, to_tf32, widen
from samebits.ops._core.kernels.launch import DotKernel, block_for, blocks, vector_for
from samebits.ops.conv.geometry import CHAIN, Geometry
from samebits.ops.conv.kernels.packing import pack
from samebits.ops.conv.kernels.windows import count_terms, down_rows, first_pixel, locate, quotient, reach

# The copy of the input with its channels last is made for as many samples at a time as fit in this.
MOST_PACKED_BYTES = 1 << 27
_ENOUGH_PROGRAMS = 128
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# Fused multiply-adds in float32, or tensor cores.
Precision = Literal["ieee", "tf32", "half"]


class Tile(NamedTuple):
    warps: int
    rows: int
    columns: int
    step: int
    stages: int


@DotKernel
def _implicit_product(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    rows: tl.int64, phases: tl.int64, groups: tl.int64, taps: tl.int64, vectors: tl.int64,
    width: tl.int64, positions: tl.int64,
    a0: tl.int64, a1: tl.int64, a2: tl.int64, a3: tl.int64, a4: tl.int64, a5: tl.int64,
    b0: tl.int64, b1: tl.int64, b2: tl.int64, b3: tl.int64, b4: tl.int64, b5: tl.int64,
    c0: tl.int64, c1: tl.int64, c2: tl.int64, c3: tl.int64, c4: tl.int64, c5: tl.int64,
    RANK: tl.constexpr, TRANSPOSED: tl.constexpr, WIDE: tl.constexpr, PRECISION: tl.constexpr, VECTOR: tl.constexpr,
    CHAIN: tl.constexpr, PLANAR: tl.constexpr, CHANNELS_LAST: tl.constexpr, RUN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """`x` is [pixels, groups, vectors, VECTOR] and `weight` [groups, width, taps, vectors, VECTOR].

    Without tensor cores, the weight has its width last instead, padded to a multiple of 4.
    If PLANAR, the filter has one tap and `x` is [samples, channels, positions], as the output is.
    The output's last dimension comes in units of RUN: `width` if CHANNELS_LAST, and else `positions` and `rows`.
    """
    rows, phases, groups = as_index(rows, WIDE), as_index(phases, WIDE), as_index(groups, WIDE)
    taps, vectors = as_index(taps, WIDE), as_index(vectors, WIDE)
    width, positions = as_index(width, WIDE), as_index(positions, WIDE)
    if CHANNELS_LAST:
        width *= RUN
    else:
        rows, positions = rows * RUN, positions * RUN
    # Neighbouring programs read the same inputs.
    program, across = as_index(tl.program_id(0), WIDE), tl.cdiv(width, COLUMNS)
    column = program % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    group, phase = program // across % groups, program // across // groups % phases
    row = program // across // groups // phases * ROWS + tl.arange(0, ROWS)[:, None]
    numbers = (a0, a1, a2, a3, a4, a5, b0, b1, b2, b3, b4, b5, c0, c1, c2, c3, c4, c5)
    sample, position, exists, walks, starts = locate(row, phase, numbers, RANK, TRANSPOSED, WIDE)
    exists &= row < rows

    k, line = tl.arange(0, STEP), groups * vectors
    left = first_pixel(walks, starts, sample, RANK) * line + group * vectors
    right = (group * width + column) * (taps * vectors)
    inner = count_terms(walks, vectors, 0, RANK)
    total, earlier = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in tl.range(0, inner, STEP // VECTOR, num_stages=STAGES):
        if PRECISION == "ieee" and done * VECTOR % CHAIN == 0:
            earlier += total
            total = tl.zeros((ROWS, COLUMNS), tl.float32)
        vector, part = (done + k // VECTOR)[None, :], (k % VECTOR)[None, :]
        inside = exists & (vector < inner)
        if RANK > 0:
            term = quotient(vector, vectors)
            distance, _, inside = reach(walks, starts, term, inside, 0, RANK)
            vector += distance * line - term * vectors
        if PLANAR:
            planes = (row // positions * line + group * vectors + done) * VECTOR + k[None, :]
            a = tl.load(x + (planes * positions + row % positions), (row < rows) & (vector < inner), other=0)
            a = to_tf32(a) if PRECISION == "tf32" else a
        else:
            a = tl.load(x + ((left + vector) * VECTOR + part), inside, other=0)

        vector, part = (done + k // VECTOR)[:, None], (k % VECTOR)[:, None]
        inside = vector < inner
        if TRANSPOSED:
            term = quotient(vector, vectors)
            vector += (reach(walks, (0, 0, 0), term, term >= 0, 0, RANK)[1] - term) * vectors
        if PRECISION == "ieee":
            across_all = tl.cdiv(width, 4) * 4
            place = ((group * taps * vectors + vector) * VECTOR + part) * across_all + column
            b = tl.load(weight + place, inside & (column < across_all), other=0)
        else:
            b = tl.load(weight + ((right + vector) * VECTOR + part), inside & (column < width), other=0)
        if PRECISION == "ieee" or _INTERPRETED:
            total = tl.dot(widen(a), widen(b), total, input_precision="ieee")
        else:
            total = tl.dot(a, b, total, input_precision="tf32" if PRECISION == "tf32" else "ieee")

    channel = group * width + column
    if PRECISION == "ieee":
        total += earlier
    total = tl.where(total == 0, 0.0, total)
    if bias is not None:
        total += widen(tl.load(bias + channel, column < width, other=0))
    if CHANNELS_LAST:
        out += (sample * positions + position if TRANSPOSED else row) * (groups * width) + channel
    elif TRANSPOSED:
        out += down_rows((sample * (groups * width) + channel) * positions + position)
    else:
        at = (row // positions * (groups * width) + channel) * positions + row % positions
        out += at if RUN > 1 else down_rows(at)
    store_quickly(out, total, exists & (column < width) if TRANSPOSED else (row < rows) & (column < width))


def tile_for(rows: int, others: int, width: int, inner: int, size: int, precision: Precision) -> Tile:
    """For `others` products of [rows, inner] and [inner, width], with elements of `size` bytes."""
    columns, step = max(block_for(width, 128), 16), 128 // size

    def programs(height: int, columns: int) -> int:
        return others * blocks(rows, height) * blocks(width, columns)

    if precision == "ieee":
        if programs(64, columns) >= _ENOUGH_PROGRAMS:
            return Tile(4, 64, columns, 16, 2 if columns == 128 else 3)
        return Tile(4, 32, min(columns, 32), 32, 3)
    if programs(128, columns) >= _ENOUGH_PROGRAMS:
        # With few terms, the time goes into storing: small steps leave room for more programs at once.
        return Tile(4, 128, columns, step, 3) if inner * size > 512 else Tile(4, 128, min(columns, 64), step // 2, 4)
    if programs(64, 64) >= _ENOUGH_PROGRAMS // 2:
        return Tile(4, 64, min(columns, 64), step, 4)
    return Tile(4, 64, 16, 2 * step, 4)


def convolve(
    out: Tensor, x: Tensor, filters: Tensor, bias: Tensor | None, geometry: Geometry,
    precision: Precision, wide: bool, dtype: torch.dtype,
) -> None:  # fmt: skip
    """The kernel reads its operands in `dtype`. They are converted as they are packed."""
    groups, width, channels, taps = filters.shape
    vector = 4 if channels <= 4 or precision != "half" else 8
    padded = blocks(channels, vector) * vector
    tf32 = precision == "tf32"
    as_given = padded == channels and not tf32 and dtype == x.dtype

    weight = filters.transpose(2, 3)
    if precision == "ieee":
        # Threads that read neighbouring columns would otherwise meet in one bank of shared memory.
        allocate = x.new_empty if padded == channels else x.new_zeros
        weight = allocate(groups, taps, padded, blocks(width, 4) * 4, dtype=dtype)
        pack(weight[:, :, :channels].transpose(1, 2), filters.transpose(1, 2), 4)
    elif not (as_given and weight.is_contiguous()):
        weight = x.new_empty(groups, width, taps, padded)
        pack(weight, filters, vector, tf32)

    if as_given and x.permute(0, *range(2, x.dim()), 1).is_contiguous():
        return _multiply(out, x, weight, bias, geometry, vector, precision, wide)
    dense = padded == channels and dtype == x.dtype and x.is_contiguous() and out.is_contiguous()
    if dense and geometry.pointwise and geometry.positions % 4 == 0:
        return _multiply(out, x, weight, bias, geometry, vector, precision, wide, planar=True)
    x = x.reshape(x.size(0), groups, channels, -1)
    batch, pixels = x.size(0), x.size(3)
    each = pixels * groups * padded * dtype.itemsize
    if batch * each <= MOST_PACKED_BYTES:
        packed = x.new_empty(batch, pixels, groups, padded, dtype=dtype)
        pack(packed.transpose(1, 2), x, vector, tf32)
        return _multiply(out, packed, weight, bias, geometry, vector, precision, wide)
    samples = blocks(batch, blocks(batch * each, MOST_PACKED_BYTES))
    packed = x.new_empty(samples, pixels, groups, padded, dtype=dtype)
    for source, target in zip(x.split(samples), out.split(samples), strict=True):
        pack(packed[: source.size(0)].transpose(1, 2), source, vector, tf32)
        _multiply(target, packed, weight, bias, geometry, vector, precision, wide)


def _multiply(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry,
    vector: int, precision: Precision, wide: bool, planar: bool = False,
) -> None:  # fmt: skip
    groups, width, taps, padded = (
        geometry.groups,
        geometry.width,
        geometry.taps,
        blocks(geometry.channels, vector) * vector,
    )
    phases, positions = geometry.phases, geometry.positions
    rows = out.size(0) * geometry.positions_in_phase
    tile = tile_for(rows, phases * groups, width, taps * padded, x.element_size(), precision)
    programs = blocks(rows, tile.rows) * phases * groups * blocks(width, tile.columns)
    rank = 0 if geometry.pointwise else len(geometry.axes)
    if channels_last := out.stride(1) == 1:
        width //= (run := vector_for(out, width))
    else:
        run = 1 if geometry.transposed else vector_for(out, positions)
        rows, positions = rows // run, positions // run
    _implicit_product(
        programs, tile.warps, out, x, weight, bias,
        rows, phases, groups, taps, padded // vector, width, positions, *geometry.numbers(),
        rank, geometry.transposed, wide, precision, vector, CHAIN, planar, channels_last, run, *tile[1:],
    )  # fmt: skip
