"""The backward of torchvision's roi_align, roi_pool and their position-sensitive forms, with its ops' arguments.

Bad arguments raise here. torchvision's kernels check few of them, and some releases' kernels don't refuse to vary.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.grouping import keys_of
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.registry import implements
from samebits.ops.sampling.reference import roi as reference
from samebits.ops.sampling.reference import roi_gather
from samebits.ops.sampling.reference.roi import Alignment
from samebits.ops.sampling.splat import splat

# Beyond these, listing every sample takes more than merging a bin's samples into tables.
_MOST_RATIO = 3
_MOST_SAMPLES = 1 << 23


def _check(
    op: str, grad: Tensor, rois: Tensor, bins: Sequence[int], shape: Sequence[int], saved: Tensor | None = None
) -> None:
    """`saved` is the forward pass's second result."""
    channels, spare = divmod(shape[1], max(bins[0] * bins[1], 1) if op.startswith("ps_") else 1)
    if rois.dim() != 2 or rois.size(1) != 5:
        raise RuntimeError(f"{op}: rois must have the shape [K, 5]; got {list(rois.shape)}")
    if spare:
        raise RuntimeError(f"{op}: {shape[1]} channels are not a multiple of the {bins[0]} x {bins[1]} bins")
    if grad.shape != (expected := (rois.size(0), channels, *bins)):
        raise RuntimeError(f"{op}: the gradient must have the shape {list(expected)}; got {list(grad.shape)}")
    if grad.dtype not in FLOATS or (rois.dtype, rois.device) != (grad.dtype, grad.device):
        raise RuntimeError(
            f"{op}: the gradient and rois must share a floating-point dtype and a device; "
            f"got {grad.dtype} on {grad.device} and {rois.dtype} on {rois.device}"
        )
    if saved is not None and (saved.shape, saved.dtype, saved.device) != (grad.shape, torch.int32, grad.device):
        raise RuntimeError(
            f"{op}: the saved indices must be int32 {list(grad.shape)} on {grad.device}; "
            f"got {saved.dtype} {list(saved.shape)} on {saved.device}"
        )


def _image_of(rois: Tensor, images: int) -> Tensor:
    return keys_of(rois[:, 0].long().view(1, -1, 1), images)


def _gathered(
    grad: Tensor, rois: Tensor, shape: Sequence[int], tables: Sequence[Tensor],
    argmax: Tensor | None = None, sensitive: bool = False,
) -> tuple[Tensor, str]:  # fmt: skip
    out, (down, across) = grad.new_empty(shape), tables
    backend.pick(roi_gather.gather, grad)(out, grad, _image_of(rois, shape[0]), down, across, argmax, sensitive)
    return out, "gather"


def _align_tables(rois: Tensor, bins: Sequence[int], shape: Sequence[int], how: Alignment) -> list[Tensor]:
    tabulate, rois = backend.pick(reference.tabulate, rois), rois.contiguous()
    return [tabulate(rois, 1, bins[0], shape[2], how), tabulate(rois, 0, bins[1], shape[3], how)]


@implements("torchvision::_roi_align_backward")
def align_backward(
    grad: Tensor, rois: Tensor, scale: float, rows: int, columns: int,
    images: int, channels: int, height: int, width: int, ratio: int, aligned: bool,
) -> tuple[Tensor, str]:  # fmt: skip
    bins, shape, how = (rows, columns), (images, channels, height, width), Alignment(scale, ratio, aligned)
    _check("roi_align", grad, rois, bins, shape)
    if not grad.numel() or 0 in shape:
        return grad.new_zeros(shape), "empty"
    if not 0 < ratio <= _MOST_RATIO or rois.size(0) * rows * columns * ratio**2 > _MOST_SAMPLES:
        return _gathered(grad, rois, shape, _align_tables(rois, bins, shape, how))
    # Boxes crowd around objects, which costs a segment sum nothing.
    out, locate = grad.new_empty(shape), backend.pick(reference.locate, grad)
    splat(out.flatten(2), grad.flatten(2), locate(rois.contiguous(), bins, shape, how), shape[2:])
    return out, "segment"


@implements("torchvision::_ps_roi_align_backward")
def ps_align_backward(
    grad: Tensor, rois: Tensor, mapping: Tensor, scale: float, rows: int, columns: int, ratio: int, *shape: int
) -> tuple[Tensor, str]:
    """`mapping` is not read: the forward pass always maps a bin to the channel of its own flat position."""
    _check("ps_roi_align", grad, rois, (rows, columns), shape, mapping)
    if not grad.numel() or 0 in shape:
        return grad.new_zeros(shape), "empty"
    tables = _align_tables(rois, (rows, columns), shape, Alignment(scale, ratio, True))
    return _gathered(grad, rois, shape, tables, sensitive=True)


@implements("torchvision::_roi_pool_backward")
def pool_backward(
    grad: Tensor, rois: Tensor, argmax: Tensor, scale: float, rows: int, columns: int, *shape: int
) -> tuple[Tensor, str]:
    _check("roi_pool", grad, rois, (rows, columns), shape, argmax)
    if not grad.numel() or 0 in shape:
        return grad.new_zeros(shape), "empty"
    argmax = argmax.contiguous()
    tables = backend.pick(reference.mark, grad)(argmax, shape[2], shape[3], accumulator(grad.dtype))
    return _gathered(grad, rois, shape, tables, argmax)


@implements("torchvision::_ps_roi_pool_backward")
def ps_pool_backward(
    grad: Tensor, rois: Tensor, mapping: Tensor, scale: float, rows: int, columns: int, *shape: int
) -> tuple[Tensor, str]:
    _check("ps_roi_pool", grad, rois, (rows, columns), shape, mapping)
    if not grad.numel() or 0 in shape:
        return grad.new_zeros(shape), "empty"
    averages, rois = backend.pick(reference.averages, rois), rois.contiguous()
    tables = averages(rois, 1, rows, shape[2], scale), averages(rois, 0, columns, shape[3], scale)
    return _gathered(grad, rois, shape, tables, sensitive=True)
