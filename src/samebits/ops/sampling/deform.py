"""The backward of torchvision's deform_conv2d: two matrix products around a splat.

Bad arguments raise here. torchvision's kernel checks none of them, and in some releases doesn't refuse to vary.
"""

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.registry import implements
from samebits.ops.sampling.reference import deform as reference
from samebits.ops.sampling.reference import splat as splat_reference
from samebits.ops.sampling.reference.deform import Window
from samebits.ops.sampling.splat import splat

# In one slab of images, unless one image has more.
_MOST_COLUMN_VALUES = 1 << 26
_MOST_POINTS = 1 << 22


def _check(
    grad: Tensor, input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor | None, bias: Tensor,
    window: Window, groups: int,
) -> None:  # fmt: skip
    (images, channels), filters, taps = input.shape[:2], weight.size(0), window.taps[0] * window.taps[1]
    if min(groups, window.groups, *window.taps, *window.stride, *window.dilation) < 1 or min(window.padding) < 0:
        raise RuntimeError(f"deform_conv2d: sizes must be positive; got {window} and {groups} groups of weights")
    if channels % groups or channels % window.groups or filters % groups:
        raise RuntimeError(
            f"deform_conv2d: {channels} channels and {filters} filters don't divide into {groups} groups of weights "
            f"and {window.groups} of offsets"
        )
    if bias.numel() != filters:
        raise RuntimeError(f"deform_conv2d: bias must have {filters} elements; got {list(bias.shape)}")
    size = [
        (length + 2 * padding - dilation * (count - 1) - 1) // stride + 1
        for length, count, stride, padding, dilation in zip(input.shape[2:], *window[:4], strict=True)
    ]
    for name, tensor, shape in (
        ("the gradient", grad, (images, filters, *size)),
        ("weight", weight, (filters, channels // groups, *window.taps)),
        ("offset", offset, (images, window.groups * taps * 2, *size)),
        ("mask", mask, (images, window.groups * taps, *size)),
    ):
        if tensor is not None and (tensor.shape, tensor.dtype, tensor.device) != (shape, input.dtype, input.device):
            raise RuntimeError(
                f"deform_conv2d: {name} must be {input.dtype} {list(shape)} on {input.device}; "
                f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )


def _channels_last(x: Tensor) -> Tensor:
    """[images, height, width, channels], contiguous."""
    if (moved := x.movedim(1, 3)).is_contiguous():
        return moved
    rows = x.new_empty(moved.shape)
    backend.pick(splat_reference.to_rows, x)(rows, x.flatten(2))
    return rows


def _slab(
    filters: Tensor, window: Window, grad: Tensor, input: Tensor, offset: Tensor, mask: Tensor | None,
    for_input: Tensor, for_offset: Tensor, for_mask: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Fill the last three, and return the gradients of [groups, filters, taps * channels] `filters` and of the bias."""
    size, (groups, each, _) = input.shape[2:], filters.shape
    upstream = _channels_last(grad).view(-1, groups, each).transpose(0, 1).to(filters.dtype)
    shape = (groups, -1, input.size(1) // groups)
    # With `out`, autocast keeps out of it.
    columns = torch.bmm(upstream, filters, out=filters.new_empty(groups, upstream.size(1), filters.size(2)))
    columns = columns.view(shape).transpose(0, 1).contiguous()
    channels = input.size(1) // window.groups
    planes = for_input.view(-1, channels, size.numel())
    splat(
        planes, columns.view(1, -1, channels).mT, backend.pick(reference.locate, grad)(offset, mask, size, window), size
    )
    backend.pick(reference.resample, grad)(
        for_offset, for_mask, columns, _channels_last(input).movedim(3, 1), offset, mask, window
    )
    for_filters = torch.empty_like(filters)
    for group in range(groups):
        # Unlike `bmm`, this cuts a long sum into parts, which makes it several times as accurate.
        torch.mm(upstream[group].T, columns[:, group].reshape(upstream.size(1), -1), out=for_filters[group])
    return for_filters, torch.sum(upstream, 1, out=upstream.new_empty(groups, each))


@implements("torchvision::_deform_conv2d_backward")
def backward(
    grad: Tensor, input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor,
    stride_y: int, stride_x: int, padding_y: int, padding_x: int, dilation_y: int, dilation_x: int,
    groups: int, offset_groups: int, use_mask: bool,
) -> tuple[tuple[Tensor, ...], str]:  # fmt: skip
    """The gradients of input, weight, offset, mask and bias. The weight's and bias's are added slab by slab."""
    if input.dim() != 4 or weight.dim() != 4 or input.dtype not in FLOATS:
        raise RuntimeError(
            f"deform_conv2d: input and weight must be 4-D and floating-point; "
            f"got {input.dtype} {list(input.shape)} and {list(weight.shape)}"
        )
    taps = (weight.size(2), weight.size(3))
    window = Window(taps, (stride_y, stride_x), (padding_y, padding_x), (dilation_y, dilation_x), offset_groups)
    _check(grad, input, weight, offset, mask if use_mask else None, bias, window, groups)
    if not grad.numel() or not input.numel():
        for_bias = grad.sum((0, 2, 3)).view(bias.shape).to(bias.dtype)
        return (*(x.new_zeros(x.shape) for x in (input, weight, offset, mask)), for_bias), "empty"

    for_input, for_offset = input.new_empty(input.shape), offset.new_empty(offset.shape)
    for_mask = mask.new_empty(mask.shape) if use_mask else mask.new_zeros(mask.shape)
    filters = (
        weight.movedim(1, 3).reshape(groups, weight.size(0) // groups, -1).to(accumulator(input.dtype)).contiguous()
    )
    points = offset[0].numel() // 2
    step = max(min(_MOST_POINTS, _MOST_COLUMN_VALUES * offset_groups // input.size(1)) // points, 1)
    totals: tuple[Tensor, ...] = ()
    for first in range(0, input.size(0), step):
        at = slice(first, first + step)
        parts = _slab(
            filters, window, grad[at], input[at], offset[at].contiguous(), mask[at].contiguous() if use_mask else None,
            for_input[at], for_offset[at], for_mask[at] if use_mask else None,
        )  # fmt: skip
        totals = tuple(map(Tensor.add_, totals, parts)) or parts
    for_weight = weight.new_empty(weight.shape).copy_(totals[0].view(weight.size(0), *taps, -1).movedim(3, 1))
    for_bias = totals[1].reshape(bias.shape).to(bias.dtype)
    return (for_input, for_weight, for_offset, for_mask, for_bias), "segment"
