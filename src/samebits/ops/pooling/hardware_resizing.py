"""Resizing, and the gradient of padding, across hardware. Where the devices differ, places follow CUDA's formulas."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.native import native
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.registry import Serve, Served, implements
from samebits.ops.pooling.forward import by_axis
from samebits.ops.pooling.hardware_pools import pooled
from samebits.ops.pooling.planes import Planes
from samebits.ops.pooling.reference.pools import Window
from samebits.ops.pooling.reference.windows import Axis, Kind
from samebits.ops.pooling.resizing import interpolate_backward, pad_backward, resized_axes

Sizes = Sequence[int]
Factors = Sequence[float | None]

_PORTABLE: dict[str, Any] = {"across": "hardware", "devices": ("CUDA", "CPU")}


def _resizes(op: str, kind: Kind, rank: int) -> Callable[[Serve], Serve]:
    options: Any = {"name": "interpolate", "given": {"kind": kind, "rank": rank}, **_PORTABLE}
    implements(f"{op}_backward", **options)(interpolate_backward)
    return implements(op, **options)


def _can_resize(x: Tensor, outputs: Sizes, rank: int) -> bool:
    return x.dim() == rank + 2 and len(outputs) == rank and x.numel() > 0 and min(outputs) > 0


@_resizes("upsample_linear1d", "linear", 1)
@_resizes("upsample_bilinear2d", "linear", 2)
@_resizes("upsample_trilinear3d", "linear", 3)
@_resizes("upsample_bicubic2d", "cubic", 2)
@_resizes("_upsample_bilinear2d_aa", "smooth_linear", 2)
@_resizes("_upsample_bicubic2d_aa", "smooth_cubic", 2)
def interpolate(
    x: Tensor, outputs: Sizes, align_corners: bool, *factors: float | None, kind: Kind, rank: int
) -> Served:
    if not (_can_resize(x, outputs, rank) and (x.dtype in FLOATS or x.dtype == torch.uint8)):
        return None
    axes = resized_axes(kind, x.shape[2:], outputs, align_corners, factors, x.dtype)
    # If no size changes, the factors are ignored.
    copies = all(axis.size == axis.outputs for axis in axes)
    changed = [at for at, axis in enumerate(axes) if not copies and axis != Axis(axis.size, axis.size)]
    if x.dtype != torch.uint8:
        return by_axis(x, kind, axes, changed), "by_axis"
    # As torchvision does wherever PyTorch has no quick kernel for bytes.
    return native(_to_bytes, by_axis(x.float(), kind, axes, changed)), "by_axis"


def _to_bytes(x: Tensor) -> Tensor:
    return x.clamp_(0, 255).round_().to(torch.uint8)


def _repeats(sizes: Sizes, outputs: Sizes, factors: Factors) -> bool:
    """Whether each pixel is repeated by a power of two, for which no formula rounds."""
    for size, count, factor in zip(sizes, outputs, (*factors, None, None, None), strict=False):
        times = count // max(size, 1)
        if times * size != count or times & (times - 1) or count > 2**23 or (factor and factor != times):
            return False
    return True


def _sources(size: int, count: int, factor: float | None, centred: bool, device: torch.device) -> Tensor:
    """The input that each output copies."""
    scale = np.float32(1 / factor) if factor and factor > 0 else np.float32(size) / np.float32(count)
    places = (torch.arange(count, device=device).float() + centred / 2) * float(scale)
    return places.long().clamp_(max=size - 1)


def _all_sources(sizes: Sizes, outputs: Sizes, factors: Factors, centred: bool, like: Tensor) -> list[Tensor]:
    copies = list(sizes) == list(outputs)
    given = zip(sizes, outputs, (*(() if copies else factors), None, None, None), strict=False)
    return [native(_sources, *each, centred, like.device) for each in given]


def _may_round(x: Tensor, outputs: Sizes, *factors: float | None) -> bool:
    return not _repeats(x.shape[2:], outputs, factors)


def nearest(x: Tensor, outputs: Sizes, *factors: float | None, centred: bool, rank: int) -> Served:
    if not _can_resize(x, outputs, rank):
        return None
    planes = Planes.of(x.shape, rank, x)
    flat = planes.view(x)
    for dim, sources in reversed([*enumerate(_all_sources(x.shape[2:], outputs, factors, centred, x), 1)]):
        flat = flat.index_select(dim, sources)
    return planes.restore(flat, outputs), "nearest"


def nearest_backward(
    grad: Tensor, outputs: Sizes, shape: Sizes, *factors: float | None, centred: bool, rank: int
) -> Served:
    sizes = shape[2:]
    if not (_can_resize(grad, sizes, rank) and grad.shape == (*shape[:2], *outputs) and grad.dtype in FLOATS):
        return None
    if _repeats(sizes, outputs, factors):
        pairs = zip(sizes, outputs, strict=True)
        return pooled(grad, "scaled", [Window(n, size, 0, n // size, n // size) for size, n in pairs]), "nearest"
    planes = Planes.of(shape, rank, grad)
    flat = planes.view(grad).to(accumulator(grad.dtype))
    for dim, sources in enumerate(_all_sources(sizes, outputs, factors, centred, grad), 1):
        flat = flat.new_zeros(*flat.shape[:dim], sizes[dim - 1], *flat.shape[dim + 1 :]).index_add_(dim, sources, flat)
    return planes.restore(flat.to(grad.dtype), sizes), "nearest"


for _rank in (1, 2, 3):
    for _op, _centred in ((f"upsample_nearest{_rank}d", False), (f"_upsample_nearest_exact{_rank}d", True)):
        _options: Any = {"name": "interpolate", "given": {"centred": _centred, "rank": _rank}, **_PORTABLE}
        implements(_op, only_if=_may_round, **_options)(nearest)
        implements(f"{_op}_backward", **_options)(nearest_backward)
    for _op, _kind in ((f"reflection_pad{_rank}d", "reflect"), (f"replication_pad{_rank}d", "replicate")):
        _options = {"name": "pad_backward", "given": {"kind": _kind, "rank": _rank}, **_PORTABLE}
        implements(f"{_op}_backward", **_options)(pad_backward)
