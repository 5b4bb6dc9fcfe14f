"""Gather-form backward of resizing, average pooling and padding. `reference.windows` states the order.

A thread serves one position in each of ROWS equal slabs of the tensor, so that its weights are worked out once for
all of them. They are a tuple, since the compiler would spread a tile's rows over threads.

Nested sums give the bits of one pass for each axis, so axes with few taps share a launch.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import accumulator_of, as_index, store_rounded, widen
from samebits.ops._core.kernels.launch import Kernel, blocks, float_bits
from samebits.ops._core.reference.order import accumulator
from samebits.ops.pooling.kernels.taps import smooth_filter, smooth_window, span, tap
from samebits.ops.pooling.reference import windows as reference
from samebits.ops.pooling.reference.windows import Axis, Kind

BLOCK, ROWS, WARPS = 128, 8, 4
_MOST_NESTED_TAPS = 27
_UNUSED = Axis(1, 1)


@triton.jit
def _axis(
    like: tl.tensor, size: tl.tensor, outputs: tl.tensor, before: tl.tensor, step: tl.tensor, width: tl.tensor,
    scale: tl.tensor, WIDE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    return (
        as_index(size, WIDE), as_index(outputs, WIDE), as_index(before, WIDE), as_index(step, WIDE),
        as_index(width, WIDE), accumulator_of(scale, like),
    )  # fmt: skip


@triton.jit
def _gather(
    slabs: tl.tuple, filled: tl.tuple, totals: tl.tensor, offset: tl.tensor, live: tl.tensor,
    axes: tl.tuple, places: tl.tuple, KIND: tl.constexpr, LEVEL: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each slab's sum over axes 0 to LEVEL, at the output that `offset` names along the later ones."""
    sums = ()
    if LEVEL < 0:
        for row in tl.static_range(ROWS):
            sums += (widen(tl.load(slabs[row] + offset, live & filled[row])),)
    else:
        i, first, last, most, stride = places[LEVEL]
        for _ in tl.static_range(ROWS):
            sums += (tl.zeros(i.shape, axes[0][5].dtype),)
        for k in range(most):
            j, weight, read = tap(i, first + k, live & (first + k <= last), axes[LEVEL], totals, KIND)
            terms = _gather(slabs, filled, totals, offset + j * stride, read, axes, places, KIND, LEVEL - 1, ROWS)
            more = ()
            for row in tl.static_range(ROWS):
                term = terms[row] if KIND == "reflect" or KIND == "replicate" else terms[row] * weight
                more += (tl.where(read, sums[row] + term, sums[row]),)
            sums = more
    return sums


