"""`reference.totals.reduce` in one launch. A few long rows are cut into parts, and take three."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.launch import Kernel, blocks, float_bits
from samebits.ops._core.reference.order import accumulator
from samebits.ops.reductions.kernels.tiles import (
    extremes,
    fixed_sums,
    frame_of,
    moments_of,
    place,
    reach,
    sizes_of,
    store_result,
    tiling,
    total_of,
)
from samebits.ops.reductions.reference import totals as reference
from samebits.ops.reductions.reference.totals import Finish, Term

# Rows are cut if fewer programs than this would each take more steps than that. No choice here moves a bit.
FEW_PROGRAMS, MANY_STEPS, AMPLE_PROGRAMS = 256, 20, 1024
EXTREMES, SUMS = tl.constexpr(0), tl.constexpr(1)


@triton.jit
def _added(words: tl.tensor, tile: tl.tuple, parts: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    total = tl.zeros(tile[0].shape, tl.int64)
    for first in range(0, parts, tile[2].numel):
        offsets, inside = reach(tile, first, parts, LAYOUT, 1)
        total += tl.sum(tl.load(words + offsets, inside, other=0), 0 if LAYOUT == "across" else 1, keep_dims=True)
    return total


@triton.jit
def _finish(
    out: tl.tensor, means: tl.tensor, row: tl.tensor, live: tl.tensor, sums: tl.tuple, frame: tl.tuple,
    terms: tl.tensor, divisor: tl.tensor, root: tl.tensor, TERM: tl.constexpr,
) -> None:  # fmt: skip
    if TERM == "deviation":
        mean, result = moments_of(sums, frame, terms, divisor)
        store_result(means + row, mean, live)
    else:
        result = total_of(sums, frame, divisor, out.dtype.element_ty == tl.float64)
    if root != 0:
        result = tl.sqrt(result)
    store_result(out + row, result, live)


@Kernel
def _reduce(
    out: tl.tensor, means: tl.tensor, x: tl.tensor, bounds: tl.tensor, words: tl.tensor,
    rows: tl.int64, inner: tl.int64, terms: tl.int64, outer_step: tl.int64, inner_step: tl.int64, step: tl.int64,
    count: tl.int64, correction_bits: tl.int64, root: tl.int64, part_length: tl.int64, stage: tl.int64,
    TERM: tl.constexpr, ROWS: tl.constexpr, TERMS: tl.constexpr, LAYOUT: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """Cut rows leave their parts' extremes in `bounds` [2, parts, rows], and their sums in `words` [4, parts, rows]."""
    PRECISE: tl.constexpr = out.dtype.element_ty == tl.float64
    block, part = tl.program_id(0).to(tl.int64), tl.zeros((), tl.int64)
    if bounds is not None:
        block, part = block % tl.cdiv(rows, ROWS), block // tl.cdiv(rows, ROWS)
    row, tile = place(block, rows, inner, outer_step, inner_step, step, ROWS, TERMS, LAYOUT, VECTOR)
    live, divisor = tile[1], count.to(tl.float64) - correction_bits.to(tl.int64).to(tl.float64, bitcast=True)
    first = part * part_length
    end = tl.minimum(first + part_length, terms)
    if bounds is None:
        frame = frame_of(*extremes(x, tile, first, end, TERM, LAYOUT, VECTOR), TERM)
        sums = fixed_sums(x, tile, first, end, frame, TERM, PRECISE, LAYOUT, VECTOR)
        _finish(out, means, row, live, sums, frame, terms, divisor, root, TERM)
    else:
        parts, own = tl.cdiv(terms, part_length), part * rows + row
        plane = parts * rows
        if stage == EXTREMES:
            low, high = extremes(x, tile, first, end, TERM, LAYOUT, VECTOR)
            tl.store(bounds + own, low, live)
            tl.store(bounds + plane + own, high, live)
        else:
            OF_PARTS: tl.constexpr = "across" if LAYOUT == "across" else "strided"
            at = tl.arange(0, min(TERMS, 512))
            of_parts = row, live, at[:, None] if LAYOUT == "across" else at[None, :], rows
            low, high = extremes(bounds, of_parts, 0 * parts, 2 * parts, "deviation", OF_PARTS, 1)
            frame = frame_of(low, high, TERM)
            if stage == SUMS:
                sums = fixed_sums(x, tile, first, end, frame, TERM, PRECISE, LAYOUT, VECTOR)
                for k in tl.static_range(4):
                    tl.store(words + k * plane + own, sums[k // 2][k % 2], live)
            else:
                found = ()
                for k in tl.static_range(4):
                    found += (_added(words + k * plane, of_parts, parts, OF_PARTS),)
                _finish(out, means, row, live, (found[:2], found[2:]), frame, terms, divisor, root, TERM)


@kernel_for(reference.reduce)
def reduce(out: Tensor, means: Tensor | None, rows: Tensor, term: Term, finish: Finish) -> None:
    tile, sizes = tiling(rows), sizes_of(rows)
    count, terms = sizes[0], sizes[2]
    programs, steps = blocks(count, tile.rows), blocks(terms, tile.terms)
    numbers = *sizes, finish.divisor, float_bits(finish.correction), int(finish.root)
    constants = term, *tile.constants()
    if programs >= FEW_PROGRAMS or steps <= MANY_STEPS:
        _reduce(programs, tile.warps, out, means, rows, None, None, *numbers, terms, 0, *constants)
        return
    # Each part reads every part's extremes, so there must not be too many.
    length = tile.terms * max(blocks(steps, min(AMPLE_PROGRAMS // programs, 4 * tile.terms)), 2)
    parts = blocks(terms, length)
    bounds = rows.new_empty(2 * parts * count, dtype=accumulator(rows.dtype))
    words = rows.new_empty(4 * parts * count, dtype=torch.int64)
    for stage, size in enumerate((programs * parts, programs * parts, programs)):
        _reduce(size, tile.warps, out, means, rows, bounds, words, *numbers, length, stage, *constants)
