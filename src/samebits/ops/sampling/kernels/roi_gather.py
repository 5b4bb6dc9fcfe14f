"""Each tile of pixels reads the bins that it fed. `reference.roi_gather` states the order.

This is no segment sum because the number of terms depends on the boxes' sizes: a list of them would need the host to
wait for that number, and memory in proportion to the boxes' total area.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import store_rounded, widen
from samebits.ops._core.kernels.launch import Kernel, blocks
from samebits.ops.sampling.reference import roi_gather as reference

# A tile is one warp's work. These change the speed, never the bits.
DOWN, ACROSS, CHANNELS = 4, 8, 32
BOXES, UNROLL = 128, 2


@Kernel
def _find_bins(
    reach: tl.tensor, table: tl.tensor, count: tl.int64, boxes: tl.int64, bins: tl.int64, pixels: tl.int64,
    SPAN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """For each span of pixels and each box, the first bin that has a weight there, and the one after the last."""
    e = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    spans = tl.cdiv(pixels, SPAN)
    k, span = e // spans, e % spans
    pixel = span[:, None] * SPAN + tl.arange(0, SPAN)[None, :]
    weights, live = table + (k * bins * pixels)[:, None] + pixel, (e < count)[:, None] & (pixel < pixels)
    first, end = tl.zeros((BLOCK, SPAN), tl.int32) + bins.to(tl.int32), tl.zeros((BLOCK, SPAN), tl.int32)
    for at in range(bins.to(tl.int32)):
        weighs = tl.load(weights + at * pixels, live, other=0) != 0
        first, end = tl.where(weighs, tl.minimum(first, at), first), tl.where(weighs, at + 1, end)
    tl.store(reach + span * 2 * boxes + k, tl.min(first, 1), e < count)
    tl.store(reach + (span * 2 + 1) * boxes + k, tl.max(end, 1), e < count)


def _reach(table: Tensor, span: int) -> Tensor:
    boxes, bins, pixels = table.shape
    reach = table.new_empty(blocks(pixels, span), 2, boxes, dtype=torch.int32)
    count = reach.size(0) * boxes
    _find_bins(blocks(count, 64), 4, reach, table, count, boxes, bins, pixels, span, 64)
    return reach


@triton.jit
def _bins_of(
    reach: tl.tensor, boxes: tl.tensor, live: tl.tensor, only: tl.tensor, SENSITIVE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    first, end = tl.load(reach, live, other=0), tl.load(reach + boxes, live, other=0)
    if SENSITIVE:
        first, end = tl.maximum(first, only), tl.minimum(end, only + 1)
    return first, end


@Kernel
def _gather_bins(
    out: tl.tensor, grad: tl.tensor, argmax: tl.tensor, image_of: tl.tensor,
    down: tl.tensor, across: tl.tensor, reach_down: tl.tensor, reach_across: tl.tensor,
    boxes: tl.int64, channels: tl.int64, rows: tl.int64, columns: tl.int64, height: tl.int64, width: tl.int64,
    grad_k: tl.int64, grad_c: tl.int64, grad_y: tl.int64, grad_x: tl.int64,
    SENSITIVE: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr, CHANNELS: tl.constexpr,
    BOXES: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    groups, own_bins = tl.cdiv(channels, CHANNELS).to(tl.int32), (rows * columns).to(tl.int32) if SENSITIVE else 1
    tiles_down, tiles_across = tl.cdiv(height, DOWN).to(tl.int32), tl.cdiv(width, ACROSS).to(tl.int32)
    program = tl.program_id(0)
    own_bin, tile = program // groups % own_bins, program // groups // own_bins
    own_row, own_column = own_bin // columns.to(tl.int32), own_bin % columns.to(tl.int32)
    tile_x, tile_y, n = tile % tiles_across, tile // tiles_across % tiles_down, tile // tiles_across // tiles_down
    c = (program % groups).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    at = tl.arange(0, DOWN * ACROSS)[None, :]
    y, x = tile_y * DOWN + at // ACROSS, tile_x * ACROSS + at % ACROSS
    pixel, inside = y.to(tl.int64) * width + x, (y < height) & (x < width)
    reach_down += tile_y.to(tl.int64) * 2 * boxes
    reach_across += tile_x.to(tl.int64) * 2 * boxes

    acc = tl.zeros((CHANNELS, DOWN * ACROSS), down.dtype.element_ty)
    for first_box in range(0, boxes, BOXES):
        listed = tl.arange(0, BOXES)
        some = first_box + listed
        mine = tl.load(image_of + some, some < boxes, other=-1) == n
        tops, bottoms = _bins_of(reach_down + some, boxes, mine, own_row, SENSITIVE)
        lefts, rights = _bins_of(reach_across + some, boxes, mine, own_column, SENSITIVE)
        waiting = tl.where((tops < bottoms) & (lefts < rights), listed, BOXES)
        following = tl.min(waiting)
        while following < BOXES:
            k = (first_box + following).to(tl.int64)
            top, bottom = _bins_of(reach_down + k, boxes, True, own_row, SENSITIVE)
            left, right = _bins_of(reach_across + k, boxes, True, own_column, SENSITIVE)
            row, column = top, left
            while row < bottom:
                # Stage by stage, so that UNROLL bins' loads are in flight before the first is needed.
                values, rules = (), ()
                for _ in tl.static_range(UNROLL):
                    live = row < bottom
                    source = grad + (k * grad_k + row * grad_y + column * grad_x) + c * grad_c
                    values += (widen(tl.load(source, (c < channels) & live)),)
                    if argmax is None:
                        share = tl.load(down + (k * rows + row) * height + y, inside & live, other=0)
                        rules += (tl.load(across + (k * columns + column) * width + x, inside & live, other=0) * share,)
                    else:
                        place = ((k * channels + c) * rows + row) * columns + column
                        rules += (tl.load(argmax + place, (c < channels) & live, other=-1),)
                    goes_on = column + 1 < right
                    row, column = tl.where(goes_on, row, row + 1), tl.where(goes_on, column + 1, left)
                for u in tl.static_range(UNROLL):
                    if argmax is None:
                        acc = tl.where(rules[u] != 0, acc + values[u] * rules[u], acc)
                    else:
                        acc = tl.where(rules[u] == pixel.to(tl.int32), acc + values[u], acc)
            following = tl.min(tl.where(waiting > following, waiting, BOXES))

    plane = (n.to(tl.int64) * channels + c) * own_bins + own_bin
    store_rounded(out + plane * (height * width) + pixel, acc, (c < channels) & inside)


@kernel_for(reference.gather)
def gather(
    out: Tensor, grad: Tensor, image_of: Tensor, down: Tensor, across: Tensor, argmax: Tensor | None, sensitive: bool
) -> None:
    """All but `grad` are contiguous. With an `argmax` the tables must be `mark`'s, and serve only to find its bins."""
    (images, planes, height, width), channels = out.shape, grad.size(1)
    reach_down, reach_across = _reach(down, DOWN), _reach(across, ACROSS)
    each = CHANNELS if channels > CHANNELS // 4 else CHANNELS // 4
    tiles = images * reach_down.size(0) * reach_across.size(0)
    _gather_bins(
        tiles * (planes // channels) * blocks(channels, each), 1,
        out, grad, argmax, image_of, down, across, reach_down, reach_across, *grad.shape, height, width, *grad.stride(),
        sensitive, DOWN, ACROSS, each, BOXES, UNROLL,
    )  # fmt: skip
