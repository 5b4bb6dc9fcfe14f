"""Finds the median of a row that fits in registers, one bit at a time from the top."""

from __future__ import annotations

from math import prod

import torch
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import widen
from samebits.ops._core.kernels.launch import Kernel, block_for, blocks
from samebits.ops.statistics.reference import median as reference

_LONGEST = 1 << 14
_FOR_A_WARP = 1024  # elements


@Kernel
def _select(
    values: tl.tensor, places: tl.tensor, x: tl.tensor, count: tl.int64, length: tl.int64, inner: tl.int64,
    SKIP_NAN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    start, exists = x + row // inner * length * inner + row % inner, row < count
    live = exists[:, None] & (at < length)
    value = widen(tl.load(start[:, None] + at * inner, live, other=0))
    missing = live & (value != value)
    # Signed integers in the order of the values. NaN and what lies past the end come last.
    bits = value.to(tl.int32, bitcast=True)
    key = tl.where(live & ~missing, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), 0x7FFFFFFF)
    nans = tl.sum(missing.to(tl.int32), 1)
    below = tl.maximum(length.to(tl.int32) - 1 - nans, 0) // 2

    found = tl.where(tl.sum((key < 0).to(tl.int32), 1) <= below, 0, -0x7FFFFFFF - 1)
    for bit in range(30, -1, -1):
        more = found + (1 << bit)
        found = tl.where(tl.sum((key < more[:, None]).to(tl.int32), 1) <= below, more, found)
    if not SKIP_NAN:
        found = tl.where(nans > 0, 0x7FFFFFFF, found)
    place = tl.min(tl.where(key == found[:, None], at, BLOCK), 1).to(tl.int64)
    tl.store(places + row, place, exists)
    tl.store(values + row, tl.load(start + place * inner, exists), exists)


@kernel_for(reference.median)
def median(x: Tensor, dim: int, skip_nan: bool) -> tuple[Tensor, Tensor]:
    """The results of `reference.median.median`."""
    length = x.size(dim)
    if x.dtype not in (torch.float32, torch.bfloat16, torch.float16) or length > _LONGEST or not x.numel():
        return reference.median(x, dim, skip_nan)
    shape = (*x.shape[:dim], 1, *x.shape[dim + 1 :])
    values, places = x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)
    block, count = max(block_for(length, _LONGEST), 32), prod(shape)
    rows, warps = max(_FOR_A_WARP // 4 // block, 1), max(block // _FOR_A_WARP, 1)
    sizes = count, length, prod(shape[dim:])
    _select(blocks(count, rows), warps, values, places, x.contiguous(), *sizes, skip_nan, rows, block)
    return values, places
