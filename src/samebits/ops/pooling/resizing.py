"""Backward of resizing and padding. Each takes ATen's arguments, and declines those that PyTorch would refuse."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.registry import Serve, Served, Test, always, implements
from samebits.ops.pooling.planes import Planes, gathered, is_gradient
from samebits.ops.pooling.reference.windows import Axis, Kind


def _resizes(op: str, kind: Kind, rank: int) -> Callable[[Serve], Serve]:
    return implements(f"{op}_backward", name="interpolate_backward", given={"kind": kind, "rank": rank})


def _pads(op: str, kind: Kind, rank: int, native_repeats: Test | None = None) -> Callable[[Serve], Serve]:
    given = {"kind": kind, "rank": rank}
    return implements(f"{op}_backward", name="pad_backward", native_repeats=native_repeats, given=given)


@_resizes("upsample_linear1d", "linear", 1)
@_resizes("upsample_bilinear2d", "linear", 2)
@_resizes("upsample_trilinear3d", "linear", 3)
@_resizes("upsample_bicubic2d", "cubic", 2)
@_resizes("_upsample_bilinear2d_aa", "smooth_linear", 2)
@_resizes("_upsample_bicubic2d_aa", "smooth_cubic", 2)
def interpolate_backward(
    grad: Tensor, outputs: Sequence[int], shape: Sequence[int], align_corners: bool, *factors: float | None,
    kind: Kind, rank: int,
) -> Served:  # fmt: skip
    sizes = shape[2:]
    if not (len(outputs) == len(sizes) == rank and grad.shape == (*shape[:2], *outputs) and grad.dtype in FLOATS):
        return None
    if min(*sizes, *outputs) < 1:
        return None
    like = None if kind.endswith("cubic") else grad
    if list(sizes) == list(outputs):
        # Whatever the factors are, PyTorch copies.
        planes = Planes.of(shape, rank, like)
        return planes.restore(planes.view(grad).clone(), sizes), "copy"
    return gathered(grad, kind, resized_axes(kind, sizes, outputs, align_corners, factors, grad.dtype), like)


def resized_axes(
    kind: Kind, sizes: Sequence[int], outputs: Sequence[int], align_corners: bool, factors: Sequence[float | None],
    dtype: torch.dtype,
) -> list[Axis]:  # fmt: skip
    number = np.float64 if dtype == torch.float64 else np.float32
    centred = int(kind.startswith("smooth") or not align_corners)
    axes = []
    for size, count, factor in zip(sizes, outputs, (*factors, None, None, None), strict=False):
        # Rounded as the forward pass rounds it, so that both use the same weights.
        if align_corners:
            scale = number(size - 1) / number(count - 1) if count > 1 else number(0)
        else:
            scale = number(1 / factor) if factor and factor > 0 else number(size) / number(count)
        axes.append(
            Axis(size, size) if scale == 1 and size == count else Axis(size, count, centred, scale=float(scale))
        )
    return axes


@_pads("reflection_pad1d", "reflect", 1)
@_pads("reflection_pad2d", "reflect", 2, always)
@_pads("reflection_pad3d", "reflect", 3)
@_pads("replication_pad1d", "replicate", 1)
@_pads("replication_pad2d", "replicate", 2)
@_pads("replication_pad3d", "replicate", 3)
def pad_backward(grad: Tensor, input: Tensor, padding: Sequence[int], *, kind: Kind, rank: int) -> Served:
    if len(padding) != 2 * rank or not is_gradient(grad, input, rank):
        return None
    axes = []
    for size, before, after in zip(input.shape[-rank:], padding[-2::-2], padding[::-2], strict=True):
        if kind == "reflect" and max(before, after) >= size:
            return None
        axes.append(Axis(size, size + before + after, int(before)))
    return gathered(grad, kind, axes)
