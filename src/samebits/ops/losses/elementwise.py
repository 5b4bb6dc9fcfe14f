"""The losses that compare two tensors element by element, across hardware. Each takes ATen's arguments.

Each is one formula in float32 or float64. A loss is rounded once, after its sum.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.elementary.functions import log, log1p
from samebits.ops._core.elementary.terms import Formula, Term, copysign, maximum, where
from samebits.ops._core.elementwise import serve
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.registry import Served, implements
from samebits.ops.reductions.rows import HARDWARE, total

UNREDUCED, MEAN = 0, 1


def reduced(losses: Tensor, reduction: int, dtype: torch.dtype) -> Tensor:
    if reduction == UNREDUCED:
        return losses.to(dtype)
    if not losses.numel():
        return losses.new_full((), torch.nan if reduction == MEAN else 0, dtype=dtype)
    return total(losses, range(losses.dim()), dtype=dtype, divisor=losses.numel() if reduction == MEAN else 1)


def require(holds: Tensor, message: str) -> None:
    """A `RuntimeError`, or on a GPU a device-side assertion, as in PyTorch's kernels."""
    torch._assert_async(holds.all(), message)


def _loss(formula: Formula, reduction: int, x: Tensor, target: Tensor, *others: Any) -> Served:
    dtype = x.dtype if x.dtype == target.dtype else torch.result_type(x, target)
    if dtype not in FLOATS:
        return None
    served = serve(formula, x, target, *others, dtype=dtype if reduction == UNREDUCED else accumulator(dtype))
    return served and (reduced(served[0], reduction, dtype), served[1])


def _gradient(formula: Formula, reduction: int, grad: Tensor, x: Tensor, target: Tensor, *others: Any) -> Served:
    count, wide = x.numel() if reduction == MEAN else 1, target.dtype == torch.float64
    return serve(formula, x, target, *others, grad, count, dtype=x.dtype, wide=wide)


def _squared(x: Term, target: Term) -> Term:
    difference = x - target
    return difference * difference


def _squared_gradient(x: Term, target: Term, grad: Term, count: Term) -> Term:
    return (x - target) * (grad / count * 2)


@implements("mse_loss", **HARDWARE)
def mse_loss(x: Tensor, target: Tensor, reduction: int = MEAN) -> Served:
    return _loss(_squared, reduction, x, target)


@implements("mse_loss_backward", name="mse_loss", **HARDWARE)
def mse_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Served:
    return _gradient(_squared_gradient, reduction, grad, x, target)


def _bent(x: Term, target: Term, bend: Term, slope: Term, divisor: Term) -> Term:
    size = abs(x - target)
    return where(size < bend, size * 0.5 * size / divisor, (size - bend * 0.5) * slope)


def _bent_gradient(x: Term, target: Term, bend: Term, slope: Term, divisor: Term, grad: Term, count: Term) -> Term:
    difference = x - target
    beyond = (abs(difference) >= bend) & difference.differs(0)
    return where(beyond, copysign(slope, difference), difference / divisor) * (grad / count)


def _shape(bend: float, smooth: bool) -> tuple[float, float, float]:
    """Smooth L1 is Huber's loss divided by `bend`. With none, it is L1."""
    return (bend, 1, bend or 1) if smooth else (bend, bend, 1)


@implements("huber_loss", **HARDWARE)
@implements("smooth_l1_loss", name="huber_loss", given={"smooth": True}, **HARDWARE)
def huber_loss(x: Tensor, target: Tensor, reduction: int = MEAN, bend: float = 1, *, smooth: bool = False) -> Served:
    if not (bend >= 0 if smooth else bend > 0):
        return None
    return _loss(_bent, reduction, x, target, *_shape(bend, smooth))


@implements("huber_loss_backward", name="huber_loss", **HARDWARE)
@implements("smooth_l1_loss_backward", name="huber_loss", given={"smooth": True}, **HARDWARE)
def huber_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, bend: float, *, smooth: bool = False
) -> Served:
    return _gradient(_bent_gradient, reduction, grad, x, target, *_shape(bend, smooth))


def _binary(x: Term, target: Term, weight: Term) -> Term:
    return ((target - 1) * maximum(log1p(-x), -100) - target * maximum(log(x), -100)) * weight


def _binary_gradient(x: Term, target: Term, weight: Term, grad: Term, count: Term) -> Term:
    return (x - target) / maximum((1 - x) * x, 1e-12) * weight * (grad / count)


def _are_alike(x: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    if weight is not None and torch.broadcast_shapes(x.shape, weight.shape) != x.shape:
        return False
    return x.dtype in FLOATS and x.dtype == target.dtype and x.squeeze().shape == target.squeeze().shape


@implements("binary_cross_entropy", planned=False, **HARDWARE)
def binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN) -> Served:
    if not _are_alike(x, target, weight):
        return None
    require((x >= 0) & (x <= 1), "all elements of input should be between 0 and 1")
    require((target >= 0) & (target <= 1), "all elements of target should be between 0 and 1")
    return _loss(_binary, reduction, x, target.reshape(x.shape), 1 if weight is None else weight)


@implements("binary_cross_entropy_backward", name="binary_cross_entropy", planned=False, **HARDWARE)
def binary_cross_entropy_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN
) -> Served:
    if not _are_alike(x, target, weight):
        return None
    return _gradient(_binary_gradient, reduction, grad, x, target.reshape(x.shape), 1 if weight is None else weight)


@implements("binary_cross_entropy_with_logits", name="binary_cross_entropy", composite=True, planned=False, **HARDWARE)
def binary_cross_entropy_with_logits(
    x: Tensor, target: Tensor, weight: Tensor | None = None, positive: Tensor | None = None, reduction: int = MEAN
) -> Served:
    """Above autograd, since PyTorch's derivative differs between releases. In this form neither part cancels."""
    shapes = (each.shape for each in (x, target, weight, positive) if each is not None)
    if x.dtype not in FLOATS or target.dtype not in FLOATS or torch.broadcast_shapes(*shapes) != target.shape:
        return None
    wide = accumulator(torch.promote_types(x.dtype, target.dtype))
    z, y = x.to(wide), target.to(wide)
    losses = (y - 1) * logsigmoid(-z) - (y if positive is None else y * positive) * logsigmoid(z)
    losses = losses if weight is None else losses * weight
    loss = losses if reduction == UNREDUCED else losses.mean() if reduction == MEAN else losses.sum()
    return loss.to(target.dtype), "formula"
