"""`reference.gradients`, each function in one launch. Widths arrive in units of VECTOR, to show that loads align."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels import elementary
from samebits.ops._core.kernels.arithmetic import divide, store_quickly, widen
from samebits.ops._core.kernels.launch import Kernel, blocks
from samebits.ops.norms.reference import gradients as reference
from samebits.ops.norms.reference.gradients import ACCUMULATORS, CHUNK, PART, Kind

# No tile moves a bit, as long as one with fewer terms than ACCUMULATORS covers its rows whole.
# The longest row that a tile serves, then its rows, its terms, the steps that it loads at once, and its warps.
ALONG = (16, 32, 16, 1, 2), (128, 4, 128, 1, 2), (None, 1, ACCUMULATORS, 2, 1)
# Columns, the rows that are loaded at once, and warps.
DOWN = 256, 8, 1
# The longest row that a tile serves, then its rows, columns and warps.
ELEMENTWISE = (1023, 16, 64, 4), (None, 1, 1024, 4)


def _tile(tiles: tuple[tuple[int | None, ...], ...], width: int) -> list[int]:
    return next([size or 0 for size in tile] for most, *tile in tiles if most is None or width <= most)


def _vector(x: Tensor, width: int) -> int:
    """Loads are 16 bytes wide or one element, so that a changing length meets few variants."""
    return 1 if width % (16 // x.element_size()) else 16 // x.element_size()


@triton.jit
def _folded(sums: tl.tensor, ROWS: tl.constexpr, TERMS: tl.constexpr) -> tl.tensor:
    """A sum of two has one order, whatever the layout."""
    for level in tl.static_range(1, 9):
        if TERMS >> level > 0:
            sums = tl.sum(tl.reshape(sums, (ROWS, 2, TERMS >> level)), 1)
    return sums


@triton.jit
def _values(
    grad: tl.tensor, x: tl.tensor, weight: tl.tensor, at: tl.tensor, inside: tl.tensor,
    centre: tl.tensor, factor: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """The gradient times the weight, and the standardised input."""
    g, y = widen(tl.load(grad + at, inside, other=0)), widen(tl.load(x + at, inside, other=0))
    if weight is not None:
        g *= widen(tl.load(weight + at, inside, other=0))
    if centre is not None:
        y -= centre
    if factor is not None:
        y *= factor
    return g, y


@triton.jit
def _along(
    grad: tl.tensor, x: tl.tensor, weight: tl.tensor, lengths: tl.tensor, longest: tl.tensor,
    centre: tl.tensor, factor: tl.tensor, ROWS: tl.constexpr, TERMS: tl.constexpr, STEPS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The sums of the first of `_values`, and of their product. `grad` and `x` point to the rows, as [ROWS, 1]."""
    WIDE: tl.constexpr = x.dtype.element_ty == tl.float64
    first = tl.zeros((ROWS, TERMS), tl.float64 if WIDE else tl.float32)
    second = tl.zeros((ROWS, TERMS), tl.float64 if WIDE else tl.float32)
    for begin in range(0, longest, TERMS * STEPS):
        for step in tl.static_range(STEPS):
            at = begin + step * TERMS + tl.arange(0, TERMS)[None, :]
            g, y = _values(grad, x, weight, at, at < lengths, centre, factor)
            first += g
            second += tl.where(at < lengths, g * y, 0)
    return _folded(first, ROWS, TERMS), _folded(second, ROWS, TERMS)


