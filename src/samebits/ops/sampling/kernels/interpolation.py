"""Device functions for the gradient by a point's place. `reference.interpolation` states the order.

A tile is flat, with an element for each point and lane. Neighbouring threads take neighbouring lanes where channels are
adjacent in memory, and otherwise neighbouring points. Tuples list axes x first.
"""

from __future__ import annotations

import triton
import triton.language as tl

from samebits.ops._core.kernels.arithmetic import widen

BLOCK = 256
WARPS = 8


@triton.jit
def floor(x: tl.tensor) -> tl.tensor:
    # The float32 instruction that Triton picks flushes subnormals.
    return tl.floor(x.to(tl.float64)).to(x.dtype)


@triton.jit
def in_reach(x: tl.tensor) -> tl.tensor:
    """NaN, and what no image is large enough for, land outside."""
    return tl.where((x > -1099511627776.0) & (x < 1099511627776.0), x, -9.0)


@triton.jit
def within(corner: tl.tuple, lowest: tl.constexpr, size: tl.tuple) -> tl.tensor:
    inside = (corner[0] >= lowest) & (corner[0] < size[0])
    for axis in tl.static_range(1, len(corner)):
        inside &= (corner[axis] >= lowest) & (corner[axis] < size[axis])
    return inside


@triton.jit
def point_and_lane(BLOCK: tl.constexpr, LANES: tl.constexpr, ADJACENT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    at, first = tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64) * (BLOCK // LANES)
    if ADJACENT:
        point, lane = at // LANES, at % LANES
    else:
        point, lane = at % (BLOCK // LANES), at // (BLOCK // LANES)
    return first + point, lane


@triton.jit
def _across_lanes(acc: tl.tensor, LANES: tl.constexpr, ADJACENT: tl.constexpr) -> tl.tensor:
    """Each point's lanes added in pairs, with the total in all of them."""
    POINTS: tl.constexpr = acc.shape[0] // LANES
    if LANES > 1:
        acc = tl.reshape(acc, (POINTS, LANES)) if ADJACENT else tl.trans(tl.reshape(acc, (LANES, POINTS)))
        for level in tl.static_range(1, 6):
            if LANES >> level > 0:
                # A sum of two has one order, whatever the layout.
                acc = tl.sum(tl.reshape(acc, (POINTS, LANES >> level, 2)), 2)
        acc = tl.broadcast_to(acc, (POINTS, LANES))
        acc = tl.reshape(acc if ADJACENT else tl.trans(acc), (POINTS * LANES,))
    return acc


@triton.jit
def blend_taps(values: tl.tuple, factors: tl.tuple) -> tl.tensor:
    for axis in tl.static_range(len(factors)):
        totals = ()
        for first in tl.static_range(0, len(values), len(factors[axis])):
            total = values[first] * factors[axis][0]
            for tap in tl.static_range(1, len(factors[axis])):
                total += values[first + tap] * factors[axis][tap]
            totals += (total,)
        values = totals
    return values[0]


@triton.jit
def correlate(
    grad: tl.tensor, grad_c: tl.tensor, image: tl.tensor, image_c: tl.tensor, strides: tl.tuple, size: tl.tuple,
    channels: tl.tensor, lane: tl.tensor, live: tl.tensor, taps: tl.tuple, filters: tl.tuple, scale: tl.tensor,
    LANES: tl.constexpr, ADJACENT: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For each filter, the sum over channels of the gradient times the blend of the taps.

    Given a scale, the gradient is overwritten with the last filter's blend times that.
    """
    pointers, masks = (image + lane * image_c,), (live,)
    for axis in tl.static_range(len(taps) - 1, -1, -1):
        more_pointers, more_masks = (), ()
        for at in tl.static_range(len(pointers)):
            for tap in tl.static_range(len(taps[axis])):
                more_pointers += (pointers[at] + taps[axis][tap] * strides[axis],)
                more_masks += (masks[at] & (taps[axis][tap] >= 0) & (taps[axis][tap] < size[axis]),)
        pointers, masks = more_pointers, more_masks
    grad += lane * grad_c

    sums = ()
    for _ in tl.static_range(len(filters)):
        sums += (tl.zeros(lane.shape, filters[0][1][0].dtype),)
    for c in range(0, channels, LANES):
        left = lane < channels - c
        upstream = widen(tl.load(grad + c * grad_c, live & left, other=0))
        values, updated = (), ()
        for at in tl.static_range(len(pointers)):
            values += (widen(tl.load(pointers[at] + c * image_c, masks[at] & left, other=0)),)
        for at in tl.static_range(len(filters)):
            blend = blend_taps(values, filters[at])
            updated += (sums[at] + blend * upstream,)
        sums = updated
        if scale is not None:
            # With an element for each thread, the one that read this is the one that overwrites it.
            tl.store(grad + c * grad_c, blend * scale, live & left)

    totals = ()
    for at in tl.static_range(len(filters)):
        totals += (_across_lanes(sums[at], LANES, ADJACENT),)
    return totals