@Kernel
def _adjoint(
    out: tl.tensor, grad: tl.tensor, totals: tl.tensor, outer: tl.int64, inner: tl.int64,
    size0: tl.int64, outputs0: tl.int64, before0: tl.int64, step0: tl.int64, width0: tl.int64, scale0: tl.int64,
    size1: tl.int64, outputs1: tl.int64, before1: tl.int64, step1: tl.int64, width1: tl.int64, scale1: tl.int64,
    size2: tl.int64, outputs2: tl.int64, before2: tl.int64, step2: tl.int64, width2: tl.int64, scale2: tl.int64,
    KIND: tl.constexpr, RANK: tl.constexpr, WIDE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    axes = (
        _axis(grad, size0, outputs0, before0, step0, width0, scale0, WIDE),
        _axis(grad, size1, outputs1, before1, step1, width1, scale1, WIDE),
        _axis(grad, size2, outputs2, before2, step2, width2, scale2, WIDE),
    )
    outer, inner = as_index(outer, WIDE), as_index(inner, WIDE)
    at = as_index(tl.program_id(0), WIDE) * BLOCK + tl.arange(0, BLOCK)
    rest, stride, plane, places = at // inner, inner, inner, ()
    offset = at - rest * inner
    for level in tl.static_range(RANK - 1, -1, -1):
        size = axes[level][0]
        i = rest % size
        first, last = span(i, axes[level], KIND)
        places = ((i, first, last, tl.max((last - first + 1).to(tl.int32)), stride),) + places  # noqa: RUF005
        rest, stride, plane = rest // size, stride * axes[level][1], plane * size

    each, slabs, filled = tl.cdiv(outer, ROWS), (), ()
    for row in tl.static_range(ROWS):
        slabs += (grad + row * each * stride,)
        filled += (rest < tl.minimum(each, outer - row * each),)
    sums = _gather(slabs, filled, totals, offset + rest * stride, rest < each, axes, places, KIND, RANK - 1, ROWS)
    for row in tl.static_range(ROWS):
        store_rounded(out + row * each * plane + at, sums[row], filled[row])


@Kernel
def _filter_totals(
    totals: tl.tensor, size: tl.int64, outputs: tl.int64, scale: tl.int64, KIND: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """What each antialiased output's weights are divided by."""
    j, ratio = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), accumulator_of(scale, totals)
    centre, first, end = smooth_window(j, size.to(tl.int64), ratio, KIND)
    total = tl.zeros_like(centre)
    for k in range(tl.max((end - first).to(tl.int32))):
        total = tl.where(first + k < end, total + smooth_filter(first + k, centre, ratio, KIND), total)
    tl.store(totals + j, tl.where(total == 0, 1, total), j < outputs)


def _shares_a_launch(kind: Kind, axes: Sequence[Axis]) -> bool:
    if kind == "adaptive":
        return prod(blocks(axis.outputs, axis.size) + 1 for axis in axes) <= _MOST_NESTED_TAPS
    if kind in ("average", "padded_average", "scaled"):
        return prod(blocks(axis.width, axis.step) for axis in axes) <= _MOST_NESTED_TAPS
    return kind in ("reflect", "replicate")


def filter_totals(like: Tensor, kind: Kind, axis: Axis) -> Tensor:
    totals = like.new_empty(axis.outputs, dtype=accumulator(like.dtype))
    sizes = (axis.size, axis.outputs, float_bits(axis.scale))
    _filter_totals(blocks(axis.outputs, BLOCK), WARPS, totals, *sizes, kind, BLOCK)
    return totals


def _launch(out: Tensor, grad: Tensor, kind: Kind, axes: Sequence[Axis], outer: int, inner: int) -> None:
    totals = filter_totals(grad, kind, axes[0]) if kind.startswith("smooth") else None
    rows = ROWS if outer >= ROWS else 1
    # With room for masked lanes and for mirror images.
    wide = max(out.numel(), grad.numel(), *(axis.size * axis.outputs * (kind == "adaptive") for axis in axes)) >= 2**30
    numbers = [x for axis in (*axes, _UNUSED, _UNUSED)[:3] for x in (*axis[:5], float_bits(axis.scale))]
    programs = blocks(blocks(outer, rows) * (out.numel() // outer), BLOCK)
    _adjoint(programs, WARPS, out, grad, totals, outer, inner, *numbers, kind, len(axes), wide, rows, BLOCK)


@kernel_for(reference.adjoint)
def adjoint(grad: Tensor, kind: Kind, axes: Sequence[Axis]) -> Tensor:
    """The gradient, to the bits of `reference.windows.adjoint`. Neither it nor `grad` is empty."""
    dtype, shape = grad.dtype, list(grad.shape)
    step = len(axes) if _shares_a_launch(kind, axes) else 1
    for done in range(0, len(axes), step):
        now, end = axes[done : done + step], done + step + 1
        shape[done + 1 : end] = [axis.size for axis in now]
        out = grad.new_empty(shape, dtype=dtype if end > len(axes) else accumulator(dtype))
        _launch(out, grad, kind, now, prod(shape[: done + 1]), prod(shape[end:]))
        grad = out
    return grad
