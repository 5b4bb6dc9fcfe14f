"""A matrix product for each group of rows, with no host sync. One program adds up each element, in order.

PyTorch's own kernel for bfloat16 on Hopper and Blackwell does the same, so the `native_` functions use it. It leaves
the rows after the last group unwritten, and on Blackwell the results of empty groups: they clear those.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import store_rounded
from samebits.ops._core.kernels.launch import ROCM, DotKernel, Kernel, block_for, blocks, vector_for
from samebits.ops.moe.reference import grouped as reference
from samebits.runtime import tf32

# By element size: warps, then a tile's rows and columns and the terms in one step. Three steps fit in 99 KiB.
TILES = {2: (8, 128, 128, 64), 4: (8, 128, 64, 32)}
CLEAR_PROGRAMS, CLEAR_BLOCK = 256, 2048


@triton.jit
def _bounds(offsets: tl.tensor, g: tl.tensor, groups: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where group g starts and ends. The rows after the last group count as one more."""
    start = tl.where(g > groups, rows, tl.load(offsets + g - 1, (g > 0) & (g <= groups), other=0).to(tl.int64))
    end = tl.where(g >= groups, rows, tl.load(offsets + g, g < groups, other=0).to(tl.int64))
    sound = (start >= 0) & (start <= end) & (end <= rows)
    tl.device_assert(sound, "samebits: offsets must ascend from 0 to at most the number of rows")
    return tl.where(sound, start, 0), tl.where(sound, end, 0)


