"""Cross-entropy of logits, with no copy of them and no host sync."""

import math
from typing import Any

import torch
from torch import Tensor

from samebits.errors import UnsupportedError
from samebits.ops._core import backend
from samebits.ops._core.arguments import whole_number
from samebits.ops._core.dtypes import FLOATS, INDEX_TYPES
from samebits.ops._core.reference.order import accumulator
from samebits.ops.losses import walks
from samebits.ops.losses.reference import cross_entropy
from samebits.ops.losses.reference.cross_entropy import Objective, gradient
from samebits.runtime import custom_ops, transforms, usage


def checked_objective(
    scores: Tensor, target: Tensor, size: int, ignore_index: int, reduction: str, label_smoothing: float, z_loss: float
) -> Objective:
    """Checks what every form of the loss takes. `scores` has a row for each target."""
    if scores.dtype not in FLOATS or target.dtype not in INDEX_TYPES:
        raise TypeError(f"Got {scores.dtype} values and {target.dtype} targets. Give floats, and int64 class numbers.")
    if not scores.dim() or scores.shape[:-1] != target.shape:
        raise ValueError(
            f"Got values of {list(scores.shape)} and targets of {list(target.shape)}. "
            "Give one target for each row along the last dimension."
        )
    if scores.device != target.device:
        raise ValueError(f"The targets are on {target.device}. Move them to {scores.device}, where the rest is.")
    if not 0 < size <= 2**30:
        raise ValueError(f"The vocabulary has {size} classes. Give from 1 to 2**30.")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction is {reduction!r}. Give "mean", "sum" or "none".')
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}. Give a number from 0 to 1.")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss is {z_loss}. Give a finite number of 0 or more, such as 1e-4.")
    return Objective(whole_number("ignore_index", ignore_index), float(label_smoothing), float(z_loss), size)


def as_rows(logits: Tensor) -> Tensor:
    """A matrix with adjacent columns."""
    rows = logits.reshape(-1, logits.size(-1))
    return rows if rows.stride(1) == 1 else rows.contiguous()


def reduced(losses: Tensor, target: Tensor, ignored: int, reduction: str) -> Tensor:
    if reduction == "none":
        return losses if target.dim() == 1 else losses.view(target.shape)
    return losses.sum() / (target != ignored).sum() if reduction == "mean" else losses.sum()


def can_start_early(dtype: torch.dtype, reduction: str) -> bool:
    """Whether the forward pass can make the gradient, up to one factor. In float16 it would underflow unscaled."""
    return reduction != "none" and dtype != torch.float16


def row_weights(target: Tensor, ignored: int, reduction: str, dtype: torch.dtype) -> Tensor:
    """What a mean or a sum multiplies each row's loss by."""
    if reduction == "mean":
        return (target != ignored).sum().to(dtype).reciprocal().expand(target.shape)
    return target.new_ones((), dtype=dtype).expand(target.shape)


def refuse_second_derivative(name: str, grad: Tensor) -> None:
    """For a backward pass. `once_differentiable` would let a loss's gradient pass as a constant."""
    transforms.refuse_tangents(name, grad)
    if torch.is_grad_enabled():
        raise UnsupportedError(f"{name} has no second derivative. With create_graph, use plain fused_cross_entropy.")


@torch.library.custom_op("samebits::fused_cross_entropy", mutates_args=())
def _measure_op(
    logits: Tensor, target: Tensor, ignored: int, smoothing: float, z_loss: float, size: int, start: int
) -> tuple[Tensor, Tensor]:
    """Each row's loss and statistics. The numbers are an `Objective`."""
    usage.count("fused_cross_entropy", "rows")
    objective = Objective(ignored, smoothing, z_loss, size, start)
    return walks.forward(as_rows(logits), target.contiguous(), objective)


