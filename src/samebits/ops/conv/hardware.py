"""Convolutions and their gradients across hardware. Every device adds in float32, and never on tensor cores."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.layouts import suggests_channels_last
from samebits.ops._core.registry import Served, implements
from samebits.ops.conv import ops
from samebits.ops.conv.geometry import Geometry, empty_result, geometry_of
from samebits.ops.conv.reference.convolution import convolve
from samebits.ops.conv.reference.filters import filter_gradient
from samebits.ops.reductions import rows

Sizes = Sequence[int]

_PORTABLE: dict[str, Any] = {"across": "hardware", "devices": ("CUDA", "CPU"), "all_forms": False}


def _rounds(x: Tensor, *_: object) -> bool:
    return x.numel() > 0 and (x.is_floating_point() or x.is_complex())


@implements("convolution", only_if=_rounds, **_PORTABLE)
@implements("_convolution", only_if=_rounds, **_PORTABLE)
def convolution(*args: Any) -> Served:
    return ops.convolution(*args[:9], allow_tf32=False)


implements("conv_tbc", name="convolution", only_if=_rounds, **_PORTABLE)(ops.time_first)


@implements("convolution_backward", only_if=_rounds, **_PORTABLE)
def convolution_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Sizes | None, stride: Sizes, padding: Sizes, dilation: Sizes,
    transposed: bool, output_padding: Sizes, groups: int, wanted: Sequence[bool],
) -> Served:  # fmt: skip
    if x.dtype not in FLOATS or any((each.dtype, each.device) != (x.dtype, x.device) for each in (grad, weight)):
        return None
    geometry = geometry_of(x, weight, None, stride, padding, dilation, transposed, output_padding, groups)
    if geometry is None or grad.shape != (x.size(0), groups * geometry.width, *(a.length for a in geometry.axes)):
        return None
    to_bias = rows.total(grad, [0, *range(2, grad.dim())]) if wanted[2] else None
    back = geometry.reversed()
    if back.pointwise and any(axis.size != axis.length for axis in back.axes):
        # The output's padding, which no input fed.
        grad = grad[:, :, *(slice(axis.length) for axis in back.axes)]
        back = back._replace(axes=tuple(axis._replace(size=axis.length) for axis in back.axes))
    to_input = to_weight = None
    if wanted[1]:
        to_weight = _empty_like(weight)
        operands = (grad, x, back) if transposed else (x, grad, geometry)
        backend.pick(filter_gradient, x)(to_weight, *operands)
    if wanted[0]:
        to_input = _input_gradient(empty_result(x, weight, back), grad, weight, geometry, back)
    return (to_input, to_weight, to_bias), "ordered"


def _empty_like(weight: Tensor) -> Tensor:
    """In the weight's memory format, which autograd would otherwise copy it to."""
    if weight.dim() > 3 and suggests_channels_last(weight):
        return weight.new_empty(weight.movedim(1, -1).shape).movedim(-1, 1)
    return weight.new_empty(weight.shape)


def _input_gradient(out: Tensor, grad: Tensor, weight: Tensor, geometry: Geometry, back: Geometry) -> Tensor:
    if geometry.pointwise:
        # The same bits, from kernels that have no windows to find.
        weight, back = geometry.filters(weight).transpose(1, 2), back._replace(transposed=False)
    backend.pick(convolve, grad)(out, grad, weight, None, back, False)
    return out
