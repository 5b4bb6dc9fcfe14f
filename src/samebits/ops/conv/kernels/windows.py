"""Device functions that find a window's inputs and taps. An axis is a tuple of the fields of `geometry.Axis`.

Along an axis, the outputs of one phase form a *walk*: the j-th term of its q-th output multiplies the input at
`q * stride + offset + j * gap` by the tap `first + j * skip`. A plain convolution has one phase, with every tap.
"""

from __future__ import annotations

import triton
import triton.language as tl

from samebits.ops._core.kernels.arithmetic import as_index


@triton.jit
def quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Of numbers that aren't negative, which takes fewer instructions."""
    unsigned: tl.constexpr = tl.uint64 if a.dtype == tl.int64 else tl.uint32
    return (a.to(unsigned) // b.to(unsigned)).to(a.dtype)


@triton.jit
def _walk(axis: tl.tuple, phase: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tuple:
    """(size, terms, offset, gap, taps, first, skip)"""
    size, _, taps, stride, padding, dilation = axis
    zero = size * 0
    terms, offset, gap, first, skip = taps, -padding, dilation, zero, zero + 1
    if TRANSPOSED:
        terms, last = zero, zero
        for tap in range(taps):
            meets = (phase + padding - tap * dilation) % stride == 0
            first = tl.where(meets & (terms == 0), tap, first)
            last = tl.where(meets, tap, last)
            terms += meets.to(terms.dtype)
        skip = (last - first) // tl.maximum(terms - 1, 1)
        offset, gap = (phase + padding - first * dilation) // stride, -(skip * dilation // stride)
    return size, terms, offset, gap, taps, first, skip


@triton.jit
def locate(
    row: tl.tensor,
    phase: tl.tensor,
    numbers: tl.tuple,
    RANK: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:
    """For rows of a phase: the sample, the position in it, and whether the output has that position.

    Then, from the last axis to the first, each one's walk and where along it each row's window starts.
    """
    walks, starts = (), ()
    position, exists, below = row * 0, row >= 0, 1
    for at in tl.static_range(2, 2 - RANK, -1):
        axis = ()
        for field in tl.static_range(6):
            axis += (as_index(numbers[6 * at + field], WIDE),)
        length, stride = as_index(numbers[6 * at + 1], WIDE), as_index(numbers[6 * at + 3], WIDE)
        count = tl.cdiv(length, stride) if TRANSPOSED else length
        above = quotient(row, count)
        q, row = row - above * count, above
        walk = _walk(axis, phase % stride, TRANSPOSED)
        walks += (walk,)
        if TRANSPOSED:
            starts += (q + walk[2],)
            q, phase = q * stride + phase % stride, phase // stride
            exists &= q < length
        else:
            starts += (q * stride + walk[2],)
        position += q * below
        below *= length
    return row, position, exists, walks, starts


@triton.jit
def first_pixel(walks: tl.tuple, starts: tl.tuple, pixel: tl.tensor, RANK: tl.constexpr) -> tl.tensor:
    """Where each window starts among the input's pixels, counting from this sample. It may lie in the padding."""
    for at in tl.static_range(RANK - 1, -1, -1):
        pixel = pixel * walks[at][0] + starts[at]
    return pixel


@triton.jit
def count_terms(walks: tl.tuple, terms: tl.tensor, FROM: tl.constexpr, RANK: tl.constexpr) -> tl.tensor:
    for at in tl.static_range(FROM, RANK):
        terms *= walks[at][1]
    return terms


@triton.jit
def reach(
    walks: tl.tuple, starts: tl.tuple, term: tl.tensor, inside: tl.tensor, FROM: tl.constexpr, RANK: tl.constexpr
) -> tl.tuple:
    """For a term of the walks from FROM on: its pixel's distance from the first, its tap, and if it meets the input."""
    distance, tap, pixels, taps = term * 0, term * 0, 1, 1
    for at in tl.static_range(RANK):
        size, terms, _, gap, all_taps, first, skip = walks[at]
        if at >= FROM:
            j = term
            if at < RANK - 1:
                term = quotient(j, terms)
                j -= term * terms
            inside &= within(starts[at] + j * gap, size)
            distance += j * gap * pixels
            tap += (first + j * skip) * taps
        pixels *= size
        taps *= all_taps
    return distance, tap, inside


@triton.jit
def within(place: tl.tensor, size: tl.tensor) -> tl.tensor:
    """0 <= place < size, in one comparison."""
    unsigned: tl.constexpr = tl.uint64 if size.dtype == tl.int64 else tl.uint32
    return place.to(unsigned) < size.to(unsigned)


@triton.jit
def down_rows(offsets: tl.tensor) -> tl.tensor:
    """Has neighbouring threads take neighbouring rows, one element each. Releases of Triton differ in their default."""
    return tl.multiple_of(tl.max_contiguous(offsets, [offsets.shape[0], 1]), [1, 1])
