"""One axis of a resizing's forward pass, to the bits of `reference.resample`. It shares the backward's weights."""

from __future__ import annotations

import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import accumulator_of, as_index, store_rounded, widen
from samebits.ops._core.kernels.launch import Kernel, blocks, float_bits
from samebits.ops.conv.kernels.windows import quotient
from samebits.ops.pooling.kernels.taps import smooth_window, tap
from samebits.ops.pooling.kernels.windows import filter_totals
from samebits.ops.pooling.reference import resample as reference
from samebits.ops.pooling.reference.windows import Axis, Kind

BLOCK, WARPS = 512, 4


@Kernel
def _resize(
    out: tl.tensor, x: tl.tensor, totals: tl.tensor,
    count: tl.int64, inner: tl.int64, size: tl.int64, outputs: tl.int64, before: tl.int64, scale: tl.int64,
    KIND: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at, inner = as_index(tl.program_id(0), WIDE) * BLOCK + tl.arange(0, BLOCK), as_index(inner, WIDE)
    size, outputs, before = as_index(size, WIDE), as_index(outputs, WIDE), as_index(before, WIDE)
    live, line, ratio = at < as_index(count, WIDE), quotient(at, inner), accumulator_of(scale, x)
    outer = quotient(line, outputs)
    j, origin = line - outer * outputs, outer * size * inner + at - line * inner
    if KIND == "linear" or KIND == "cubic":
        half = before.to(ratio.dtype) * 0.5
        place = (j.to(ratio.dtype) + half) * ratio - half
        # Of these inputs `tap` knows which are read.
        if KIND == "linear":
            first, taps = tl.where(place < 0, 0, place.to(j.dtype)), 2
        else:
            first, taps = tl.where(place < 0, -1, place.to(j.dtype)) - 1, 4
        first = tl.minimum(tl.maximum(first, 0), size - 1)
    else:
        _, first, end = smooth_window(j, size, ratio, KIND)
        taps = tl.max((end - first).to(tl.int32))

    total = tl.zeros((BLOCK,), ratio.dtype)
    for k in range(taps):
        _j, weight, read = tap(first + k, j, live, (size, outputs, before, size, size, ratio), totals, KIND)
        value = widen(tl.load(x + (origin + (first + k) * inner), read, other=0))
        total = tl.where(read, total + value * weight, total)
    store_rounded(out + at, total, live)


@kernel_for(reference.resize)
def resize(out: Tensor, x: Tensor, kind: Kind, axis: Axis) -> None:
    totals = filter_totals(x, kind, axis) if kind.startswith("smooth") else None
    _resize(
        blocks(out.numel(), BLOCK), WARPS, out, x, totals, out.numel(), out.size(2), *axis[:3], float_bits(axis.scale),
        kind, max(out.numel(), x.numel()) >= 2**30, BLOCK,
    )  # fmt: skip
