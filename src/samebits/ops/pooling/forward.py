"""Forward resizing and adaptive pooling across batches.

PyTorch has a kernel for each memory format, and they round differently. A lone image can seem to have another format
than its batch. On a CPU it also picks one by the threads and channels, so there we resize with a kernel of our own.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.native import native
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.registry import Serve, Served, implements
from samebits.ops.pooling.planes import Planes, channels_first
from samebits.ops.pooling.reference import resample as reference
from samebits.ops.pooling.reference.windows import Axis, Kind
from samebits.ops.pooling.resizing import resized_axes
from samebits.runtime.inspection import prefers_channels_last

_BOTH = ("CUDA", "CPU")
_NEAREST: dict[str, Any] = {"name": "interpolate", "across": "batches", "devices": ("CPU",), "planned": False}


def _may_seem_channels_last(x: Tensor, *_: Any, **__: Any) -> bool:
    return x.dim() > 3 and x.dtype in FLOATS and x.stride(1) <= x.stride(-1)


def _in_one_format(op: str, x: Tensor, *args: Any) -> Served:
    result: Tensor = native(getattr(torch.ops.aten, op).default, channels_first(x), *args)
    return result.movedim(1, -1).contiguous().movedim(-1, 1) if prefers_channels_last(x) else result, "channels_first"


def _pools(op: str, devices: tuple[str, ...]) -> Callable[[Serve], Serve]:
    options: Any = {"across": "batches", "devices": devices, "only_if": _may_seem_channels_last, "given": {"op": op}}
    return implements(op, name="adaptive_avg_pool", planned=False, **options)


@_pools("_adaptive_avg_pool2d", _BOTH)
@_pools("_adaptive_avg_pool3d", ("CPU",))
def adaptive_average(x: Tensor, outputs: Sequence[int], *, op: str) -> Served:
    return _in_one_format(op, x, outputs)


def _is_ours(x: Tensor, *_: Any, **__: Any) -> bool:
    return x.dtype in FLOATS if x.is_cpu else _may_seem_channels_last(x)


def _resizes(op: str, kind: Kind, rank: int) -> Callable[[Serve], Serve]:
    given = {"op": op, "kind": kind, "rank": rank}
    return implements(
        op, name="interpolate", across="batches", devices=_BOTH, only_if=_is_ours, planned=False, given=given
    )


@_resizes("upsample_linear1d", "linear", 1)
@_resizes("upsample_bilinear2d", "linear", 2)
@_resizes("upsample_trilinear3d", "linear", 3)
@_resizes("upsample_bicubic2d", "cubic", 2)
@_resizes("_upsample_bilinear2d_aa", "smooth_linear", 2)
@_resizes("_upsample_bicubic2d_aa", "smooth_cubic", 2)
def interpolate(
    x: Tensor, outputs: Sequence[int], align_corners: bool, *factors: float | None, op: str, kind: Kind, rank: int
) -> Served:
    if not x.is_cpu:
        return _in_one_format(op, x, outputs, align_corners, *factors)
    if not (x.dim() == rank + 2 and len(outputs) == rank and x.numel() and min(outputs) > 0):
        return None
    axes = resized_axes(kind, x.shape[2:], outputs, align_corners, factors, x.dtype)
    # As in PyTorch's CPU kernels, only a bicubic axis can be scaled and keep its size.
    changed = [at for at, axis in enumerate(axes) if axis.size != axis.outputs or (kind == "cubic" and axis.scale != 1)]
    return by_axis(x, kind, axes, changed), "by_axis"


def by_axis(x: Tensor, kind: Kind, axes: Sequence[Axis], changed: Sequence[int]) -> Tensor:
    """Resize the `changed` axes, from the last. The result is rounded once."""
    planes, wide = Planes.of(x.shape, len(axes), x), accumulator(x.dtype)
    outputs = [axis.outputs for axis in axes]
    flat = planes.view(x) if changed else planes.view(x).clone()
    for at in reversed(changed):
        before, after = flat.shape[: at + 1], flat.shape[at + 2 :]
        out = flat.new_empty(prod(before), outputs[at], prod(after), dtype=x.dtype if at == changed[0] else wide)
        backend.pick(reference.resize, x)(out, flat.view(out.size(0), -1, out.size(2)), kind, axes[at])
        flat = out.view(*before, outputs[at], *after)
    return planes.restore(flat, outputs)


def _has_two_rules(x: Tensor, outputs: Sequence[int], *factors: float | None) -> bool:
    return x.dim() > 3 and any(factor and factor != round(factor) for factor in factors)


@implements("upsample_nearest2d", given={"op": "upsample_nearest2d"}, only_if=_has_two_rules, **_NEAREST)
@implements("upsample_nearest3d", given={"op": "upsample_nearest3d"}, only_if=_has_two_rules, **_NEAREST)
def nearest(x: Tensor, *args: Any, op: str) -> Served:
    """Where the size stays or doubles, the CPU's kernel for channels-last images ignores the factor."""
    return _in_one_format(op, x, *args)
