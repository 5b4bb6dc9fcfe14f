"""The negative log-likelihood of a class for each pixel: a sum for each block, then a sum of those."""

from __future__ import annotations

import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import add_pairs, store_rounded, widen
from samebits.ops._core.kernels.launch import Kernel, blocks
from samebits.ops._core.kernels.terms import assert_in_range
from samebits.ops._core.reference.order import accumulator
from samebits.ops.losses.reference import nll_loss2d as reference
from samebits.ops.losses.reference.nll_loss2d import BLOCK, LANES

WARPS = 4


@Kernel
def _add_blocks(
    sums: tl.tensor, scores: tl.tensor, target: tl.tensor, weight: tl.tensor,
    size: tl.int64, pixels: tl.int64, classes: tl.int64, ignored: tl.int64,
    image_stride: tl.int64, class_stride: tl.int64, pixel_stride: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0).to(tl.int64)
    at = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    which = tl.load(target + at, at < size, other=0)
    kept = (at < size) & (which != ignored)
    valid = kept & (which >= 0) & (which < classes)
    assert_in_range(valid, kept)
    place = at // pixels * image_stride + which * class_stride + at % pixels * pixel_stride
    picked = widen(tl.load(scores + place, valid, other=0))
    weights = valid.to(picked.dtype) if weight is None else widen(tl.load(weight + which, valid, other=0))
    here = sums + 2 * block + tl.zeros((1, 1), tl.int64)
    tl.store(here, add_pairs(picked * weights, 1, BLOCK))
    tl.store(here + 1, add_pairs(weights, 1, BLOCK))


@Kernel
def _conclude(
    loss: tl.tensor, total_weight: tl.tensor, sums: tl.tensor, size: tl.int64, MEAN: tl.constexpr, LANES: tl.constexpr
) -> None:
    totals, counts = tl.zeros((1, LANES), tl.float64), tl.zeros((1, LANES), tl.float64)
    for first in range(0, size, LANES):
        at = first + tl.arange(0, LANES)[None, :]
        totals += tl.load(sums + 2 * at, at < size, other=0).to(tl.float64)
        counts += tl.load(sums + 2 * at + 1, at < size, other=0).to(tl.float64)
    total, count = 0 - add_pairs(totals, 1, LANES), add_pairs(counts, 1, LANES)
    wide: tl.constexpr = sums.dtype.element_ty
    if MEAN:
        total = total / count
    only = tl.zeros((1, 1), tl.int32)
    store_rounded(loss + only, total.to(wide), only == 0)
    store_rounded(total_weight + only, count.to(wide), only == 0)


@kernel_for(reference.nll_loss2d)
def nll_loss2d(
    scores: Tensor, target: Tensor, weight: Tensor | None, ignored: int, mean: bool
) -> tuple[Tensor, Tensor]:
    """The bits of `reference.nll_loss2d.nll_loss2d`. `target` and `weight` are contiguous, and nothing is empty."""
    (_, classes, pixels), programs = scores.shape, blocks(target.numel(), BLOCK)
    sums = scores.new_empty((programs, 2), dtype=accumulator(scores.dtype))
    _add_blocks(
        programs, WARPS, sums, scores, target, weight, target.numel(), pixels, classes, ignored, *scores.stride(), BLOCK
    )
    loss, total_weight = scores.new_empty(()), scores.new_empty(())
    _conclude(1, WARPS, loss, total_weight, sums, programs, mean, LANES)
    return loss, total_weight
