"""Backward of max pooling. `reference.maxima` states the order.

A thread serves one window. It adds the gradients of the neighbouring windows that have its winner, and the first of
those windows stores the sum. Elements that won nothing, which are most, cost only their share of a fill.
"""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels.arithmetic import as_index, store_rounded, widen
from samebits.kernels.launch import Kernel, blocks
from samebits.kernels.terms import assert_in_range, load_index
from samebits.reference.windows import Axis

BLOCK, WARPS = 256, 8


@triton.jit
def _holds(
    window: tl.tensor, place: tl.tensor, windows: tl.tensor, before: tl.tensor, step: tl.tensor, span: tl.tensor,
    SLIDING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Whether the window exists along an axis and, as far as is known, has this place in it."""
    holds = (window >= 0) & (window < windows)
    if SLIDING:
        within = place + before.to(place.dtype) - window * step.to(place.dtype)
        holds &= (within >= 0) & (within < span.to(place.dtype))
    return holds


@Kernel
def _to_winners(
    out: tl.tensor, grad: tl.tensor, winners: tl.tensor, count: tl.int64, size: tl.int64, inner: tl.int64,
    depth: tl.int64, height: tl.int64, width: tl.int64, reach_d: tl.int64, reach_h: tl.int64, reach_w: tl.int64,
    rows: tl.int64, columns: tl.int64,
    before_d: tl.int64, step_d: tl.int64, span_d: tl.int64, before_h: tl.int64, step_h: tl.int64, span_h: tl.int64,
    before_w: tl.int64, step_w: tl.int64, span_w: tl.int64,
    SLIDING: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    inner, depth = as_index(inner, WIDE), as_index(depth, WIDE)
    height, width = as_index(height, WIDE), as_index(width, WIDE)
    at = as_index(tl.program_id(0), WIDE) * BLOCK + tl.arange(0, BLOCK)
    exists = at < count
    winner, live = load_index(winners + at, exists, size, False)
    if not SLIDING:
        assert_in_range(live, exists)
    window = at // inner
    row = window // width
    layer = row // height
    o = layer // depth
    d, h, w = layer - o * depth, row - layer * height, window - row * width

    # Where the winner lies in the input. Only windows that hold it count, which also spares most loads.
    flat = as_index(tl.where(live, winner, 0), WIDE)
    line = flat // as_index(columns, WIDE)
    z = line // as_index(rows, WIDE)
    y, x = line - z * as_index(rows, WIDE), flat - line * as_index(columns, WIDE)
    live &= _holds(d, z, depth, before_d, step_d, span_d, SLIDING) & _holds(
        h, y, height, before_h, step_h, span_h, SLIDING
    )
    live &= _holds(w, x, width, before_w, step_w, span_w, SLIDING)

    total, stores = widen(tl.zeros((BLOCK,), grad.dtype.element_ty)), live
    for dd in range(-reach_d.to(tl.int32), reach_d.to(tl.int32) + 1):
        in_depth = live & _holds(d + dd, z, depth, before_d, step_d, span_d, SLIDING)
        for dh in range(-reach_h.to(tl.int32), reach_h.to(tl.int32) + 1):
            in_height = in_depth & _holds(h + dh, y, height, before_h, step_h, span_h, SLIDING)
            for dw in range(-reach_w.to(tl.int32), reach_w.to(tl.int32) + 1):
                inside = in_height & _holds(w + dw, x, width, before_w, step_w, span_w, SLIDING)
                shift = ((dd * height + dh) * width + dw) * inner
                # Both loads start at once: neighbours have the gradient in the cache anyway.
                other, term = tl.load(winners + (at + shift), inside), widen(tl.load(grad + (at + shift), inside))
                same = inside & (other == winner)
                total = tl.where(same, total + term, total)
                stores &= ~same | (shift >= 0)
    store_rounded(out + (o * size + winner) * inner + (at - window * inner), total, stores)


def to_winners(grad: Tensor, winners: Tensor, size: int, reach: Sequence[int], sliding: Sequence[Axis]) -> Tensor:
    """The gradient, to the bits of `reference.maxima.to_winners`. `grad` is not empty."""
    outer, *outputs, inner = grad.shape
    out, count = grad.new_full((outer, size, inner), 0), grad.numel()
    sizes = (count, size, inner, *(1, 1, *outputs)[-3:], *(0, 0, *reach)[-3:])
    axes = sliding or [Axis(1, 1)] * 3
    geometry = (axes[1].size, axes[2].size, *(x for axis in axes for x in (axis.before, axis.step, axis.width)))
    wide = max(count, size) >= 2**30
    _to_winners(blocks(count, BLOCK), WARPS, out, grad, winners, *sizes, *geometry, bool(sliding), wide, BLOCK)
    return out
