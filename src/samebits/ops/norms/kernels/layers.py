"""`reference.layers`, each function in one launch."""

from __future__ import annotations

import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import store_quickly, widen
from samebits.ops._core.kernels.launch import Kernel, blocks, float_bits
from samebits.ops.norms.reference import layers as reference
from samebits.ops.reductions.kernels.tiles import (
    extremes,
    fixed_sums,
    frame_of,
    moments_of,
    place,
    reach,
    tiling,
    total_of,
)


@Kernel
def _normalise(
    out: tl.tensor, means: tl.tensor, scales: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    rows: tl.int64, width: tl.int64, eps_bits: tl.int64,
    ROWS: tl.constexpr, TERMS: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    TERM: tl.constexpr = "square" if means is None else "deviation"
    end = width.to(tl.int64)
    row, tile = place(tl.program_id(0), rows, rows, end, end, end, ROWS, TERMS, "along", VECTOR)
    frame = frame_of(*extremes(x, tile, 0 * end, end, TERM, "along", VECTOR), TERM)
    sums = fixed_sums(x, tile, 0 * end, end, frame, TERM, False, "along", VECTOR)
    if means is None:
        spread = total_of(sums, frame, end.to(tl.float64), False)
    else:
        mean, spread = moments_of(sums, frame, end, end.to(tl.float64))
        mean = mean.to(tl.float32)
        store_quickly(means + row, mean, tile[1])
    scale = (1 / tl.sqrt(spread + eps_bits.to(tl.int64).to(tl.float64, bitcast=True))).to(tl.float32)
    store_quickly(scales + row, scale, tile[1])

    for first in range(0, end, TERMS):
        offsets, inside = reach(tile, first, end, "along", VECTOR)
        y = widen(tl.load(x + offsets, inside, other=0))
        if means is not None:
            y -= mean
        y *= scale
        if weight is not None:
            y *= widen(tl.load(weight + first + tile[2], inside, other=0))
        if bias is not None:
            y += widen(tl.load(bias + first + tile[2], inside, other=0))
        store_quickly(out + offsets, y, inside)


@kernel_for(reference.normalise)
def normalise(
    out: Tensor, means: Tensor | None, scales: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> None:
    rows, width = x.shape
    tile = tiling(x.as_strided((1, rows, width), (0, width, 1)))
    _normalise(
        blocks(rows, tile.rows), tile.warps, out, means, scales, x, weight, bias,
        rows, width, float_bits(eps), tile.rows, tile.terms, tile.vector,
    )  # fmt: skip


@Kernel
def _standardise(
    out: tl.tensor, means: tl.tensor, scales: tl.tensor, x: tl.tensor, mean: tl.tensor, variance: tl.tensor,
    weight: tl.tensor, bias: tl.tensor,
    rows: tl.int64, vectors: tl.int64, channels: tl.int64, group: tl.int64, eps_bits: tl.int64,
    CHANNELS_LAST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """`x` is a matrix whose columns are the channels, or whose rows are each one channel of one sample."""
    columns, program = vectors.to(tl.int64) * VECTOR, tl.program_id(0).to(tl.int64)
    row = program // tl.cdiv(columns, COLUMNS) * ROWS + tl.arange(0, ROWS)[:, None]
    start = program % tl.cdiv(columns, COLUMNS) * COLUMNS
    column = start + tl.arange(0, COLUMNS)[None, :]
    if CHANNELS_LAST:
        channel, own, known, leads = column, column, column < columns, program < tl.cdiv(columns, COLUMNS)
    else:
        channel, known = row % channels, row < rows
        own = tl.where(group == 0, channel, row // tl.maximum(group, 1))
        leads = (start == 0) & tl.where(group == 0, row < channels, own * group == row)
    centre, eps = widen(tl.load(mean + own, known, other=0)), eps_bits.to(tl.int64).to(tl.float64, bitcast=True)
    deviation = tl.sqrt_rn(widen(tl.load(variance + own, known, other=1)) + eps.to(tl.float32))
    factor = tl.div_rn(tl.full(deviation.shape, 1, tl.float32), deviation)
    if means is not None:
        store_quickly(means + own, centre, known & leads)
        store_quickly(scales + own, factor, known & leads)
    if weight is not None:
        factor *= widen(tl.load(weight + channel, known, other=0))
    offsets, inside = row * columns + column, (row < rows) & (column < columns)
    y = (widen(tl.load(x + offsets, inside, other=0)) - centre) * factor
    if bias is not None:
        y += widen(tl.load(bias + channel, known, other=0))
    store_quickly(out + offsets, y, inside)


@kernel_for(reference.standardise)
def standardise(
    out: Tensor, means: Tensor | None, scales: Tensor | None, x: Tensor, mean: Tensor, variance: Tensor,
    weight: Tensor | None, bias: Tensor | None, eps: float, group: int,
) -> None:  # fmt: skip
    samples, channels, places = x.shape
    last = places == 1 and not group
    rows, columns = (samples, channels) if last else (samples * channels, places)
    height, width = (32, 64) if last or columns < 1024 else (1, 1024)
    vector = 1 if columns % (16 // x.element_size()) else 16 // x.element_size()
    _standardise(
        blocks(rows, height) * blocks(columns, width), 4, out, means, scales, x, mean, variance, weight, bias,
        rows, columns // vector, channels, group, float_bits(eps), last, height, width, vector,
    )  # fmt: skip
