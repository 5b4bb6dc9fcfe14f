"""Counts in equal bins, with integer atomics."""

from __future__ import annotations

import torch
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import accumulator_of, divide
from samebits.ops._core.kernels.launch import Kernel, blocks, float_bits
from samebits.ops.statistics.reference import histc as reference

BLOCK, WARPS = 2048, 8
# Few bins are fought over, so a program first counts several blocks by itself. That costs in proportion to the bins.
_OWN_BINS, _ROUNDS = (128, 1024), 8


@Kernel
def _count(
    counts: tl.tensor, x: tl.tensor, size: tl.int64, bins: tl.int64, low: tl.int64, high: tl.int64,
    OWN: tl.constexpr, ROUNDS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    start, end = accumulator_of(low, x), accumulator_of(high, x)
    many, own = bins.to(start.dtype), tl.zeros((OWN if OWN else 1,), tl.int32)
    top = tl.program_id(0).to(tl.int64) * (ROUNDS * BLOCK)
    for first in range(top, tl.minimum(top + ROUNDS * BLOCK, size), BLOCK):
        at = first + tl.arange(0, BLOCK)
        value = tl.load(x + at, at < size)
        inside = (at < size) & (value >= start) & (value <= end)
        place = divide((value - start) * many, end - start)
        place = tl.where(inside & (place == place), tl.minimum(place, many), 0)
        which = tl.minimum(place.to(tl.int32), bins.to(tl.int32) - 1)
        if OWN:
            own += tl.histogram(which, OWN, inside)
        else:
            tl.atomic_add(counts + which, 1, inside, sem="relaxed")
    if OWN:
        tl.atomic_add(counts + tl.arange(0, OWN), own.to(tl.int64), own > 0, sem="relaxed")


@kernel_for(reference.histc)
def histc(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    """The counts of `reference.histc.histc`. `x` is not empty, and there are under 2**30 bins."""
    counts, size = x.new_full((bins,), 0, dtype=torch.int64), x.size(0)
    own = next((room for room in _OWN_BINS if bins <= room), 0)
    programs = blocks(size, _ROUNDS * BLOCK)
    _count(programs, WARPS, counts, x, size, bins, float_bits(low), float_bits(high), own, _ROUNDS, BLOCK)
    return counts
