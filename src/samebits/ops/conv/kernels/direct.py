"""A convolution without tensor cores, with the reference's bits: for depthwise filters, and for float64."""

from __future__ import annotations

import triton.language as tl
from torch import Tensor

from samebits.ops._core.kernels.arithmetic import as_index, store_quickly, widen
from samebits.ops._core.kernels.launch import Kernel, block_for, blocks, vector_for
from samebits.ops.conv.geometry import Geometry
from samebits.ops.conv.kernels.packing import pack
from samebits.ops.conv.kernels.windows import count_terms, down_rows, first_pixel, locate, reach, within

# By whether channels are last: warps, the outputs of one program, and the most channels among them.
TILES = {False: (4, 1024, 4), True: (4, 2048, 64)}
_MOST_UNROLLED = 7


@Kernel
def _direct(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    rows: tl.int64, phases: tl.int64, outputs: tl.int64, width: tl.int64, channels: tl.int64, taps: tl.int64,
    pixels: tl.int64, positions: tl.int64,
    a0: tl.int64, a1: tl.int64, a2: tl.int64, a3: tl.int64, a4: tl.int64, a5: tl.int64,
    b0: tl.int64, b1: tl.int64, b2: tl.int64, b3: tl.int64, b4: tl.int64, b5: tl.int64,
    c0: tl.int64, c1: tl.int64, c2: tl.int64, c3: tl.int64, c4: tl.int64, c5: tl.int64,
    RANK: tl.constexpr, TRANSPOSED: tl.constexpr, WIDE: tl.constexpr, DEPTHWISE: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, RUN: tl.constexpr, UNROLL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`x` and `out` are dense. The weight is [channels, taps, outputs] if CHANNELS_LAST, or else has outputs first.

    DEPTHWISE: each output channel reads the input channel of its number. `outputs` comes in units of RUN.
    UNROLL is 1, or the number of taps along the last axis if they read neighbouring pixels of one channel.
    """
    rows, phases, outputs = as_index(rows, WIDE), as_index(phases, WIDE), as_index(outputs, WIDE) * RUN
    taps, pixels, positions = as_index(taps, WIDE), as_index(pixels, WIDE), as_index(positions, WIDE)
    program, across = as_index(tl.program_id(0), WIDE), tl.cdiv(outputs, COLUMNS)
    column = program % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = program // across // phases * ROWS + tl.arange(0, ROWS)[:, None]
    numbers = (a0, a1, a2, a3, a4, a5, b0, b1, b2, b3, b4, b5, c0, c1, c2, c3, c4, c5)
    sample, position, exists, walks, starts = locate(row, program // across % phases, numbers, RANK, TRANSPOSED, WIDE)
    exists, live = exists & (row < rows), column < outputs
    if DEPTHWISE:
        channels, inputs, source = 1, outputs, column
    else:
        channels, width = as_index(channels, WIDE), as_index(width, WIDE)
        inputs, source = outputs // width * channels, column // width * channels
    if CHANNELS_LAST:
        left, x_p, x_c = first_pixel(walks, starts, sample, RANK) * inputs + source, inputs, 1
        right, weight_t = column, outputs
    else:
        left, x_p, x_c = first_pixel(walks, starts, sample * inputs, RANK) + source * pixels, 1, pixels
        right, weight_t = column * (channels * taps), 1

    size, terms, _, gap, _, first, skip = walks[0]
    total = tl.zeros(left.shape, tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32)
    for line in range(count_terms(walks, size * 0 + 1, 1, RANK)):
        distance, tap, inside = reach(walks, starts, size * 0 + line, exists, 1, RANK)
        for done in range(0, terms, UNROLL):
            for c in range(channels):
                at = left + ((distance + done * gap) * x_p + c * x_c)
                inputs_at = x + (at if CHANNELS_LAST else down_rows(at))
                factors_at = weight + (right + (c * taps + tap + first + done * skip) * weight_t)
                for ahead in tl.static_range(UNROLL):
                    meets = inside & within(starts[0] + done * gap + ahead, size) & live
                    a = tl.load(inputs_at + ahead * x_p, meets, other=0)
                    b = tl.load(factors_at + ahead * weight_t, live, other=0)
                    if a.dtype == tl.float64:
                        total += a * b
                    else:
                        total = tl.fma(widen(a), tl.broadcast_to(widen(b), total.shape), total)

    total = tl.where(total == 0, 0.0, total)
    if bias is not None:
        total += widen(tl.load(bias + column, live, other=0))
    if CHANNELS_LAST:
        out += (sample * positions + position) * outputs + column
    else:
        out += down_rows((sample * outputs + column) * positions + position)
    store_quickly(out, total, exists & live)


def convolve(out: Tensor, x: Tensor, filters: Tensor, bias: Tensor | None, geometry: Geometry, wide: bool) -> None:
    groups, width, channels, taps = filters.shape
    outputs, depthwise, last = groups * width, width == channels == 1, geometry.axes[-1]
    weight, run = filters.reshape(outputs, channels * taps), 1
    if channels_last := out.stride(1) == 1 and outputs > 1:
        x, run = x.permute(0, *range(2, x.dim()), 1), vector_for(out, outputs)
        by_tap = x.new_empty(1, 1, channels * taps, outputs)
        pack(by_tap, weight[None, None], run)
        weight = by_tap
    warps, elements, most_columns = TILES[channels_last]
    columns = block_for(outputs, most_columns if outputs % 64 == 0 else min(most_columns, 32))
    rows, height = out.size(0) * geometry.positions_in_phase, min(elements // columns, 512)
    neighbours = channels == last.dilation == 1 and not geometry.transposed
    unroll = last.taps if neighbours and last.taps <= _MOST_UNROLLED else 1
    _direct(
        blocks(rows, height) * geometry.phases * blocks(outputs, columns), warps,
        out, x.contiguous(), weight.contiguous(), bias,
        rows, geometry.phases, outputs // run, width, channels, taps,
        x.numel() // (x.size(0) * groups * channels), geometry.positions, *geometry.numbers(),
        len(geometry.axes), geometry.transposed, wide, depthwise, channels_last, run, unroll, height, columns,
    )  # fmt: skip
