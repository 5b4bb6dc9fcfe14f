"""`reference/slices.py` on a GPU's integer tensor cores. Their sums are exact, so no tile shape moves a bit."""

from __future__ import annotations

import torch
import triton.language as tl
from torch import Tensor
from triton import jit

from samebits.ops._core.backend import before_ampere, kernel_for
from samebits.ops._core.kernels.arithmetic import aligned, widen
from samebits.ops._core.kernels.launch import DotKernel, Kernel
from samebits.ops._core.sizes import blocks
from samebits.ops.matmul.kernels import chains, tiles
from samebits.ops.matmul.kernels.lines import takes_chain, tile_takes_chain
from samebits.ops.matmul.kernels.product import vector_of
from samebits.ops.matmul.kernels.steps import narrow, place
from samebits.ops.matmul.operands import lines_of
from samebits.ops.matmul.reference import slices as reference
from samebits.ops.matmul.reference.slices import DOUBLING, LEAST_EXPONENT, MOST_EXPONENT, SEGMENT, VERY_LARGE

# A line of slices ends in zeros at a multiple of this, so no load of them needs a mask.
_PITCH = 128
_MOST_SLAB_BYTES = 256 << 20
_SEGMENT, _DOUBLING, _VERY_LARGE, _WHOLE = map(tl.constexpr, (SEGMENT, DOUBLING, VERY_LARGE, _PITCH))
_LEAST_EXPONENT, _MOST_EXPONENT = tl.constexpr(LEAST_EXPONENT), tl.constexpr(MOST_EXPONENT)


@jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@Kernel
def cut_lines(
    slices: tl.tensor, lines: tl.tensor, x: tl.tensor, count: tl.int64, inner: tl.int64, line: tl.int64,
    INNER_LAST: tl.constexpr, VECTOR: tl.constexpr, LINES: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """One segment of some lines, into `slices` [3, count, pitch] and `lines` [segments, 4, count]."""
    down = tl.cdiv(count, LINES).to(tl.int32)
    segment, top = (tl.program_id(0) // down).to(tl.int64), (tl.program_id(0) % down).to(tl.int64) * LINES
    height, length = tl.minimum(count - top, LINES).to(tl.int32), tl.minimum(inner - segment * _SEGMENT, _SEGMENT)
    r, k, line = tl.arange(0, LINES)[:, None], tl.arange(0, STEP)[None, :], aligned(line, VECTOR)
    if INNER_LAST:
        x, inside, given = x + (top + r) * line + k, r < height, aligned(length.to(tl.int32), VECTOR)
    else:
        x, inside, given = x + k * line + (top + r), r < aligned(height, VECTOR), length.to(tl.int32)
    term = 1 if INNER_LAST else line
    x += segment * _SEGMENT * term

    tops, sizes = tl.zeros((LINES, STEP), tl.int32), tl.zeros((LINES, STEP), tl.int32)
    present = tl.zeros((LINES, STEP), tl.int32)
    for done in tl.range(0, given, STEP, num_stages=3):
        size = tl.load(x + done * term, inside & (k < given - done), other=0).to(tl.int16, bitcast=True) & 0x7FFF
        tops, sizes, present = tl.maximum(tops, size), sizes + size, present + tl.minimum(size, 1)
    terms, needed = tl.sum(present, 1, keep_dims=True), (tl.max(tops, 1, keep_dims=True) + 1) >> 7
    exponent = tl.minimum(tl.maximum(needed, _LEAST_EXPONENT), _MOST_EXPONENT)
    spread = (exponent + 1) * _DOUBLING - tl.sum(sizes, 1, keep_dims=True) // tl.maximum(terms, 1)

    pitch, padded = tl.cdiv(inner, _WHOLE) * _WHOLE, tl.cdiv(given, _WHOLE) * _WHOLE
    slices += (top + r) * pitch + (segment * _SEGMENT + k)
    rounded = tl.zeros((LINES, STEP), tl.int32)
    for done in tl.range(0, padded, STEP, num_stages=3):
        value = tl.load(x + done * term, inside & (k < given - done), other=0)
        size = value.to(tl.int16, bitcast=True) & 0x7FFF
        rounded += ((size != 0) & (size < (exponent - 15) << 7)).to(tl.int32)
        # The sum rounds to a whole number. A term too large for that is one already.
        biased = (widen(value) * _power_of_two(149 - exponent) + 12582912.0 - 12582912.0).to(tl.int32) + 0x8080
        for i in tl.static_range(3):
            cut = ((biased ^ 0x8080) >> (16 - 8 * i)).to(tl.int8)
            tl.store(slices + (i * count * pitch + done), cut, (r < height) & (k < padded - done))

    lines += segment * 4 * count + top + r
    tl.store(lines, exponent, r < height)
    tl.store(lines + count, tl.where(terms == 0, 0, tl.where(needed == exponent, spread, _VERY_LARGE)), r < height)
    tl.store(lines + 2 * count, tl.where(terms == 0, _VERY_LARGE, terms), r < height)
    tl.store(lines + 3 * count, tl.sum(rounded, 1, keep_dims=True), r < height)


@jit
def _add_products(total: tl.tensor, x: tl.tensor, y: tl.tensor, AS_FLOATS: tl.constexpr) -> tl.tensor:
    """Triton multiplies no integer tiles before Ampere. One step's sums are exact in float32."""
    if AS_FLOATS:
        total += tl.dot(x.to(tl.float32), y.to(tl.float32), input_precision="ieee").to(tl.int32)
    else:
        total = tl.dot(x, y, total, out_dtype=tl.int32)
    return total


@DotKernel
def sliced_tiles(
    out: tl.tensor, a: tl.tensor, a_lines: tl.tensor, b: tl.tensor, b_lines: tl.tensor, bias: tl.tensor,
    rows: tl.int64, columns: tl.int64, inner: tl.int64,
    TRANSPOSED: tl.constexpr, OUT_VECTOR: tl.constexpr, AS_FLOATS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Each segment's product into a dense matrix of `out`, or its transpose. Elements that take a chain keep it."""
    down, across = tl.cdiv(rows, ROWS).to(tl.int32), tl.cdiv(columns, COLUMNS).to(tl.int32)
    segment = (tl.program_id(0) // (down * across)).to(tl.int64)
    row, column = place(tl.program_id(0) % (down * across), down, across)
    top, first = row.to(tl.int64) * ROWS, column.to(tl.int64) * COLUMNS
    r, c = top + tl.arange(0, ROWS)[:, None], first + tl.arange(0, COLUMNS)[None, :]
    a_lines, b_lines = a_lines + segment * 4 * rows, b_lines + segment * 4 * columns
    if tile_takes_chain(a_lines, rows, top, b_lines, columns, first, ROWS, COLUMNS, True):
        return

    pitch, k = tl.cdiv(inner, _WHOLE) * _WHOLE, tl.arange(0, STEP)
    near_r, near_c = tl.minimum(r, rows - 1), tl.minimum(c, columns - 1)
    left, right = a + near_r * pitch + k[None, :], b + near_c * pitch + k[:, None]
    high, middle = tl.zeros((ROWS, COLUMNS), tl.int32), tl.zeros((ROWS, COLUMNS), tl.int32)
    low = tl.zeros((ROWS, COLUMNS), tl.int32)
    steps = tl.cdiv(tl.minimum(inner - segment * _SEGMENT, _SEGMENT), STEP).to(tl.int32)
    for step in tl.range(steps, num_stages=STAGES):
        at = segment * _SEGMENT + step * STEP
        x0, x1, x2 = tl.load(left + at), tl.load(left + (rows * pitch + at)), tl.load(left + (2 * rows * pitch + at))
        y0, y1 = tl.load(right + at), tl.load(right + (columns * pitch + at))
        y2 = tl.load(right + (2 * columns * pitch + at))
        high = _add_products(high, x0, y0, AS_FLOATS)
        middle = _add_products(_add_products(middle, x0, y1, AS_FLOATS), x1, y0, AS_FLOATS)
        low = _add_products(_add_products(low, x0, y2, AS_FLOATS), x1, y1, AS_FLOATS)
        low = _add_products(low, x2, y0, AS_FLOATS)

    total = high.to(tl.float32) + (middle.to(tl.float32) + low.to(tl.float32) * 0.00390625) * 0.00390625
    exponent = tl.load(a_lines + near_r) + tl.load(b_lines + near_c) - 2 * 133
    total = total * _power_of_two(exponent >> 1) * _power_of_two(exponent - (exponent >> 1)) + 0.0
    if bias is not None:
        total += widen(tl.load(bias + (near_r if TRANSPOSED else near_c)))
    out += segment * aligned(rows * columns, OUT_VECTOR)
    if TRANSPOSED:
        out, inside = out + c * aligned(rows, OUT_VECTOR) + r, (r < aligned(rows, OUT_VECTOR)) & (c < columns)
    else:
        out, inside = out + r * aligned(columns, OUT_VECTOR) + c, (r < rows) & (c < aligned(columns, OUT_VECTOR))
    result = narrow(total, out)
    # Read back, since a mask for each element would make every store a narrow one.
    if tile_takes_chain(a_lines, rows, top, b_lines, columns, first, ROWS, COLUMNS, False):
        result = tl.where(takes_chain(a_lines, rows, r, b_lines, columns, c), tl.load(out, inside), result)
    tl.store(out, result, inside)


@kernel_for(reference.product)
def product(out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None, beta: float, alpha: float) -> None:
    segments = blocks(a.size(1), SEGMENT)
    right, slab = _cut(b.T), max(_MOST_SLAB_BYTES // (3 * a.size(1)) // 256, 1) * 256
    for at, (results, some) in enumerate(zip(out.split(slab), a.split(slab), strict=True)):
        if segments == 1 and chains.is_bias(addend, beta, alpha):
            _multiply(results, some, b.T, right, addend)
            continue
        parts = a.new_empty((segments, *results.shape), dtype=torch.float32)
        _multiply(parts, some, b.T, right, None)
        other = None if addend is None else addend.expand(out.shape)[at * slab : (at + 1) * slab]
        chains.add_parts(results, parts, other, beta, alpha)


def _cut(x: Tensor) -> tuple[Tensor, Tensor]:
    """The slices of each row, and its `Lines`."""
    (x, inner_last, line), (count, inner) = lines_of(x), x.shape
    segments, (height, step, warps) = blocks(inner, SEGMENT), tiles.CUT_ALONG if inner_last else tiles.CUT_ACROSS
    slices = x.new_empty((3, count, blocks(inner, _PITCH) * _PITCH), dtype=torch.int8)
    lines = x.new_empty((segments, 4, count), dtype=torch.int32)
    cut_lines(
        segments * blocks(count, height), warps, slices, lines, x, count, inner, line,
        inner_last, vector_of(x, inner if inner_last else count, line), height, step,
    )  # fmt: skip
    return slices, lines


def _multiply(out: Tensor, a: Tensor, b: Tensor, right: tuple[Tensor, Tensor], bias: Tensor | None) -> None:
    """Each segment of `a @ b.T`. Chains fill the tiles that need any, and slices then replace the other elements."""
    left, (rows, inner), columns = _cut(a), a.shape, b.size(0)
    chains.multiply(out, a, b, bias, SEGMENT, left[1], right[1])
    if transposed := rows < min(columns, 64):
        left, right, rows, columns = right, left, columns, rows
    segments, old = blocks(inner, SEGMENT), before_ampere(a.device)
    tile = tiles.sliced_tile_for(tiles.gpu_of(a.device), old, segments, rows, columns)
    sliced_tiles(
        segments * tiles.count(tile, rows, columns), tile.warps, out, *left, *right, bias, rows, columns, inner,
        transposed, vector_of(out, rows if transposed else columns), old, *tile[:4],
    )  # fmt: skip
