"""Scatters across hardware. Sums take the chains of the batches level, and of writes that meet the last wins."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.native import native
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.registry import Serve, Served, Test, implements
from samebits.ops.indexing import aten, lowering
from samebits.ops.indexing.batches import scatter_number

_PORTABLE: dict[str, Any] = {"across": "hardware", "devices": ("CUDA", "CPU")}
_MASKS = (torch.bool, torch.uint8)


def _rounds(input: Tensor, dim: int, index: Tensor, *_: object, **__: object) -> bool:
    return (input.is_floating_point() or input.is_complex()) and index.numel() > 0


def _may_meet(input: Tensor, dim: int, index: Tensor, *_: object) -> bool:
    return index.numel() > 1


def _scatters(schema: str, lower: Any, only_if: Test = _rounds) -> Callable[[Serve], Serve]:
    return implements(schema, name="scatter", only_if=only_if, given={"lower": lower}, **_PORTABLE)


@_scatters("index_add_", lowering.index_add)
@_scatters("index_reduce_", lowering.index_reduce)
@_scatters("index_copy_", lowering.index_copy, _may_meet)
@_scatters("scatter_.src", lowering.scatter, _may_meet)
@_scatters("scatter_.reduce", lowering.scatter)
@_scatters("scatter_.value_reduce", scatter_number)
@_scatters("scatter_add_", lowering.scatter_add)
@_scatters("scatter_reduce_.two", lowering.scatter_reduce)
def update(*args: Any, **options: Any) -> Served:
    return aten.update(*args, **options)


def _has_an_order(
    input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, *_: object
) -> bool:
    """Whether terms are added, or different values may be written to one place. A mask names no place twice."""
    given = [index for index in indices if index is not None]
    if not (input.numel() and all(index.numel() for index in given)):
        return False
    if accumulate:
        return input.is_floating_point() or input.is_complex()
    several = isinstance(values, Tensor) and values.numel() > 1
    return several and any(index.dtype not in _MASKS and index.numel() > 1 for index in given)


@implements("_index_put_impl_", name="scatter", only_if=_has_an_order, **_PORTABLE)
def index_put_(input: Tensor, indices: Sequence[Tensor | None], *args: Any) -> Served:
    indices = [index.bool() if index is not None and index.dtype == torch.uint8 else index for index in indices]
    return aten.update(input, indices, *args, lower=lowering.index_put, in_kernel=True)


implements("put_", name="scatter", **_PORTABLE)(aten.put_)


def add_windows(windows: Tensor, terms: Tensor, apart: dict[int, int]) -> None:
    """Add to a view whose windows overlap. Along each dimension of taps, that many at a time share no element."""
    if not apart:
        windows.add_(terms)
        return
    (dim, count), *rest = apart.items()
    for target, part in zip(windows.split(count, dim), terms.split(count, dim), strict=True):
        add_windows(target, part, dict(rest))


def _overlap(grad: Tensor, sizes: Sequence[int], dim: int, size: int, step: int) -> bool:
    return step < size and grad.numel() > 0 and (grad.is_floating_point() or grad.is_complex())


@implements("unfold_backward", name="fold", only_if=_overlap, planned=False, **_PORTABLE)
def unfold_backward(grad: Tensor, sizes: Sequence[int], dim: int, size: int, step: int) -> Served:
    """An element adds its windows' gradients by its place in them, from +0."""
    total = grad.new_zeros(sizes, dtype=accumulator(grad.dtype))
    if (windows := total.unfold(dim, size, step)).shape != grad.shape:
        return None
    native(add_windows, windows, grad, {-1: step})
    return total.to(grad.dtype), "by_tap"


@implements("col2im", name="fold", planned=False, **_PORTABLE)
def col2im(
    columns: Tensor, sizes: Sequence[int], taps: Sequence[int], gaps: Sequence[int], padding: Sequence[int],
    steps: Sequence[int],
) -> Served:  # fmt: skip
    """A pixel adds its windows' terms by tap, from +0."""
    if not (columns.dtype.to_real() in FLOATS and columns.dim() in (2, 3) and 0 not in columns.shape[-2:]):
        return None
    if any(len(each) != 2 for each in (sizes, taps, gaps, padding, steps)):
        return None
    if min(*taps, *gaps, *steps) < 1 or min(*sizes, *padding) < 0:
        return None
    (height, width), (top, left) = sizes, padding
    padded = height + 2 * top, width + 2 * left
    counts = [(padded[at] - gaps[at] * (taps[at] - 1) - 1) // steps[at] + 1 for at in range(2)]
    channels, spare = divmod(columns.size(-2), taps[0] * taps[1])
    if spare or min(counts) < 1 or columns.size(-1) != counts[0] * counts[1]:
        return None
    leading = (*columns.shape[:-2], channels)
    total = columns.new_zeros(*leading, *padded, dtype=accumulator(columns.dtype))
    strides = *total.stride()[:-2], gaps[0] * padded[1], gaps[1], steps[0] * padded[1], steps[1]
    windows = total.as_strided((*leading, *taps, *counts), strides)
    apart = {at - 4: max(steps[at] // gaps[at], 1) for at in range(2)}
    native(add_windows, windows, columns.reshape(windows.shape), apart)
    image = total[..., top : top + height, left : left + width]
    return columns.new_empty(image.shape).copy_(image), "by_tap"
