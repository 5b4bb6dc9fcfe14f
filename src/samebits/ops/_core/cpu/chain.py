"""Launches the CPU's segment reduction."""

from typing import get_args

import torch
from torch import Tensor

from samebits.ops._core.backend import cpu_kernel_for
from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.native import native
from samebits.ops._core.reference import chain as reference
from samebits.ops._core.reference.order import Old, Reduce, Segments
from samebits.ops._core.reference.terms import in_range
from samebits.ops._core.sizes import blocks

_sort_by_counting = CpuKernel(__file__, "sort_by_counting")
_chains = CpuKernel(__file__, "chains")
_PROGRAM_ELEMENTS = 1 << 15


def _check(index: Tensor, size: int, wrap: bool) -> None:
    lowest, highest = native(torch.aminmax, index)
    if int(lowest) < -size * wrap or int(highest) >= size:
        in_range(index, size, wrap)


@cpu_kernel_for(reference.every_segment)
def every_segment(index: Tensor, size: int, wrap: bool) -> Segments:
    _check(index, size, wrap)
    terms = index.size(1)
    offsets, order = index.new_zeros(size + 2, dtype=torch.int64), index.new_empty(terms, dtype=torch.int64)
    _sort_by_counting(1, offsets, order, index, terms, index.stride(1), size)
    return Segments(offsets[:-1], terms, order)


@cpu_kernel_for(reference.chain_reduce)
def chain_reduce(
    out: Tensor, values: Tensor, segments: Segments, reduce: Reduce, old: Old,
    source: Tensor | None = None, weights: Tensor | None = None,
) -> None:  # fmt: skip
    (outer, _, width), (offsets, terms, order, rows) = out.shape, segments
    if source is not None:
        _check(source, values.size(1), False)
    if width > 1 and values.stride(2) != 1:
        values = values.contiguous()
    target = out if width == 1 or out.stride(2) == 1 else out.contiguous()
    if old == "zero":
        target.zero_()
    count = offsets.size(0) - 1
    step = blocks(_PROGRAM_ELEMENTS * count, (terms + count) * max(width, 16))
    weight_strides = (0, 0) if weights is None else (weights.stride(0) if weights.size(0) > 1 else 0, weights.stride(1))
    _chains(
        outer * blocks(count, step), target, values, offsets, order, rows, source, weights,
        count, step, terms, width, get_args(Reduce).index(reduce), get_args(Old).index(old),
        *target.stride()[:2], *values.stride()[:2], *weight_strides,
    )  # fmt: skip
    if target is not out:
        out.copy_(target)