@Kernel
def _row_gradient(
    out: tl.tensor, grad: tl.tensor, x: tl.tensor, mean: tl.tensor, scale: tl.tensor, weight: tl.tensor,
    rows: tl.int64, vectors: tl.int64,
    KIND: tl.constexpr, ROWS: tl.constexpr, TERMS: tl.constexpr, STEPS: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    width, row = vectors.to(tl.int64) * VECTOR, tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    start, lengths = row * width, tl.where(row < rows, vectors, 0).to(tl.int64) * VECTOR
    centre = None if mean is None else widen(tl.load(mean + row, row < rows, other=0))
    factor = None if scale is None else widen(tl.load(scale + row, row < rows, other=0))
    gains = None if weight is None else weight + 0 * start
    first, second = _along(grad + start, x + start, gains, lengths, width, centre, factor, ROWS, TERMS, STEPS)
    if KIND == "norm":
        count = tl.zeros_like(first) + width.to(first.dtype)
        first, second = divide(first, count), divide(second, count)
    for begin in range(0, width, TERMS * STEPS):
        at = begin + tl.arange(0, TERMS * STEPS)[None, :]
        g, y = _values(grad + start, x + start, gains, at, at < lengths, centre, factor)
        if KIND == "softmax":
            result = (g - second) * y
        elif KIND == "log_softmax":
            result = g - elementary.exp(y) * first
        elif mean is None:
            result = (g - y * second) * factor
        else:
            result = (g - first - y * second) * factor
        store_quickly(out + start + at, result, at < lengths)


@kernel_for(reference.row_gradient)
def row_gradient(
    out: Tensor, grad: Tensor, x: Tensor, mean: Tensor | None, scale: Tensor | None, weight: Tensor | None, kind: Kind
) -> None:
    rows, width = x.shape
    (height, terms, steps, warps), vector = _tile(ALONG, width), _vector(x, width)
    _row_gradient(
        blocks(rows, height), warps, out, grad, x, mean, scale, weight,
        rows, width // vector, kind, height, terms, steps, vector,
    )  # fmt: skip


@Kernel
def _chunk_sums(
    sums: tl.tensor, grad: tl.tensor, x: tl.tensor, mean: tl.tensor, scale: tl.tensor,
    rows: tl.int64, vectors: tl.int64,
    BY_ROW: tl.constexpr, CHUNK: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    width, program = vectors.to(tl.int64) * VECTOR, tl.program_id(0).to(tl.int64)
    chunk = program // tl.cdiv(width, COLUMNS)
    column = program % tl.cdiv(width, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    if not BY_ROW:
        centres = widen(tl.load(mean + column, column < width, other=0))
        factors = widen(tl.load(scale + column, column < width, other=0))
    first, second = tl.zeros((COLUMNS,), sums.dtype.element_ty), tl.zeros((COLUMNS,), sums.dtype.element_ty)
    for done in range(0, CHUNK, STEPS):
        for step in tl.static_range(STEPS):
            row = chunk * CHUNK + done + step
            at, inside = row * width + column, (row < rows) & (column < width)
            if BY_ROW:
                g, y = _values(grad, x, None, at, inside, None, None)
                if mean is not None:
                    y -= widen(tl.load(mean + row, row < rows, other=0))
                y *= widen(tl.load(scale + row, row < rows, other=0))
            else:
                g, y = _values(grad, x, None, at, inside, centres, factors)
            first += g
            second += tl.where(inside, g * y, 0)
    tl.store(sums + chunk * width + column, first, column < width)
    tl.store(sums + (tl.cdiv(rows, CHUNK) + chunk) * width + column, second, column < width)


@kernel_for(reference.column_sums)
def column_sums(sums: Tensor, grad: Tensor, x: Tensor, mean: Tensor | None, scale: Tensor, by_row: bool) -> None:
    (rows, width), (columns, steps, warps), vector = x.shape, DOWN, _vector(x, x.size(1))
    _chunk_sums(
        blocks(rows, CHUNK) * blocks(width, columns), warps, sums, grad, x, mean, scale,
        rows, width // vector, by_row, CHUNK, columns, steps, vector,
    )  # fmt: skip


@Kernel
def _plane_sums(
    sums: tl.tensor, weighted: tl.tensor, grad: tl.tensor, x: tl.tensor,
    mean: tl.tensor, scale: tl.tensor, weight: tl.tensor,
    samples: tl.int64, channels: tl.int64, vectors: tl.int64, group: tl.int64,
    PART: tl.constexpr, ROWS: tl.constexpr, TERMS: tl.constexpr, STEPS: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one part of one plane."""
    places, row = vectors.to(tl.int64) * VECTOR, tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    parts = tl.cdiv(places, PART)
    rows, plane, part = parts * samples * channels, row // parts, row % parts
    live, channel = row < rows, plane % channels
    own = tl.where(group == 0, channel, plane // tl.maximum(group, 1))
    centre, factor = widen(tl.load(mean + own, live, other=0)), widen(tl.load(scale + own, live, other=0))
    start, longest = plane * places + part * PART, tl.minimum(places, PART)
    lengths = tl.where(live, tl.minimum(vectors - part * (PART // VECTOR), PART // VECTOR), 0) * VECTOR
    first, second = _along(grad + start, x + start, None, lengths, longest, centre, factor, ROWS, TERMS, STEPS)
    at = (channel * samples + plane // channels) * parts + part
    tl.store(sums + at, first, live)
    tl.store(sums + rows + at, second, live)
    if weighted is not None:
        if weight is not None:
            gain = widen(tl.load(weight + channel, live, other=0))
            first, second = first * gain, second * gain
        tl.store(weighted + row, first, live)
        tl.store(weighted + rows + row, second, live)


@kernel_for(reference.plane_sums)
def plane_sums(
    sums: Tensor, weighted: Tensor | None, grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor,
    weight: Tensor | None, group: int,
) -> None:  # fmt: skip
    samples, channels, places = x.shape
    (height, terms, steps, warps), vector = _tile(ALONG, places), _vector(x, places)
    _plane_sums(
        blocks(sums.numel() // 2, height), warps, sums, weighted, grad, x, mean, scale, weight,
        samples, channels, places // vector, group, PART, height, terms, steps, vector,
    )  # fmt: skip


@Kernel
def _plane_gradient(
    out: tl.tensor, grad: tl.tensor, x: tl.tensor, mean: tl.tensor, scale: tl.tensor, weight: tl.tensor,
    averages: tl.tensor, rows: tl.int64, vectors: tl.int64, channels: tl.int64, group: tl.int64, statistics: tl.int64,
    GROUPED: tl.constexpr, CHANNELS_LAST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """`x` is a matrix whose columns are the channels, or whose rows are each one channel of one sample."""
    columns, program = vectors.to(tl.int64) * VECTOR, tl.program_id(0).to(tl.int64)
    row = program // tl.cdiv(columns, COLUMNS) * ROWS + tl.arange(0, ROWS)[:, None]
    column = program % tl.cdiv(columns, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if CHANNELS_LAST:
        channel, known = column, column < columns
    else:
        channel, known = row % channels, row < rows
    own = row // group if GROUPED else channel
    at, inside = row * columns + column, (row < rows) & (column < columns)
    g, factor = widen(tl.load(grad + at, inside, other=0)), widen(tl.load(scale + own, known, other=0))
    last = factor
    if weight is not None:
        if GROUPED:
            g *= widen(tl.load(weight + channel, known, other=0))
        else:
            last = factor * widen(tl.load(weight + channel, known, other=0))
    if averages is not None:
        y = (widen(tl.load(x + at, inside, other=0)) - widen(tl.load(mean + own, known, other=0))) * factor
        g = g - tl.load(averages + own, known, other=0) - y * tl.load(averages + statistics + own, known, other=0)
    store_quickly(out + at, g * last, inside)


@kernel_for(reference.plane_gradient)
def plane_gradient(
    out: Tensor, grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None,
    averages: Tensor | None, group: int,
) -> None:  # fmt: skip
    samples, channels, places = x.shape
    last = places == 1 and not group
    rows, columns = (samples, channels) if last else (samples * channels, places)
    (height, width, warps), vector = _tile(ELEMENTWISE, columns), _vector(x, columns)
    _plane_gradient(
        blocks(rows, height) * blocks(columns, width), warps, out, grad, x, mean, scale, weight, averages,
        rows, columns // vector, channels, group, mean.numel(), bool(group), last, height, width, vector,
    )  # fmt: skip