@_measure_op.register_fake
def _(logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    wide = accumulator(logits.dtype)
    return logits.new_empty(logits.size(0), dtype=wide), logits.new_empty(4, logits.size(0), dtype=wide)


@torch.library.custom_op("samebits::fused_cross_entropy_backward", mutates_args=())
def _differentiate_op(
    logits: Tensor, target: Tensor, statistics: Tensor, weights: Tensor,
    ignored: int, smoothing: float, z_loss: float, size: int, start: int,
) -> Tensor:  # fmt: skip
    """The gradient of the weighted sum of the losses, from the statistics of whole rows."""
    out, objective = logits.new_empty(logits.shape), Objective(ignored, smoothing, z_loss, size, start)
    walks.backward(out, as_rows(logits), target.contiguous(), statistics.contiguous(), weights, objective)
    return out


@_differentiate_op.register_fake
def _(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.objective = Objective(*inputs[2:])


def _backward(ctx: Any, weights: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    logits, target, statistics = ctx.saved_tensors
    if torch.is_grad_enabled():  # for a second derivative
        x = logits.to(weights.dtype)
        grad = gradient(x.softmax(1), x.logsumexp(1), target, weights, ctx.objective).to(logits.dtype)
    else:
        grad = differentiate(logits, target, statistics, weights, *ctx.objective)
    return grad, None, None, None, None, None, None


differentiate = custom_ops.served(_differentiate_op)
measure = custom_ops.served(_measure_op, _backward, _remember)


class _Overwriting(torch.autograd.Function):
    """The gradient takes the logits' place. Their version is raised, so autograd refuses whatever else saved them."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, objective: Objective, reduction: str) -> Tensor:
        usage.count("fused_cross_entropy", "overwrite")
        early, wide = can_start_early(logits.dtype, reduction), accumulator(logits.dtype)
        weights = row_weights(target, objective.ignored, reduction, wide)
        losses, statistics = walks.forward(logits, target, objective, weights if early else None)
        if early:
            torch.autograd.graph.increment_version(logits)
        ctx.save_for_backward(logits.detach(), target, statistics, weights)
        ctx.early, ctx.objective = early, objective
        return reduced(losses, target, objective.ignored, reduction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("fused_cross_entropy with overwrite_logits", grad)
        logits, target, statistics, weights = ctx.saved_tensors
        out = logits.detach()
        if ctx.early:
            backend.pick(cross_entropy.rescale, logits)(out, out, grad)
        else:
            walks.backward(out, out, target, statistics, weights * grad, ctx.objective)
        torch.autograd.graph.increment_version(logits)
        return out, None, None, None


def fused_cross_entropy(
    logits: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean",
    label_smoothing: float = 0.0, z_loss: float = 0.0, overwrite_logits: bool = False,
) -> Tensor:  # fmt: skip
    """The cross-entropy of `logits[..., classes]`, in float32, or in float64 for such logits.

    A token's loss and gradient depend on its own logits only, in the order that `kernels.cross_entropy` states.

    Args:
        logits: With the classes last, unlike in `F.cross_entropy`.
        target: A class number for each row. One out of range is an `IndexError`, or on a GPU a device-side assertion.
        ignore_index: As in `F.cross_entropy`, like `reduction` and `label_smoothing`.
        z_loss: Adds this multiple of `logsumexp(logits) ** 2` to each counted token's loss.
        overwrite_logits: Lets the gradient take the logits' memory. Don't read them after the call.
    """
    size = logits.size(-1) if logits.dim() else 0
    objective = checked_objective(logits, target, size, ignore_index, reduction, label_smoothing, z_loss)
    rows, flat = logits.reshape(-1, size), target.reshape(-1)
    # The compiler plans memory by itself.
    if overwrite_logits and not torch.compiler.is_compiling() and rows.requires_grad and torch.is_grad_enabled():
        loss: Tensor = _Overwriting.apply(rows.contiguous(), flat.contiguous(), objective, reduction)
        return loss.view(target.shape) if reduction == "none" else loss
    return reduced(measure(rows, flat, *objective)[0], target, objective.ignored, reduction)
