"""Group norm's derivatives across hardware. PyTorch's second derivative rounds otherwise before torch 2.14."""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.reference.order import accumulator
from samebits.runtime import transforms

_Optional = Tensor | None


def differentiably(x: Tensor, weight: _Optional, bias: _Optional, *sizes: Any) -> tuple[Tensor, ...]:
    """Takes the arguments of `native_group_norm`, and gives its results."""
    if not transforms.transformed():
        results: tuple[Tensor, ...] = _GroupNorm.apply(x, weight, bias, *sizes)
        return results
    detached: Any = [None if each is None else each.detach() for each in (x, weight, bias)]
    pairs = zip(torch.native_group_norm(*detached, *sizes), _by_formula(x, weight, bias, *sizes), strict=True)
    # The kernel's values, with the formula's derivatives.
    return tuple(value - (near.detach() - near).to(value.dtype) for value, near in pairs)


def _by_formula(
    x: Tensor, weight: _Optional, bias: _Optional, samples: int, channels: int, places: int, groups: int, eps: float
) -> tuple[Tensor, ...]:
    rows = x.to(accumulator(x.dtype)).reshape(samples, groups, -1)
    mean = rows.mean(2)
    centred = rows - mean[..., None]
    scale = ((centred * centred).mean(2) + eps).rsqrt()
    y = (centred * scale[..., None]).reshape(samples, channels, places)
    y = y if weight is None else y * weight[:, None]
    return (y if bias is None else y + bias[:, None]).reshape(x.shape), mean, scale


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: _Optional, bias: _Optional, *sizes: Any) -> tuple[Tensor, ...]:
        results = torch.native_group_norm(x, weight, bias, *sizes)
        ctx.save_for_backward(x, weight, *results[1:])
        ctx.set_materialize_grads(False)
        ctx.sizes = sizes
        return results

    @staticmethod
    def backward(ctx: Any, *grads: _Optional) -> tuple[_Optional, ...]:
        (x, weight, mean, scale), needs = ctx.saved_tensors, ctx.needs_input_grad[:3]
        if torch.is_grad_enabled() or [each is not None for each in grads] != [True, False, False]:
            found = _gradients_by_formula(grads, x, weight, ctx.sizes)
        else:
            found = torch.ops.aten.native_group_norm_backward(grads[0], x, mean, scale, weight, *ctx.sizes[:4], needs)
        return *(each if needed else None for each, needed in zip(found, needs, strict=True)), *[None] * len(ctx.sizes)


def _gradients_by_formula(
    grads: tuple[_Optional, ...], x: Tensor, weight: _Optional, sizes: tuple[Any, ...]
) -> tuple[Tensor, ...]:
    """Autograd can go through this. `grads` are those of the result, the mean and the scale."""
    samples, channels, places, groups, _ = sizes
    y, _, scale = _by_formula(x, None, None, *sizes)
    y = y.reshape(samples, channels, places)
    grad = torch.zeros_like(y) if grads[0] is None else grads[0].to(y.dtype).reshape(y.shape)
    rows, g = (each.reshape(samples, groups, -1) for each in (y, grad if weight is None else grad * weight[:, None]))
    shift, stretch = g.mean(2), (g * rows).mean(2)
    shift = shift if grads[1] is None else shift - grads[1] / (scale * rows.size(2))
    stretch = stretch if grads[2] is None else stretch + grads[2] * scale / rows.size(2)
    for_x = (g - shift[..., None] - rows * stretch[..., None]) * scale[..., None]
    return for_x.reshape(x.shape), (grad * y).sum((0, 2)), grad.sum((0, 2))
