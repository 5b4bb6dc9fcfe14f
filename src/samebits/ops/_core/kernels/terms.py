"""Kernels with one thread for each term: sort keys, integer sums and plain writes."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.launch import Kernel, block_for, blocks
from samebits.ops._core.reference import terms as reference

BLOCK = 1024
WARPS = 4


def tiling(shape: torch.Size, block: int = BLOCK) -> tuple[int, int, int]:
    """Programs for an [outer, terms, width] grid, and their extent along terms and width."""
    outer, terms, width = shape
    across = block_for(width, block)
    along = block // across if outer == 1 else block_for(terms, block // across)
    return blocks(outer, block // across // along) * blocks(terms, along) * blocks(width, across), along, across


def shared_strides(index: Tensor) -> tuple[int, int, int]:
    """Strides that repeat a tensor along its dimensions of size 1."""
    (outer, _, width), (s0, s1, s2) = index.shape, index.stride()
    return s0 if outer > 1 else 0, s1, s2 if width > 1 else 0


@triton.jit
def coordinates(
    program: tl.tensor,
    outer: tl.tensor,
    terms: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    ALONG: tl.constexpr,
    ACROSS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The (o, e, w) of a program's tile, and which of them exist."""
    across = tl.cdiv(width, ACROSS).to(tl.int32)
    along = tl.cdiv(terms, ALONG).to(tl.int32)
    lane = tl.arange(0, BLOCK)
    w = (program % across).to(tl.int64) * ACROSS + lane % ACROSS
    e = (program // across % along).to(tl.int64) * ALONG + lane // ACROSS % ALONG
    o = (program // across // along).to(tl.int64) * (BLOCK // ACROSS // ALONG) + lane // (ACROSS * ALONG)
    return o, e, w, (o < outer) & (e < terms) & (w < width)


@triton.jit
def load_index(pointer: tl.tensor, live: tl.tensor, size: tl.tensor, WRAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Indices, and the mask of those that may be followed."""
    n = tl.load(pointer, live, other=0).to(tl.int64)
    if WRAP:
        n = tl.where(n < 0, n + size, n)
    return n, live & (n.to(tl.uint64) < size.to(tl.uint64))


@triton.jit
def assert_in_range(valid: tl.tensor, live: tl.tensor) -> None:
    tl.device_assert(valid == live, "samebits: index out of bounds")


@Kernel
def _per_term(
    out: tl.tensor, index: tl.tensor, src: tl.tensor, claims: tl.tensor,
    outer: tl.int64, terms: tl.int64, width: tl.int64, size: tl.int64,
    out_o: tl.int64, out_n: tl.int64, out_w: tl.int64,
    index_o: tl.int64, index_e: tl.int64, index_w: tl.int64,
    src_o: tl.int64, src_e: tl.int64, src_w: tl.int64,
    claim_o: tl.int64, claim_n: tl.int64, claim_w: tl.int64,
    JOB: tl.constexpr, WRAP: tl.constexpr, BLOCK: tl.constexpr, ALONG: tl.constexpr, ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    if JOB == "claim":
        # Late terms first: most of the others then see that they have lost, and skip the atomic.
        program = tl.num_programs(0) - 1 - program
    o, e, w, live = coordinates(program, outer, terms, width, BLOCK, ALONG, ACROSS)
    n, valid = load_index(index + o * index_o + e * index_e + w * index_w, live, size, WRAP)
    assert_in_range(valid, live)
    if JOB == "keys":
        key = tl.where(valid, (o * size + n) * width + w, outer * size * width)
        tl.store(out + (o * terms + e) * width + w, key.to(out.dtype.element_ty), live)
    else:
        target = out + o * out_o + n * out_n + w * out_w
        if JOB == "claim":
            ahead = valid & (tl.load(target, valid, cache_modifier=".cg") < e)
            tl.atomic_max(target, e.to(out.dtype.element_ty), ahead, sem="relaxed")
        else:
            if claims is not None:
                valid = valid & (tl.load(claims + o * claim_o + n * claim_n + w * claim_w, valid) == e)
            x = tl.load(src + o * src_o + e * src_e + w * src_w, valid)
            if JOB == "add":
                tl.atomic_add(target, x, valid, sem="relaxed")
            else:
                tl.store(target, x, valid)


def _run(
    job: str, out: Tensor, index: Tensor, src: Tensor | None, claims: Tensor | None, size: int, wrap: bool
) -> None:
    shape = index.shape if src is None else src.shape
    programs, along, across = tiling(shape)
    unused = (0, 0, 0)
    _per_term(
        programs, WARPS, out, index, src, claims, *shape, size,
        *(unused if job == "keys" else out.stride()), *shared_strides(index),
        *(unused if src is None else src.stride()), *(unused if claims is None else shared_strides(claims)),
        job, wrap, BLOCK, along, across,
    )  # fmt: skip


@kernel_for(reference.keys)
def keys(index: Tensor, size: int, wrap: bool, dtype: torch.dtype) -> Tensor:
    """Flat destinations. An index out of range gets the key after the last, so that it joins no segment."""
    out = index.new_empty(index.numel(), dtype=dtype)
    if index.numel():
        _run("keys", out, index, None, None, size, wrap)
    return out


@kernel_for(reference.integer_sum)
def integer_sum(out: Tensor, index: Tensor, src: Tensor, wrap: bool) -> None:
    """Integer atomics: their order cannot show."""
    _run("add", out, index, src, None, out.size(1), wrap)


@kernel_for(reference.last_write)
def last_write(out: Tensor, index: Tensor, src: Tensor, wrap: bool, contested: bool) -> None:
    """Terms claim their destination with an integer maximum of their position, and the winner writes."""
    size, claims = out.size(1), None
    if contested:
        outer, terms, width = index.shape
        claims = index.new_full((outer, size, width), -1, dtype=torch.int32 if terms < 2**31 else torch.int64)
        _run("claim", claims, index, None, None, size, wrap)
    _run("write", out, index, src, claims, size, wrap)


@Kernel
def _join(
    out: tl.tensor, major: tl.tensor, minor: tl.tensor, count: tl.int64, majors: tl.int64, minors: tl.int64,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    e = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    high, high_valid = load_index(major + e, e < count, majors, True)
    low, low_valid = load_index(minor + e, e < count, minors, True)
    tl.store(out + e, tl.where(high_valid & low_valid, high * minors + low, majors * minors), e < count)


def join_indices(indices: list[Tensor], sizes: list[int], shape: tuple[int, ...]) -> Tensor:
    """One index of this shape for several dimensions. It is out of range wherever any of them is."""
    flat, *rest = ((x if x.shape == shape else x.expand(shape)).contiguous() for x in indices)
    size = sizes[0]
    for index, minors in zip(rest, sizes[1:], strict=True):
        major, flat = flat, flat.new_empty(shape, dtype=torch.int64)
        if count := flat.numel():
            _join(blocks(count, BLOCK), WARPS, flat, major, index, count, size, minors, BLOCK)
        size *= minors
    return flat


@Kernel
def _count_below(
    out: tl.tensor, ascending: tl.tensor, count: tl.int64, length: tl.int64, first: tl.int64, steps: tl.int64,
    end: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """With an `end`, the numbers are one more than each element, up to it."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    before = tl.load(ascending + i - 1, (end > 0) & (i > 0) & (i < count), other=-1).to(tl.int64)
    wanted = tl.where(end > 0, tl.minimum(before + 1, end), first + i)
    below = i * 0
    for step in range(steps):
        more = below + (tl.full((BLOCK,), 1, tl.int64) << (steps - 1 - step))
        inside = more <= length
        below = tl.where(inside & (tl.load(ascending + more - 1, inside) < wanted), more, below)
    tl.store(out + i, below.to(out.dtype.element_ty), i < count)


def _search(ascending: Tensor, first: int, count: int, end: int) -> Tensor:
    length = ascending.size(0)
    out = ascending.new_empty(count, dtype=torch.int32 if length < 2**31 else torch.int64)
    if count:
        _count_below(blocks(count, 256), 8, out, ascending, count, length, first, length.bit_length(), end, 256)
    return out


@kernel_for(reference.count_below)
def count_below(ascending: Tensor, first: int, count: int) -> Tensor:
    """A binary search for each number."""
    return _search(ascending, first, count, 0)


@kernel_for(reference.run_starts)
def run_starts(ascending: Tensor, end: int) -> Tensor:
    return _search(ascending, 0, ascending.size(0) + 1, end)
