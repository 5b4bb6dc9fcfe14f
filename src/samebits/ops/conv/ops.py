"""The overrides of ATen's convolutions: the two that `conv1d` and its kin call, and each backend's own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.refusing import refuse
from samebits.ops._core.registry import Served, implements
from samebits.ops.conv.geometry import empty_result, geometry_of
from samebits.ops.conv.reference import convolution as reference
from samebits.runtime import tf32

Sizes = Sequence[int]

_ON_GPU: dict[str, Any] = {"name": "convolution", "across": "batches", "devices": ("CUDA",)}
_ON_CPU: dict[str, Any] = _ON_GPU | {"devices": ("CPU",)}
_ON_BOTH: dict[str, Any] = _ON_GPU | {"devices": ("CUDA", "CPU")}


@implements("convolution", all_forms=False, **_ON_BOTH)
def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes,
    transposed: bool, output_padding: Sizes, groups: int, *, allow_tf32: bool | None = None,
) -> Served:  # fmt: skip
    if any(each is not None and (each.dtype, each.device) != (x.dtype, x.device) for each in (weight, bias)):
        return None
    geometry = geometry_of(x, weight, bias, stride, padding, dilation, transposed, output_padding, groups)
    if geometry is None:
        return None
    if x.dtype not in FLOATS or weight.layout != torch.strided:
        if x.is_complex() or x.is_floating_point():
            refuse("convolution", f"in {x.dtype} with a {weight.layout} weight")
        return None
    if allow_tf32 is None:
        allow_tf32 = tf32.allowed("conv")
    out = empty_result(x, weight, geometry)
    backend.pick(reference.convolve, x)(out, x, weight, bias, geometry, allow_tf32 and x.is_cuda)
    return out, "ordered"


@implements("_convolution", all_forms=False, **_ON_BOTH)
def _with_switches(*args: Any) -> Served:
    *call, _benchmark, _deterministic, _cudnn, allow_tf32 = args
    return convolution(*call, allow_tf32=allow_tf32)


@implements("cudnn_convolution", **_ON_GPU)
def _cudnn(
    x: Tensor, weight: Tensor, padding: Sizes, stride: Sizes, dilation: Sizes, groups: int, *switches: bool
) -> Served:
    return convolution(x, weight, None, stride, padding, dilation, False, (0,), groups, allow_tf32=switches[2])


@implements("cudnn_convolution_transpose", **_ON_GPU)
def _cudnn_transposed(
    x: Tensor,
    weight: Tensor,
    padding: Sizes,
    extra: Sizes,
    stride: Sizes,
    dilation: Sizes,
    groups: int,
    *switches: bool,
) -> Served:
    return convolution(x, weight, None, stride, padding, dilation, True, extra, groups, allow_tf32=switches[2])


@implements("cudnn_convolution_relu", planned=False, **_ON_GPU)
def _cudnn_relu(x: Tensor, weight: Tensor, *args: Any) -> Served:
    bias, stride, padding, dilation, groups = args
    served = convolution(x, weight, bias, stride, padding, dilation, False, (0,), groups)
    return served and (served[0].relu_(), served[1])


@implements("cudnn_convolution_add_relu", planned=False, **_ON_GPU)
def _cudnn_add_relu(x: Tensor, weight: Tensor, z: Tensor, alpha: float | None, *args: Any) -> Served:
    bias, stride, padding, dilation, groups = args
    served = convolution(x, weight, bias, stride, padding, dilation, False, (0,), groups)
    return served and (served[0].add_(z if alpha is None else z * alpha).relu_(), served[1])


@implements("mkldnn_convolution", all_forms=False, **_ON_CPU)
def _onednn(
    x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sizes, stride: Sizes, dilation: Sizes, groups: int
) -> Served:
    return convolution(x, weight, bias, stride, padding, dilation, False, (0,), groups)


@implements("_nnpack_spatial_convolution", all_forms=False, **_ON_CPU)
def _nnpack(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sizes, stride: Sizes = (1,)) -> Served:
    return convolution(x, weight, bias, stride, padding, (1,), False, (0,), 1)


@implements("_slow_conv2d_forward", **_ON_BOTH)
@implements("slow_conv3d_forward", given={"grouped": True}, **_ON_CPU)
@implements("slow_conv_dilated2d", **_ON_BOTH)
@implements("slow_conv_dilated3d", **_ON_BOTH)
@implements("_conv_depthwise2d", given={"grouped": True}, **_ON_GPU)
@implements("conv_depthwise3d", given={"grouped": True}, **_ON_GPU)
def _own(
    x: Tensor, weight: Tensor, taps: Sizes, bias: Tensor | None = None,
    stride: Sizes = (1,), padding: Sizes = (0,), dilation: Sizes = (1,),
    *, grouped: bool = False, extra: Sizes | None = None,
) -> Served:  # fmt: skip
    """PyTorch's own kernels, which also take an input without a batch."""
    if tuple(taps) != weight.shape[2:]:
        refuse("convolution", f"with a kernel size of {list(taps)} and a weight of {list(weight.shape)}")
        return None
    batched = x if x.dim() == weight.dim() else x.unsqueeze(0)
    groups = batched.size(1) // max(weight.size(1), 1) if grouped else 1
    served = convolution(batched, weight, bias, stride, padding, dilation, extra is not None, extra or (0,), groups)
    return served and (served[0] if batched is x else served[0].squeeze(0), served[1])


@implements("slow_conv_transpose2d", **_ON_BOTH)
@implements("slow_conv_transpose3d", **_ON_BOTH)
def _own_transposed(
    x: Tensor, weight: Tensor, taps: Sizes, bias: Tensor | None = None,
    stride: Sizes = (1,), padding: Sizes = (0,), extra: Sizes = (0,), dilation: Sizes = (1,),
) -> Served:  # fmt: skip
    return _own(x, weight, taps, bias, stride, padding, dilation, extra=extra)


@implements("conv_tbc", all_forms=False, **_ON_BOTH)
def time_first(x: Tensor, weight: Tensor, bias: Tensor, padding: int = 0) -> Served:
    if not x.dim() == weight.dim() == 3:
        return None
    served = convolution(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, (1,), (padding,), (1,), False, (0,), 1)
    return served and (served[0].permute(2, 0, 1).contiguous(), served[1])
