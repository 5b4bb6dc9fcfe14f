"""RMS norm across hardware. PyTorch has fused ops for it on a GPU only, so it is replaced above autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.registry import Served, implements
from samebits.ops.norms import layers
from samebits.ops.norms.gradients import row_gradients
from samebits.ops.reductions.rows import HARDWARE
from samebits.runtime import custom_ops, dispatch, transforms

_COMPOSITE: dict[str, Any] = {"name": "rms_norm", "composite": True, "planned": False, **HARDWARE}


@torch.library.custom_op("samebits::rms_norm", mutates_args=())
def _normalise_op(x: Tensor, weight: Tensor | None, rank: int, eps: float) -> tuple[Tensor, Tensor]:
    """The result, and each row's scale. A row is the last `rank` dimensions."""
    found = layers.normalised(x, x.shape[-rank:], weight, None, eps, False)
    assert found is not None
    return found[0], found[2]


@torch.library.custom_op("samebits::rms_norm_backward", mutates_args=())
def _differentiate_op(
    grad: Tensor, x: Tensor, scale: Tensor, weight: Tensor | None, for_x: bool, for_weight: bool
) -> tuple[Tensor, Tensor]:
    """A gradient that isn't needed is empty."""
    first, second, _ = row_gradients(grad, x, None, scale, weight, None, (for_x, for_weight, False))
    return x.new_empty(0) if first is None else first, x.new_empty(0) if second is None else second


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[2:]


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, scale), needs = ctx.saved_tensors, (ctx.needs_input_grad[0], ctx.needs_input_grad[1])
    if torch.is_grad_enabled() or transforms.transformed():
        found = _gradients_by_formula(grad, x, weight, *ctx.options)
    else:
        found = _differentiate(grad, x, scale, weight, *needs)
    return *(each if needed else None for each, needed in zip(found, needs, strict=True)), None, None


_differentiate = custom_ops.served(_differentiate_op)
_normalise = custom_ops.served(_normalise_op, _backward, _remember)


def _by_formula(x: Tensor, weight: Tensor | None, rank: int, eps: float) -> tuple[Tensor, Tensor]:
    """In ops that every transform and tensor subclass knows."""
    wide = x.to(accumulator(x.dtype))
    scale = ((wide * wide).mean([*range(-rank, 0)], keepdim=True) + eps).rsqrt()
    return (wide * scale if weight is None else wide * scale * weight).to(x.dtype), scale


def _gradients_by_formula(
    grad: Tensor, x: Tensor, weight: Tensor | None, rank: int, eps: float
) -> tuple[Tensor, Tensor | None]:
    """Autograd can go through this."""
    wide = accumulator(x.dtype)
    y, scale = _by_formula(x.to(wide), None, rank, eps)
    g = grad.to(wide) if weight is None else grad.to(wide) * weight
    for_x = ((g - y * (g * y).mean([*range(-rank, 0)], keepdim=True)) * scale).to(x.dtype)
    return for_x, None if weight is None else (grad * y).sum_to_size(weight.shape).to(weight.dtype)


def _checked_eps(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> float | None:
    """None if PyTorch would refuse the call."""
    if not shape or x.shape[-len(shape) :] != tuple(shape) or x.dtype not in FLOATS:
        return None
    if weight is not None and (weight.shape != tuple(shape) or weight.device != x.device):
        return None
    return torch.finfo(accumulator(x.dtype)).eps if eps is None else eps


@implements("rms_norm", **_COMPOSITE)
def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Served:
    if (eps := _checked_eps(x, shape, weight, eps)) is None:
        return None
    plain = not any(map(dispatch.is_wrapper, (x, weight))) and not transforms.transformed()
    if plain and x.numel() and (weight is None or weight.dtype in (x.dtype, accumulator(x.dtype))):
        return layers.in_format_of(x, _normalise(x, weight, len(shape), eps)[0]), "fixed_point"
    return _by_formula(x, weight, len(shape), eps)[0].contiguous(), "formula"


@implements("_fused_rms_norm", **_COMPOSITE)
def fused_rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Served:
    if (eps := _checked_eps(x, shape, weight, eps)) is None:
        return None
    return tuple(each.contiguous() for each in _by_formula(x, weight, len(shape), eps)), "formula"
