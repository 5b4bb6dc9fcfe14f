"""An output projection and its cross-entropy, a chunk of tokens at a time, so that the logits never exist whole.

Where it can, the forward pass makes the gradients while it has each chunk. That takes three matrix products, as the
unfused form does. Otherwise the backward pass computes the logits again.
"""

from typing import Any, cast

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.reference.order import accumulator
from samebits.ops.losses import walks
from samebits.ops.losses.logits import (
    can_start_early,
    checked_objective,
    reduced,
    refuse_second_derivative,
    row_weights,
)
from samebits.ops.losses.reference import cross_entropy
from samebits.ops.losses.reference.cross_entropy import Objective
from samebits.runtime import level, usage
from samebits.runtime.level import Level

# These decide the bits. Below the first, launches take longer than the work. Past the second, products gain no speed.
FEWEST_LOGITS, AMPLE_TOKENS = 1 << 22, 2048


def _chunk_length(tokens: int, width: int, size: int, widened: bool) -> int:
    """A chunk's logits take about the memory of the input, or of the weight if a rounded gradient will need that."""
    chunks, roomy = -(-size // width), min(width // 2 + 1, AMPLE_TOKENS)
    needed = max(-(-tokens // chunks), FEWEST_LOGITS // size, roomy if widened else 1)
    return 1 << (min(needed, max(tokens // 2, 1)) - 1).bit_length()


def _outputs(x: Tensor, weight: Tensor, needs: list[bool], low_memory: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Room for the losses and for the gradients of the input, weight and bias. One that isn't needed is empty."""
    wide = accumulator(x.dtype)
    return (
        x.new_empty(x.size(0), dtype=wide),
        x.new_empty(x.shape if needs[0] else (0,)),
        x.new_empty(weight.shape if needs[1] else (0,), dtype=x.dtype if low_memory else wide),
        x.new_empty(weight.size(0) if needs[2] else 0, dtype=wide),
    )


def _add_product(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    beta = 0 if first else 1
    # Only a GPU can widen as it multiplies.
    widens = total.dtype != a.dtype and total.is_cuda and level.current is not Level.HARDWARE
    if widens and torch.cuda.get_device_capability(total.device) >= (8, 0):
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=beta, out=total)
    else:
        torch.addmm(total, a.to(total.dtype), b.to(total.dtype), beta=beta, out=total)


@torch.library.custom_op("samebits::linear_cross_entropy", mutates_args=())
def _chunks(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, weights: Tensor | None, needs: list[bool],
    low_memory: bool, ignored: int, smoothing: float, z_loss: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Each token's loss, and the gradients of their sum under `weights`. It computes in the input's dtype."""
    usage.count("linear_cross_entropy", "chunks")
    (tokens, width), size = x.shape, weight.size(0)
    losses, grad_x, grad_weight, grad_bias = _outputs(x, weight, needs, low_memory)
    length = _chunk_length(tokens, width, size, needs[1] and grad_weight.dtype != weight.dtype)
    weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    # Matrix products are several times slower on rows that are not aligned.
    room = x.new_empty(min(length, tokens), size + -size % 8)[:, :size]
    target, objective = target.contiguous(), Objective(ignored, smoothing, z_loss, size)
    grad_bias.zero_()
    if not tokens:
        grad_weight.zero_()
    for first in range(0, tokens, length):
        part, logits = slice(first, first + length), room[: tokens - first]
        if bias is None:
            torch.mm(x[part], weight.T, out=logits)
        else:
            torch.addmm(bias, x[part], weight.T, out=logits)
        losses[part] = walks.forward(logits, target[part], objective, None if weights is None else weights[part])[0]
        if needs[0]:
            torch.mm(logits, weight, out=grad_x[part])
        if needs[1]:
            _add_product(grad_weight, logits.T, x[part], not first)
        if needs[2]:
            grad_bias += logits.sum(0, dtype=grad_bias.dtype)
    return losses, grad_x, grad_weight, grad_bias


@_chunks.register_fake
def _(
    x: Tensor, weight: Tensor, bias: Any, target: Any, weights: Any, needs: list[bool], low_memory: bool, *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _outputs(x, weight, needs, low_memory)


def _rescaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    if torch.compiler.is_compiling():
        return (x.to(factor.dtype) * factor).to(dtype)
    out = x if x.dtype == dtype else torch.empty_like(x, dtype=dtype)
    backend.pick(cross_entropy.rescale, x)(out, x, factor)
    return out


class _Projected(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor,
        needs: list[bool], reduction: str, options: tuple[bool, int, float, float],
    ) -> Tensor:  # fmt: skip
        ignored, early = options[1], any(needs) and can_start_early(x.dtype, reduction)
        weights = row_weights(target, ignored, reduction, accumulator(x.dtype))
        wanted = needs if early else [False] * 3
        losses, *grads = _chunks(x, weight, bias, target, weights if early else None, wanted, *options)
        ctx.save_for_backward(x, weight, bias, target, weights)
        ctx.grads, ctx.needs, ctx.options = grads if early else None, needs, options
        return reduced(losses, target, ignored, reduction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("linear_cross_entropy", grad)
        x, weight, bias, target, weights = ctx.saved_tensors
        grads = ctx.grads
        if grads is None:
            grads = _chunks(x, weight, bias, target, weights * grad, ctx.needs, *ctx.options)[1:]
            grad = grad.new_ones(())
        elif not torch.compiler.is_compiling():
            ctx.grads = None  # They are scaled in place and given away, so a second backward pass makes its own.
        found = zip(grads, (x, weight, bias), ctx.needs, strict=True)
        results = [_rescaled(each, grad, like.dtype) if needed else None for each, like, needed in found]
        return *results, None, None, None, None


def linear_cross_entropy(
    input: Tensor, weight: Tensor, target: Tensor, *, bias: Tensor | None = None, ignore_index: int = -100,
    reduction: str = "mean", label_smoothing: float = 0.0, z_loss: float = 0.0, low_memory: bool = False,
) -> Tensor:  # fmt: skip
    """`fused_cross_entropy(F.linear(input, weight, bias), target, ...)`, without ever holding all the logits.

    Tokens go in chunks whose length depends on shapes and dtypes only. The weight's gradient is added up chunk by
    chunk in float32 or wider, and rounded once. Autocast acts as on `F.linear`. There is no second derivative.

    Args:
        low_memory: Add up a half-precision weight's gradient in that precision. That saves twice the weight's memory,
            and rounds after every chunk.
    """
    if weight.dim() != 2 or input.shape[-1:] != weight.shape[1:] or not weight.size(1):
        raise ValueError(
            f"Got an input of {list(input.shape)} and a weight of {list(weight.shape)}. "
            "Give [..., features] and [classes, features], with at least one feature."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"The bias has the shape {list(bias.shape)}. Give [{weight.size(0)}], one for each class.")
    objective = checked_objective(input, target, weight.size(0), ignore_index, reduction, label_smoothing, z_loss)
    cast_down = torch.is_autocast_enabled(input.device.type) and input.dtype != torch.float64
    for name, each in (("weight", weight), ("bias", weight if bias is None else bias)):
        castable = cast_down and each.is_floating_point() and each.dtype != torch.float64
        if each.device != input.device or not (each.dtype == input.dtype or castable):
            raise TypeError(
                f"The {name} is {each.dtype} on {each.device} and the input {input.dtype} on {input.device}. "
                "Give both one device, and one dtype unless autocast is on."
            )
    x = input.reshape(-1, weight.size(1))
    x = x.to(torch.get_autocast_dtype(input.device.type)) if cast_down else x
    needs = [torch.is_grad_enabled() and each is not None and each.requires_grad for each in (x, weight, bias)]
    options = low_memory and weight.dtype == x.dtype, *objective[:3]
    loss = cast(Tensor, _Projected.apply(x, weight, bias, target.reshape(-1), needs, reduction, options))
    return loss.view(target.shape) if reduction == "none" else loss
