"""`reference.softmax` in one launch, which walks each row for its greatest element, its sum and its results."""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels import elementary
from samebits.ops._core.kernels.arithmetic import store_quickly, widen
from samebits.ops._core.kernels.launch import Kernel, blocks
from samebits.ops.norms.reference import softmax as reference
from samebits.ops.reductions.kernels.tiles import (
    SPAN,
    carried,
    extremes,
    is_finite,
    place,
    reach,
    sizes_of,
    tiling,
    to_fixed,
    value_of,
)
from samebits.ops.reductions.rows import around

_LN2_HIGH = float.fromhex("0x1.62e4p-1")
LOG2_E, LN2_HIGH, LN2_LOW = (
    tl.constexpr(1 / math.log(2)),
    tl.constexpr(_LN2_HIGH),
    tl.constexpr(math.log(2) - _LN2_HIGH),
)
SHIFTER = tl.constexpr(1.5 * 2**23)
# Fewer than a sum has, since the number of keys grows with every token.
TILES = (128, 16, 32, 2), (2048, 1, 256, 1), (None, 1, 4096, 16)


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """The bits of `elementary.exp` for x <= 0, in half the instructions."""
    x = tl.maximum(x, -104.0)
    shifted = tl.fma(x, LOG2_E, SHIFTER)
    whole = shifted - SHIFTER
    r = tl.fma(whole, -LN2_LOW, tl.fma(whole, -LN2_HIGH, x))
    power = tl.full(x.shape, 1 / 5040, tl.float32)
    for n in tl.static_range(7):
        power = tl.fma(power, r, 1 / (720, 120, 24, 6, 2, 1, 1)[n])
    # 2**64 too large, so that the last product rounds a subnormal result.
    raised = power.to(tl.int32, bitcast=True) + ((shifted.to(tl.int32, bitcast=True) + 64) << 23)
    return raised.to(tl.float32, bitcast=True) * 2.0**-64


@Kernel
def _softmax(
    out: tl.tensor, x: tl.tensor,
    rows: tl.int64, inner: tl.int64, terms: tl.int64, outer_step: tl.int64, inner_step: tl.int64, step: tl.int64,
    LOG: tl.constexpr, ROWS: tl.constexpr, TERMS: tl.constexpr, LAYOUT: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    _, tile = place(tl.program_id(0), rows, inner, outer_step, inner_step, step, ROWS, TERMS, LAYOUT, VECTOR)
    end = terms.to(tl.int64)
    top = extremes(x, tile, 0 * end, end, "exp", LAYOUT, VECTOR)[1]

    words = tl.zeros(top.shape, tl.int64), tl.zeros(top.shape, tl.int64)
    for span in range(0, end, SPAN):
        sums = tl.zeros((tile[0] + tile[2]).shape, tl.int64)
        for first in range(span, tl.minimum(span + SPAN, end), TERMS):
            offsets, inside = reach(tile, first, end, LAYOUT, VECTOR)
            sums += to_fixed(_exp(widen(tl.load(x + offsets, inside, other=float("-inf"))) - top).to(tl.float64))
        words = carried(words, sums, 0 if LAYOUT == "across" else 1)
    total = value_of(words)
    factor = elementary.log(total.to(tl.float32)) if LOG else (1 / total).to(tl.float32)
    factor = tl.where(is_finite(top), factor, float("nan"))

    steps = tl.cdiv(end, TERMS)
    for done in range(steps):
        # From the end, which the cache saw last.
        offsets, inside = reach(tile, (steps - 1 - done) * TERMS, end, LAYOUT, VECTOR)
        below = widen(tl.load(x + offsets, inside, other=0)) - top
        store_quickly(out + offsets, below - factor if LOG else _exp(below) * factor, inside)


@kernel_for(reference.softmax)
def softmax(out: Tensor, x: Tensor, dim: int, log: bool) -> None:
    rows = around(x, dim)
    tile, sizes = tiling(rows, TILES), sizes_of(rows)
    _softmax(blocks(sizes[0], tile.rows), tile.warps, out, x, *sizes, log, *tile.constants())
