"""Keyed draws in one launch, with a program for each row."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.launch import Kernel, block_for
from samebits.ops.random.reference import keyed as reference

_UNIT = tl.constexpr(reference.UNIT)
_STEP, _FIRST, _SECOND = (tl.constexpr(each + 2**64) for each in (reference.STEP, reference.FIRST, reference.SECOND))
BLOCK = 8192


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * tl.full((), _FIRST, tl.uint64)
    x = (x ^ (x >> 27)) * tl.full((), _SECOND, tl.uint64)
    return x ^ (x >> 31)


@triton.jit
def _integers(row: tl.tensor, at: tl.tensor, width: tl.tensor, scale: tl.tensor) -> tl.tensor:
    weight = tl.load(row + at, at < width, other=0.0).to(tl.float32)
    return (weight.to(tl.float64) * scale + 0.5).to(tl.int64)


@Kernel
def _draw(
    chosen: tl.tensor, valid: tl.tensor, weights: tl.tensor, keys: tl.tensor, positions: tl.tensor,
    width: tl.int64, offset: tl.int64, seed: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    number = tl.program_id(0).to(tl.int64)
    row, lanes = weights + number * width, tl.arange(0, BLOCK)
    # An invalid weight counts as infinite.
    largest = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, width, BLOCK):
        weight = tl.load(row + first + lanes, first + lanes < width, other=0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.where(weight >= 0, weight, float("inf")))
    most = tl.max(largest, 0)
    sound = (most > 0) & (most < float("inf"))
    scale = tl.full((), _UNIT, tl.float64) / tl.where(sound, most, 1.0).to(tl.float64)
    sums = tl.zeros((BLOCK,), tl.int64)
    for first in range(0, width, BLOCK):
        sums += _integers(row, first + lanes, width, scale)
    total = tl.sum(sums, 0)

    step = tl.full((), _STEP, tl.uint64)
    key, position = tl.load(keys + number), tl.load(positions + number) + offset
    bits = _mix(_mix(key.to(tl.uint64) * step + seed.to(tl.int64).to(tl.uint64)) + position.to(tl.uint64) * step)
    uniform = (bits >> 11).to(tl.int64).to(tl.float64) * tl.full((), 2.0**-53, tl.float64)
    left = tl.minimum((uniform * total.to(tl.float64)).to(tl.int64), total - 1)

    # Pass over whole blocks, so that only the one that holds the target needs a scan.
    start = tl.zeros((), tl.int64)
    share = tl.sum(_integers(row, start + lanes, width, scale), 0)
    while (share <= left) & (start + BLOCK < width):
        left -= share
        start += BLOCK
        share = tl.sum(_integers(row, start + lanes, width, scale), 0)
    running = tl.cumsum(_integers(row, start + lanes, width, scale), 0)
    tl.store(chosen + number, tl.where(sound, start + tl.sum((running <= left).to(tl.int32), 0), 0))
    tl.store(valid + number, sound)


@kernel_for(reference.draw)
def draw(weights: Tensor, keys: Tensor, positions: Tensor, offset: int, seed: int) -> tuple[Tensor, Tensor]:
    rows, width = weights.shape
    chosen, valid = keys.new_empty(rows), keys.new_empty(rows, dtype=torch.bool)
    block = max(block_for(width, BLOCK), 512)
    _draw(rows, block // 512, chosen, valid, weights, keys, positions, width, offset, seed, block)
    return chosen, valid
