"""Pooling and its gradients across hardware. Results follow the input's memory format on every device."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.refusing import rounds_in_forward
from samebits.ops._core.registry import Served, implements
from samebits.ops._core.sizes import blocks
from samebits.ops.pooling import ops
from samebits.ops.pooling.planes import Planes, gathered, is_gradient
from samebits.ops.pooling.reference import pools as reference
from samebits.ops.pooling.reference.pools import Pooling, Window
from samebits.ops.pooling.reference.windows import Axis

Sizes = Sequence[int]

_PORTABLE: dict[str, Any] = {"across": "hardware", "devices": ("CUDA", "CPU"), "only_if": rounds_in_forward}
_MAXIMA: dict[str, Any] = _PORTABLE | {"name": "max_pool"}
_AVERAGES: dict[str, Any] = _PORTABLE | {"name": "avg_pool"}


def pooled(x: Tensor, how: Pooling, windows: Sequence[Window], adaptive: bool = False, divisor: int = 1) -> Any:
    """The result, and for maxima their positions too."""
    planes, outputs = Planes.of(x.shape, len(windows), x), [window.outputs for window in windows]
    flat = planes.view(x)
    out = flat.new_empty(flat.size(0), *outputs, flat.size(-1))
    winners = out.new_empty(out.shape, dtype=torch.int64) if how == "max" else None
    fits = not x.is_cpu or prod(window.size for window in windows) < 2**31
    backend.pick(reference.pool, x, fits)(out, winners, flat, how, adaptive, windows, divisor)
    result = planes.restore(out, outputs)
    return result if winners is None else (result, planes.restore(winners, outputs))


def _can_pool(x: Tensor, rank: int) -> bool:
    return x.dtype in FLOATS and x.dim() - rank in (1, 2) and x.numel() > 0


def _windows(
    x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool, rank: int
) -> list[Window] | None:
    axes = ops.sliding(x, kernel, stride, padding, dilation, ceil_mode, rank) if _can_pool(x, rank) else None
    if axes is None:
        return None
    found = [Window(*axis[:4], kernel[at % len(kernel)], dilation[at % len(dilation)]) for at, axis in enumerate(axes)]
    return found if all(window.outputs > 0 and 2 * window.before <= window.taps for window in found) else None


@implements("max_pool2d_with_indices", given={"rank": 2}, **_MAXIMA)
@implements("max_pool3d_with_indices", given={"rank": 3}, **_MAXIMA)
def max_pool(
    x: Tensor, kernel: Sizes, stride: Sizes = (), padding: Sizes = (0,), dilation: Sizes = (1,),
    ceil_mode: bool = False, *, rank: int,
) -> Served:  # fmt: skip
    windows = _windows(x, kernel, stride, padding, dilation, ceil_mode, rank)
    return None if windows is None else (pooled(x, "max", windows), "ordered")


@implements("max_pool1d", composite=True, planned=False, **_MAXIMA)
def max_pool_1d(x: Tensor, *args: Any) -> Served:
    """Without gradients a CPU has a kernel of its own, which picks another of -0 and +0."""
    return torch.max_pool1d_with_indices(x, *args)[0], None


@implements("max_pool2d_with_indices_backward", given={"rank": 2}, **_MAXIMA)
@implements("max_pool3d_with_indices_backward", given={"rank": 3}, **_MAXIMA)
def max_pool_backward(
    grad: Tensor, x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool,
    winners: Tensor, *, rank: int,
) -> Served:  # fmt: skip
    axes = ops.sliding(x, kernel, stride, padding, dilation, ceil_mode, rank) if is_gradient(grad, x, rank) else None
    if axes is None or list(grad.shape[-rank:]) != [axis.outputs for axis in axes]:
        return None
    return ops.to_winners(grad, x, winners, "sliding", axes, [(axis.width - 1) // axis.step for axis in axes], x)


@implements("avg_pool2d", given={"rank": 2}, **_AVERAGES)
@implements("avg_pool3d", given={"rank": 3}, **_AVERAGES)
def average_pool(
    x: Tensor, kernel: Sizes, stride: Sizes = (), padding: Sizes = (0,), ceil_mode: bool = False,
    count_padding: bool = True, divisor: int | None = None, *, rank: int,
) -> Served:  # fmt: skip
    windows = _windows(x, kernel, stride, padding, (1,), ceil_mode, rank)
    if windows is None or divisor == 0 or (rank == 3 and any(window.size < window.taps for window in windows)):
        return None
    how: Pooling = "scaled" if divisor is not None else "padded_average" if count_padding else "average"
    return pooled(x, how, windows, divisor=1 if divisor is None else divisor), "ordered"


@implements("avg_pool2d_backward", given={"rank": 2}, **_AVERAGES)
@implements("avg_pool3d_backward", given={"rank": 3}, **_AVERAGES)
def average_pool_backward(
    grad: Tensor, x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool, count_padding: bool,
    divisor: int | None, *, rank: int,
) -> Served:  # fmt: skip
    if not is_gradient(grad, x, rank) or grad.is_complex() or divisor == 0:
        return None
    if (axes := ops.sliding(x, kernel, stride, padding, (1,), ceil_mode, rank)) is None:
        return None
    if divisor is None and not all(_are_alike(axis, count_padding) for axis in axes):
        return gathered(grad, "padded_average" if count_padding else "average", axes, x)
    # One product rounds less than one for each axis.
    share = 1 / (prod(axis.width for axis in axes) if divisor is None else divisor)
    return gathered(grad, "scaled", [*axes[:-1], axes[-1]._replace(scale=ops.rounded(share, grad.dtype))], x)


def _are_alike(axis: Axis, count_padding: bool) -> bool:
    """Whether every window counts all of its taps."""
    overhangs = (axis.outputs - 1) * axis.step + axis.width > axis.size + 2 * axis.before
    return not overhangs and (count_padding or axis.before == 0)


@implements("adaptive_max_pool2d", given={"how": "max", "rank": 2}, **_MAXIMA)
@implements("adaptive_max_pool3d", given={"how": "max", "rank": 3}, **_MAXIMA)
@implements("_adaptive_avg_pool2d", given={"how": "average", "rank": 2}, **_AVERAGES)
@implements("_adaptive_avg_pool3d", given={"how": "average", "rank": 3}, **_AVERAGES)
def adaptive_pool(x: Tensor, outputs: Sizes, *, how: Pooling, rank: int) -> Served:
    if not (_can_pool(x, rank) and len(outputs) == rank and min(outputs) > 0):
        return None
    pairs = zip(x.shape[-rank:], outputs, strict=True)
    windows = [Window(size, count, taps=blocks(size, count) + (1 if size % count else 0)) for size, count in pairs]
    return pooled(x, how, windows, adaptive=True), "ordered"


for _rank in (2, 3):
    implements(f"adaptive_max_pool{_rank}d_backward", given={"rank": _rank}, **_MAXIMA)(ops.adaptive_max_backward)
    implements(f"_adaptive_avg_pool{_rank}d_backward", given={"rank": _rank}, **_AVERAGES)(
        ops.adaptive_average_backward
    )
