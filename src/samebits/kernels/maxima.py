"""Backward of max pooling. `reference.maxima` states the order.

A thread serves one window. It adds the gradients of the neighbouring windows that have its winner, and the first of
those windows stores the sum. Elements that won nothing, which are most, cost only their share of a fill.
"""

from __future__ import annotations

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from samebits.kernels.arithmetic import as_index, store_rounded, widen
from samebits.kernels.launch import Kernel, blocks
from samebits.kernels.terms import assert_in_range, load_index

BLOCK, WARPS = 256, 8


@Kernel
def _to_winners(
    out: tl.tensor, grad: tl.tensor, winners: tl.tensor, count: tl.int64, size: tl.int64, inner: tl.int64,
    depth: tl.int64, height: tl.int64, width: tl.int64, reach_d: tl.int64, reach_h: tl.int64, reach_w: tl.int64,
    WIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    inner, depth = as_index(inner, WIDE), as_index(depth, WIDE)
    height, width = as_index(height, WIDE), as_index(width, WIDE)
    at = as_index(tl.program_id(0), WIDE) * BLOCK + tl.arange(0, BLOCK)
    exists = at < count
    winner, live = load_index(winners + at, exists, size, False)
    assert_in_range(live, exists)
    window = at // inner
    row = window // width
    layer = row // height
    o = layer // depth
    d, h, w = layer - o * depth, row - layer * height, window - row * width

    total, stores = widen(tl.zeros((BLOCK,), grad.dtype.element_ty)), live
    for dd in range(-reach_d.to(tl.int32), reach_d.to(tl.int32) + 1):
        in_depth = live & (d + dd >= 0) & (d + dd < depth)
        for dh in range(-reach_h.to(tl.int32), reach_h.to(tl.int32) + 1):
            in_height = in_depth & (h + dh >= 0) & (h + dh < height)
            for dw in range(-reach_w.to(tl.int32), reach_w.to(tl.int32) + 1):
                inside = in_height & (w + dw >= 0) & (w + dw < width)
                shift = ((dd * height + dh) * width + dw) * inner
                # Both loads start at once: neighbours have the gradient in the cache anyway.
                other, term = tl.load(winners + (at + shift), inside), widen(tl.load(grad + (at + shift), inside))
                same = inside & (other == winner)
                total = tl.where(same, total + term, total)
                stores &= ~same | (shift >= 0)
    store_rounded(out + (o * size + winner) * inner + (at - window * inner), total, stores)


def to_winners(grad: Tensor, winners: Tensor, size: int, reach: Sequence[int]) -> Tensor:
    """The gradient, to the bits of `reference.maxima.to_winners`. `grad` is not empty."""
    outer, *outputs, inner = grad.shape
    out, count = grad.new_full((outer, size, inner), 0), grad.numel()
    sizes = (count, size, inner, *(1, 1, *outputs)[-3:], *(0, 0, *reach)[-3:])
    _to_winners(blocks(count, BLOCK), WARPS, out, grad, winners, *sizes, count >= 2**30, BLOCK)
    return out
