"""Cross-entropy in one pass over the logits, and its gradient in another. `reference.cross_entropy` has the formulas.

A row is dealt to BLOCK accumulators, each with a running peak and a sum. They take UNROLL logits at a time, and are
added in pairs at the end. So threads exchange nothing in the loop, and a row's bits depend on its own values only.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import accumulator_of, divide, store_rounded, widen
from samebits.ops._core.kernels.launch import Kernel, block_for, blocks, float_bits, vector_for
from samebits.ops._core.reference.order import accumulator
from samebits.ops.losses.reference import cross_entropy as reference
from samebits.ops.losses.reference.cross_entropy import Objective
from samebits.runtime import level
from samebits.runtime.level import Level

# Warps, BLOCK and UNROLL. In the first two, BLOCK and UNROLL decide the bits.
FORWARD = 4, 1024, 4
# Wide programs keep few rows in flight, so that much of the second pass is served from the cache.
BOTH = 16, 4096, 4
BACKWARD = 4, 1024, 4
RESCALE = 4, 2048, 8


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    # One instruction, where `tl.exp` takes several to keep subnormal results.
    return tl.exp(x) if x.dtype == tl.float64 else tl.exp2(x * 1.4426950408889634)


@triton.jit
def _sum(x: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """A sum of two has one order, whatever the layout."""
    for depth in tl.static_range(1, 15):
        if BLOCK >> depth > 0:
            x = tl.sum(tl.reshape(x, (BLOCK >> depth, 2)), 1)
    return tl.sum(x, 0)


@triton.jit
def _load(
    row: tl.tensor, first: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr, UNROLL: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """UNROLL loads, all in flight before the first is needed."""
    found = ()
    for u in tl.static_range(UNROLL):
        at = first + u * BLOCK + tl.arange(0, BLOCK)
        found += (widen(tl.load(row + at, at < width, other=float("-inf"))),)
    return found


@triton.jit
def _store_gradient(
    out: tl.tensor, row: tl.tensor, first: tl.tensor, width: tl.tensor, column: tl.tensor, counted: tl.tensor,
    peak: tl.tensor, exps: tl.tensor, weight: tl.tensor, smoothing: tl.tensor, z_loss: tl.tensor, size: tl.tensor,
    BLOCK: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    # An ignored row is not read, and each of its terms is zero.
    found = _load(row, first, width * counted.to(tl.int32), BLOCK, UNROLL)
    share = tl.where(counted, divide(weight * (1 + 2 * z_loss * (peak + tl.log(exps))), exps), 0)
    spread = tl.where(counted, divide(weight * smoothing, size.to(peak.dtype)), 0)
    own = tl.where(counted, spread + weight * (1 - smoothing), 0)
    for u in tl.static_range(UNROLL):
        at = first + u * BLOCK + tl.arange(0, BLOCK)
        store_rounded(out + at, _exp(found[u] - peak) * share - tl.where(at == column, own, spread), at < width)


@triton.jit
def _column(label: tl.tensor, start: tl.tensor, width: tl.tensor) -> tl.tensor:
    """The target's column, or -1 if it is in another shard."""
    return tl.where((label >= start) & (label - start < width), label - start, -1).to(tl.int32)