@DotKernel
def _grouped_product(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, offsets: tl.tensor,
    rows: tl.int64, groups: tl.int64, inner_vectors: tl.int64, vectors: tl.int64,
    INNER_LAST: tl.constexpr, PRECISION: tl.constexpr, VECTOR: tl.constexpr, GROUPS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    inner, width = inner_vectors.to(tl.int32) * VECTOR, vectors.to(tl.int32) * VECTOR
    across = tl.cdiv(width, COLUMNS)
    tile = tl.program_id(0) // across
    starts, ends = _bounds(offsets, tl.arange(0, GROUPS), groups, rows)
    tiles = tl.cdiv(ends - starts, ROWS).to(tl.int32)
    before = tl.cumsum(tiles, 0) <= tile
    g = tl.sum(before.to(tl.int32))
    # The grid allows for a part-filled tile in every group.
    if g <= groups:
        start, end = _bounds(offsets, g, groups, rows)
        r = start + (tile - tl.sum(tl.where(before, tiles, 0))).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        c = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        i, line = tl.arange(0, STEP), (inner_vectors if INNER_LAST else vectors) * VECTOR
        left = x + r * inner + i[None, :]
        right = weight + g.to(tl.int64) * inner * width
        right += c * line + i[:, None] if INNER_LAST else i[:, None] * line + c
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for done in range(0, tl.where(g < groups, inner, 0), STEP):
            a = tl.load(left, (r < end) & (i[None, :] < inner - done), other=0)
            b = tl.load(right, (c < width) & (i[:, None] < inner - done), other=0)
            total = tl.dot(a, b, total, input_precision=PRECISION)
            left += STEP
            right += STEP if INNER_LAST else STEP * line
        store_rounded(out + r * width + c, total, (r < end) & (c < width))


@DotKernel
def _grouped_outer(
    out: tl.tensor, a: tl.tensor, b: tl.tensor, offsets: tl.tensor,
    rows: tl.int64, groups: tl.int64, a_vectors: tl.int64, b_vectors: tl.int64,
    PRECISION: tl.constexpr, VECTOR: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    height, width = a_vectors.to(tl.int32) * VECTOR, b_vectors.to(tl.int32) * VECTOR
    down, across = tl.cdiv(height, ROWS), tl.cdiv(width, COLUMNS)
    g = tl.program_id(0) // (down * across)
    i = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    c = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start, end = _bounds(offsets, g, groups, rows)
    r, count = tl.arange(0, STEP), (end - start).to(tl.int32)
    left, right = a + (start + r[None, :]) * height + i, b + (start + r[:, None]) * width + c
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, count, STEP):
        x = tl.load(left, (i < height) & (r[None, :] < count - done), other=0)
        y = tl.load(right, (c < width) & (r[:, None] < count - done), other=0)
        total = tl.dot(x, y, total, input_precision=PRECISION)
        left += a_vectors * (STEP * VECTOR)
        right += b_vectors * (STEP * VECTOR)
    store_rounded(out + (g.to(tl.int64) * height + i) * width + c, total, (i < height) & (c < width))


def _packed(x: Tensor) -> Tensor:
    """Dense and aligned, so that strides and addresses cannot choose another kernel. Most tensors already are."""
    if not x.is_contiguous() or x.data_ptr() % 16:
        return x.clone(memory_format=torch.contiguous_format)
    # A dimension of one may have any stride.
    return x.view(-1).view(x.shape) if 1 in x.shape else x


def _packed_either_way(weight: Tensor) -> Tensor:
    return _packed(weight.mT).mT if weight.stride(1) == 1 else _packed(weight)


def _precision(x: Tensor) -> str:
    # Of AMD's GPUs, Triton compiles "tf32" for one generation only.
    return "tf32" if x.dtype == torch.float32 and tf32.allowed("matmul") and not ROCM else "ieee"


@kernel_for(reference.product)
def product(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    x, weight = _packed(x), _packed_either_way(weight)
    rows, (groups, inner, width) = x.size(0), weight.shape
    out, inner_last, vector = x.new_empty(rows, width), weight.stride(1) == 1, vector_for(x, inner, width)
    warps, height, columns, step = TILES[x.element_size()]
    _grouped_product(
        (blocks(rows, height) + groups) * blocks(width, columns), warps, out, x, weight, offsets,
        rows, groups, inner // vector, width // vector,
        inner_last, _precision(x), vector, block_for(groups + 1, 1 << 20), height, columns, step,
    )  # fmt: skip
    return out


@kernel_for(reference.outer)
def outer(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    (rows, height), width, groups = a.shape, b.size(1), offsets.size(0)
    out, vector = a.new_empty(groups, height, width), vector_for(a, height, width)
    warps, down, across, step = TILES[a.element_size()]
    _grouped_outer(
        groups * blocks(height, down) * blocks(width, across), warps, out, _packed(a), _packed(b), offsets,
        rows, groups, height // vector, width // vector, _precision(a), vector, down, across, step,
    )  # fmt: skip
    return out


@Kernel
def _clear_unwritten(
    out: tl.tensor, offsets: tl.tensor, rows: tl.int64, groups: tl.int64, vectors: tl.int64,
    TAIL: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Zero the rows after the last group, or else the matrices of empty groups. Each has `vectors` times 8 elements."""
    program, size = tl.program_id(0), vectors * 8
    if TAIL:
        # Only for the assertion: PyTorch's kernel takes the offsets on trust.
        for g in range(program, groups, tl.num_programs(0)):
            _bounds(offsets, g, groups, rows)
        start, end = _bounds(offsets, groups, groups, rows)
        first, last, step = start * size + program * BLOCK, end * size, tl.num_programs(0) * BLOCK
    else:
        start, end = _bounds(offsets, program, groups, rows)
        first, last, step = program * size, (program + (start == end).to(tl.int32)) * size, BLOCK
    for done in range(first, last, step):
        at = tl.multiple_of(done, 8) + tl.arange(0, BLOCK)
        tl.store(out + at, tl.zeros((BLOCK,), out.dtype.element_ty), at < last)


def native_product(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """`product`, for widths that are multiples of 8."""
    out = functional.grouped_mm(_packed(x), _packed_either_way(weight), offs=offsets.int())
    _clear_unwritten(CLEAR_PROGRAMS, 4, out, offsets, x.size(0), offsets.size(0), out.size(1) // 8, True, CLEAR_BLOCK)
    return out


def native_outer(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """`outer`, for widths that are multiples of 8."""
    out, groups = functional.grouped_mm(_packed(a).T, _packed(b), offs=offsets.int()), offsets.size(0)
    _clear_unwritten(groups, 4, out, offsets, a.size(0), groups, out.stride(0) // 8, False, CLEAR_BLOCK)
    return out
