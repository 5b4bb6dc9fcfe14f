"""A call's words, and dropout, each in one launch."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import accumulator_of, aligned, store_quickly, widen
from samebits.ops._core.kernels.launch import Kernel, blocks, float_bits
from samebits.ops.random.kernels.philox import words_in_order
from samebits.ops.random.reference import words as reference
from samebits.ops.random.reference.philox import Key

_LIST_LENGTH = tl.constexpr(reference.LIST_LENGTH)
BLOCK, WARPS = 1024, 4


@Kernel
def _fill_words(
    out: tl.tensor, width: tl.int64, seed: tl.int64, call: tl.int64, first: tl.int64, BLOCK: tl.constexpr
) -> None:
    program, count = tl.program_id(0).to(tl.int64), tl.cdiv(width, BLOCK)
    row, start = program // count, program % count * BLOCK
    words = words_in_order(seed, call, ((first + row * _LIST_LENGTH + start) >> 2) + tl.arange(0, BLOCK // 4))
    at, whole = start + tl.arange(0, BLOCK), aligned(width, 4)
    tl.store(out + row * whole + at, words.to(tl.int32, bitcast=True), at < whole)


@triton.jit
def _keep(
    kept: tl.tensor, out: tl.tensor, x: tl.tensor, at: tl.tensor, inside: tl.tensor, keep: tl.tensor, scale: tl.tensor
) -> None:
    tl.store(kept + at, keep.to(tl.uint8), inside)
    if x is not None:
        factor = tl.where(keep, accumulator_of(scale, x), 0.0)
        store_quickly(out + at, widen(tl.load(x + at, inside)) * factor, inside)


@Kernel
def _drop(
    kept: tl.tensor, out: tl.tensor, x: tl.tensor,
    count: tl.int64, seed: tl.int64, call: tl.int64, threshold: tl.int64, scale: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    start = tl.program_id(0).to(tl.int64) * BLOCK
    keep = words_in_order(seed, call, (start >> 2) + tl.arange(0, BLOCK // 4)).to(tl.int64) >= threshold
    at = start + tl.arange(0, BLOCK)
    # Only a mask that is known to be full allows wide loads.
    if start + BLOCK <= count:
        _keep(kept, out, x, at, tl.full((BLOCK,), 1, tl.int1), keep, scale)
    else:
        _keep(kept, out, x, at, at < count, keep, scale)


@kernel_for(reference.fill)
def fill(out: Tensor, key: Key, first: int) -> None:
    rows, width = out.shape
    _fill_words(rows * blocks(width, BLOCK), WARPS, out, width, *key, first, BLOCK)


@kernel_for(reference.drop)
def drop(out: Tensor | None, kept: Tensor, x: Tensor | None, key: Key, threshold: int, scale: float) -> None:
    count = kept.numel()
    _drop(blocks(count, BLOCK), WARPS, kept.view(torch.uint8), out, x, count, *key, threshold, float_bits(scale), BLOCK)