@Kernel
def _loss_rows(
    losses: tl.tensor, statistics: tl.tensor, logits: tl.tensor, target: tl.tensor, weights: tl.tensor,
    rows: tl.int64, vectors: tl.int64, stride: tl.int64, weight_stride: tl.int64,
    ignored: tl.int64, smoothing_bits: tl.int64, z_bits: tl.int64, size: tl.int64, start: tl.int64,
    SMOOTH: tl.constexpr, VECTOR: tl.constexpr, BLOCK: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    # The width and the stride arrive in units of VECTOR, which shows the compiler that wide loads are aligned.
    r, width = tl.program_id(0).to(tl.int64), vectors.to(tl.int32) * VECTOR
    row, label = logits + r * stride * VECTOR, tl.load(target + r).to(tl.int64)
    counted, column = label != ignored, _column(label, start, width)
    sound = ~counted | ((label >= 0) & (label < size))
    tl.device_assert(sound, "samebits: a target is outside the vocabulary")
    picked = widen(tl.load(row + column, counted & (column >= 0), other=0))
    smoothing, z_loss = accumulator_of(smoothing_bits, logits), accumulator_of(z_bits, logits)

    # The lowest finite number, so that masked logits give 0 and not NaN.
    LOWEST: tl.constexpr = -1.7976931348623157e308 if picked.dtype == tl.float64 else -3.4028234663852886e38
    peaks = tl.full((BLOCK,), LOWEST, picked.dtype)
    sums, totals = tl.zeros((BLOCK,), picked.dtype), tl.zeros((BLOCK,), picked.dtype)
    for first in range(0, width * counted.to(tl.int32), BLOCK * UNROLL):
        found, higher = _load(row, first, width, BLOCK, UNROLL), peaks
        for u in tl.static_range(UNROLL):
            higher = tl.maximum(higher, found[u])
        sums *= _exp(peaks - higher)
        peaks = higher
        for u in tl.static_range(UNROLL):
            sums += _exp(found[u] - peaks)
            if SMOOTH:
                totals += tl.where(first + u * BLOCK + tl.arange(0, BLOCK) < width, found[u], 0)
    peak = tl.max(peaks, 0)
    exps = _sum(sums * _exp(peaks - peak), BLOCK)

    log_exps, total = tl.log(exps), tl.zeros((), picked.dtype)
    loss = peak - picked + log_exps
    if SMOOTH:
        total = _sum(totals, BLOCK)
        loss = (1 - smoothing) * loss + smoothing * (peak - divide(total, size.to(total.dtype)) + log_exps)
    loss += z_loss * (peak + log_exps) * (peak + log_exps)
    tl.store(losses + r, tl.where(sound, tl.where(counted, loss, 0), float("nan")))
    tl.store(statistics + r, tl.where(counted, peak, 0))
    tl.store(statistics + rows + r, exps)
    tl.store(statistics + 2 * rows + r, picked)
    tl.store(statistics + 3 * rows + r, total)

    if weights is not None:
        weight, steps = tl.load(weights + r * weight_stride), tl.cdiv(width, BLOCK * UNROLL)
        # Every thread must have the target's logit before one overwrites it.
        tl.debug_barrier()
        for step in range(steps):
            # From the end, which was read last.
            _store_gradient(
                row, row, (steps - 1 - step) * (BLOCK * UNROLL), width, column, counted,
                peak, exps, weight, smoothing, z_loss, size, BLOCK, UNROLL,
            )  # fmt: skip


@Kernel
def _loss_gradient(
    out: tl.tensor, statistics: tl.tensor, logits: tl.tensor, target: tl.tensor, weights: tl.tensor,
    rows: tl.int64, vectors: tl.int64, stride: tl.int64, out_stride: tl.int64, weight_stride: tl.int64,
    ignored: tl.int64, smoothing_bits: tl.int64, z_bits: tl.int64, size: tl.int64, start: tl.int64,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    width = vectors.to(tl.int32) * VECTOR
    across = tl.cdiv(width, BLOCK * UNROLL)
    r, first = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * (BLOCK * UNROLL)
    label = tl.load(target + r).to(tl.int64)
    _store_gradient(
        out + r * out_stride * VECTOR, logits + r * stride * VECTOR, first, width,
        _column(label, start, width), label != ignored,
        tl.load(statistics + r), tl.load(statistics + rows + r), tl.load(weights + r * weight_stride),
        accumulator_of(smoothing_bits, logits), accumulator_of(z_bits, logits), size, BLOCK, UNROLL,
    )  # fmt: skip


@Kernel
def _rescale(
    out: tl.tensor, x: tl.tensor, factor: tl.tensor, vectors: tl.int64,
    IN_PLACE: tl.constexpr, VECTOR: tl.constexpr, BLOCK: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    by = tl.load(factor)
    # A loss is usually the last step, so the factor is 1. The host can't know that without waiting.
    if not IN_PLACE or by != 1:
        for step in range(STEPS):
            at = (tl.program_id(0).to(tl.int64) * STEPS + step) * BLOCK + tl.arange(0, BLOCK)
            live = at < vectors * VECTOR
            store_rounded(out + at, widen(tl.load(x + at, live)) * by, live)


def _fitted(tile: tuple[int, int, int], width: int) -> tuple[int, int, int]:
    """Short rows take a narrower tile, of which there are few, so that little is compiled."""
    warps, block, unroll = tile
    narrow = min(max(block_for(blocks(width, unroll), block), 256), block)
    return max(warps * narrow // block, 1), narrow, unroll


def _numbers(objective: Objective) -> tuple[int, ...]:
    ignored, smoothing, z_loss, size, start = objective
    return ignored, float_bits(smoothing), float_bits(z_loss), size, start


@kernel_for(reference.forward)
def forward(
    logits: Tensor, target: Tensor, objective: Objective, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Columns and targets must be adjacent in memory, here and in `backward`."""
    (rows, width), stride, wide = logits.shape, logits.stride(0), accumulator(logits.dtype)
    losses, statistics = logits.new_empty(rows, dtype=wide), logits.new_empty(4, rows, dtype=wide)
    if rows:
        # Across batches a loss has the same bits with and without its gradient.
        warps, block, unroll = _fitted(FORWARD if weights is None or level.current >= Level.BATCHES else BOTH, width)
        vector = vector_for(logits, width, stride)
        _loss_rows(
            rows, warps, losses, statistics, logits, target, weights,
            rows, width // vector, stride // vector, 0 if weights is None else weights.stride(0), *_numbers(objective),
            objective.smoothing > 0, vector, block, unroll,
        )  # fmt: skip
    return losses, statistics


@kernel_for(reference.backward)
def backward(
    out: Tensor, logits: Tensor, target: Tensor, statistics: Tensor, weights: Tensor, objective: Objective
) -> None:
    rows, width = logits.shape
    if rows:
        warps, block, unroll = _fitted(BACKWARD, width)
        vector = vector_for(logits, width, logits.stride(0), out.stride(0))
        _loss_gradient(
            rows * blocks(width, block * unroll), warps, out, statistics, logits, target, weights,
            rows, width // vector, logits.stride(0) // vector, out.stride(0) // vector, weights.stride(0),
            *_numbers(objective), vector, block, unroll,
        )  # fmt: skip


@kernel_for(reference.rescale)
def rescale(out: Tensor, x: Tensor, factor: Tensor) -> None:
    if count := x.numel():
        (warps, block, steps), vector = RESCALE, vector_for(out, count)
        _rescale(blocks(count, block * steps), warps, out, x, factor, count // vector, out is x, vector, block, steps)
