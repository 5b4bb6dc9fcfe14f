"""Fixed-point accumulation in one pass of integer atomics. `reference.fixed_point` states the arithmetic.

Atomics on one address run one after another, so destinations that a sample shows to be popular get several copies of
their bins. Which ones do may differ from run to run; the integer totals cannot.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.deferral import side_by_side
from samebits.ops._core.kernels.arithmetic import store_rounded, widen
from samebits.ops._core.kernels.launch import Kernel, blocks
from samebits.ops._core.kernels.terms import assert_in_range, coordinates, load_index, shared_strides, tiling
from samebits.ops._core.reference import fixed_point as reference
from samebits.ops._core.reference.order import bin_span

BLOCK = 512
WARPS = 4
_SLOTS, _COPIES, _SURVEYORS = 1024, 16, 1024

# The workspace, in int64 words: two notes, a byte for each surveying program, the table of popular destinations, their
# copies of each bin, then a plane for each bin and one for flags.
_HEAD = 16 + _SURVEYORS // 8 + _SLOTS // 2
SLOTS, COPIES, SURVEYORS = tl.constexpr(_SLOTS), tl.constexpr(_COPIES), tl.constexpr(_SURVEYORS)
ABOVE_HIGHEST, FROM_LOWEST = tl.constexpr(0), tl.constexpr(1)
SAW_NEGATIVE_ZERO, TABLE, COPY_BINS = tl.constexpr(16), tl.constexpr(16 + _SURVEYORS // 8), tl.constexpr(_HEAD)
# A NaN sets both infinities' flags.
PLUS_INFINITY, MINUS_INFINITY, NOT_NEGATIVE_ZERO = tl.constexpr(1), tl.constexpr(2), tl.constexpr(4)


@triton.jit
def _slot(work: tl.tensor, destination: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A destination's slot, and the table entry that holds the slot's owner plus one."""
    slot = (destination + (destination // SLOTS) * 37) & (SLOTS - 1)
    return slot, (work + TABLE).to(tl.pointer_type(tl.int32)) + slot


@triton.jit
def _is_negative_zero(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True) == -0x80000000


@triton.jit
def _offsets(
    d: tl.tensor, size: tl.tensor, width: tl.tensor, out_o: tl.tensor, out_n: tl.tensor, out_w: tl.tensor
) -> tl.tensor:
    row = d // width.to(tl.int32)
    o = row // size.to(tl.int32)
    return o * out_o + (row - o * size) * out_n + (d - row * width) * out_w


@triton.jit
def _pick(sample: tl.tensor, multiplier: tl.constexpr, count: tl.tensor) -> tl.tensor:
    """Numbers spread evenly below `count`."""
    return (((sample.to(tl.int64) * multiplier) & 0xFFFFFF) * count) >> 24


@Kernel
def _survey(
    out: tl.tensor, work: tl.tensor, index: tl.tensor,
    outer: tl.int64, terms: tl.int64, width: tl.int64, size: tl.int64, blocks_to_clear: tl.int64,
    out_o: tl.int64, out_n: tl.int64, out_w: tl.int64, index_o: tl.int64, index_e: tl.int64, index_w: tl.int64,
    WRAP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Clear the workspace, look for -0 among the old values, and sample the index."""
    program, programs, at = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    saw = (work + SAW_NEGATIVE_ZERO).to(tl.pointer_type(tl.int8))
    if program == 0:
        tl.store(work + at, 0, at < SAW_NEGATIVE_ZERO)
        tl.store(saw + tl.arange(0, SURVEYORS), 0, tl.arange(0, SURVEYORS) >= programs)
        tl.store(work + TABLE + tl.arange(0, SLOTS // 2), 0)
        tl.debug_barrier()
        # A slot goes to the last sample that lands on it, so mostly to its most popular destination.
        sample = tl.arange(0, 2 * SLOTS)
        o, e, w = _pick(sample, 0xC13FA9, outer), _pick(sample, 0x9E3779, terms), _pick(sample, 0x91E10D, width)
        n, valid = load_index(index + o * index_o + e * index_e + w * index_w, sample >= 0, size, WRAP)
        destination = ((o * size + n) * width + w).to(tl.int32)
        tl.store(_slot(work, destination)[1], destination + 1, valid)
    for block in range(program, blocks_to_clear.to(tl.int32), programs):
        tl.store(work + COPY_BINS + block * BLOCK + at, 0)
    plane, seen = (outer * size * width).to(tl.int32), at < 0
    for start in range(program * BLOCK, plane, programs * BLOCK):
        d = start + at
        old = widen(tl.load(out + _offsets(d, size, width, out_o, out_n, out_w), d < plane))
        seen |= (d < plane) & _is_negative_zero(old)
    tl.store(saw + program, tl.max(seen.to(tl.int32)).to(tl.int8))


@Kernel
def _deposit(
    src: tl.tensor, work: tl.tensor, index: tl.tensor,
    outer: tl.int64, terms: tl.int64, width: tl.int64, size: tl.int64,
    src_o: tl.int64, src_e: tl.int64, src_w: tl.int64, index_o: tl.int64, index_e: tl.int64, index_w: tl.int64,
    WRAP: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr, ALONG: tl.constexpr, ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    BINS: tl.constexpr = 256 // SPAN
    PLANES: tl.constexpr = COPY_BINS + BINS * COPIES * SLOTS
    plane = (outer * size * width).to(tl.int32)
    o, e, w, live = coordinates(tl.program_id(0), outer, terms, width, BLOCK, ALONG, ACROSS)
    x = widen(tl.load(src + o * src_o + e * src_e + w * src_w, live))
    n, valid = load_index(index + o * index_o + e * index_e + w * index_w, live, size, WRAP)
    destination = (o.to(tl.int32) * size.to(tl.int32) + n.to(tl.int32)) * width.to(tl.int32) + w.to(tl.int32)

    bits = x.to(tl.int32, bitcast=True)
    exponent = (bits >> 23) & 255
    finite = exponent != 255
    mantissa = (bits & 0x7FFFFF) | tl.where(exponent > 0, 0x800000, 0)
    exponent = tl.maximum(exponent, 1)
    shifted = tl.where(bits < 0, -mantissa, mantissa).to(tl.int64) << (exponent % SPAN).to(tl.int64)
    which = exponent // SPAN
    adds = valid & finite & (mantissa != 0)

    slot, owner = _slot(work, destination)
    popular = tl.load(owner) == destination + 1
    copy = (e.to(tl.int32) + tl.program_id(0)) & (COPIES - 1)
    word = tl.where(popular, COPY_BINS + (which * COPIES + copy) * SLOTS + slot, PLANES + which * plane + destination)
    tl.atomic_add(work + word, shifted, adds, sem="relaxed")

    # The sign of a zero total shows only where the old value is -0.
    signs_matter = tl.max((tl.load(work + SAW_NEGATIVE_ZERO + tl.arange(0, SURVEYORS // 8)) != 0).to(tl.int32)) != 0
    flags = tl.where(finite, 0, tl.where(x < 0, 0, PLUS_INFINITY) | tl.where(x > 0, 0, MINUS_INFINITY))
    flags |= tl.where(signs_matter & ~_is_negative_zero(x), NOT_NEGATIVE_ZERO, 0)
    flags = tl.where(valid, flags, 0)
    if tl.max(flags) != 0:
        flagged = work + PLANES + BINS * plane + destination
        new = (flags & ~tl.load(flagged, flags != 0, other=0, cache_modifier=".cg").to(tl.int32)) != 0
        tl.atomic_or(flagged, flags.to(tl.int64), new, sem="relaxed")

    # Real data fills a few bins, and the last pass reads only those.
    _raise_to(work + ABOVE_HIGHEST, tl.max(tl.where(adds, which + 1, 0)))
    _raise_to(work + FROM_LOWEST, tl.max(tl.where(adds, BINS - which, 0)))
    assert_in_range(valid, live)


@triton.jit
def _raise_to(note: tl.tensor, value: tl.tensor) -> None:
    if tl.load(note) < value:
        tl.atomic_max(note, value.to(tl.int64), sem="relaxed")


@Kernel
def _collect(
    out: tl.tensor, work: tl.tensor,
    outer: tl.int64, size: tl.int64, width: tl.int64, out_o: tl.int64, out_n: tl.int64, out_w: tl.int64,
    SPAN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    BINS: tl.constexpr = 256 // SPAN
    d, plane = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), outer * size * width
    offset, live = _offsets(d, size, width, out_o, out_n, out_w), d < plane
    planes = work + COPY_BINS + BINS * COPIES * SLOTS + d
    slot, owner = _slot(work, d)
    popular = tl.load(owner) == d + 1
    flags = tl.load(planes + BINS * plane, live, other=0)
    old = widen(tl.load(out + offset, live))

    total = tl.zeros((BLOCK,), tl.float64)
    for which in range(BINS - tl.load(work + FROM_LOWEST), tl.load(work + ABOVE_HIGHEST)):
        exact = tl.load(planes + which * plane, live, other=0)
        for copy in tl.static_range(COPIES):
            exact += tl.load(work + COPY_BINS + (which * COPIES + copy) * SLOTS + slot, popular, other=0)
        unit = ((tl.zeros((BLOCK,), tl.int64) + which * SPAN + (1023 - 150)) << 52).to(tl.float64, bitcast=True)
        total += exact.to(tl.float64) * unit
    total = tl.where((flags & PLUS_INFINITY) != 0, total + float("inf"), total)
    total = tl.where((flags & MINUS_INFINITY) != 0, total - float("inf"), total)
    changed = (total != 0) | ((flags & NOT_NEGATIVE_ZERO) != 0)
    store_rounded(out + offset, (old.to(tl.float64) + total).to(tl.float32), live & changed)


@kernel_for(reference.fixed_point_sum)
@side_by_side
def fixed_point_sum(out: Tensor, index: Tensor, src: Tensor, wrap: bool) -> None:
    """Add the terms in any order, to the bits of `reference.fixed_point_sum`. `out` has under 2**24 elements."""
    outer, terms, width = src.shape
    size, span = out.size(1), bin_span(terms)
    bins, destinations = 256 // span, outer * size * width
    to_clear = blocks(bins * _COPIES * _SLOTS + (bins + 1) * destinations, BLOCK)
    work = src.new_empty(_HEAD + to_clear * BLOCK, dtype=torch.int64)
    sizes, out_strides, index_strides = (outer, terms, width, size), out.stride(), shared_strides(index)
    programs = min(blocks(to_clear, 8), _SURVEYORS)
    _survey(programs, WARPS, out, work, index, *sizes, to_clear, *out_strides, *index_strides, wrap, BLOCK)
    programs, *tile = tiling(src.shape, BLOCK)
    _deposit(programs, WARPS, src, work, index, *sizes, *src.stride(), *index_strides, wrap, span, BLOCK, *tile)
    _collect(blocks(destinations, 256), 4, out, work, outer, size, width, *out_strides, span, 256)
