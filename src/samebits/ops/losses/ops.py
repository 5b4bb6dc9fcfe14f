"""Spatial NLL loss, and the backward of CTC loss. Each takes ATen's arguments."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS, INDEX_TYPES
from samebits.ops._core.native import native
from samebits.ops._core.paths import Rule, scatter_into
from samebits.ops._core.registry import Served, implements
from samebits.ops.losses.reference import ctc_loss
from samebits.ops.losses.reference import nll_loss2d as nll_reference

_UNREDUCED, _MEAN, _SUM = 0, 1, 2
_ROUNDS_TO_INFINITY = 65520  # in float16
aten = torch.ops.aten


@implements("nll_loss2d_forward", name="nll_loss2d")
def nll_loss_2d(input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Served:
    """The loss and the total weight. PyTorch's unreduced kernel adds nothing, and so repeats."""
    if reduction == _UNREDUCED:
        return None
    paired = input.dim() == 4 and target.shape == input.shape[:1] + input.shape[2:] and target.device == input.device
    if not (paired and input.dtype in FLOATS and target.dtype == torch.int64 and input.numel()):
        # Under the flag only this form gets as far as PyTorch's errors.
        native(aten.nll_loss2d_forward.default, input, target, None, _UNREDUCED, ignored)
    if weight is not None and (weight.numel(), weight.dtype, weight.device) != (
        input.size(1),
        input.dtype,
        input.device,
    ):
        raise RuntimeError(
            f"weight tensor should be defined either for all or no classes: give {input.size(1)} values of "
            f"{input.dtype} on {input.device}, not {weight.numel()} of {weight.dtype} on {weight.device}"
        )
    if not input.numel():
        return (input.new_full((), torch.nan if reduction == _MEAN else 0), input.new_zeros(())), "sum"
    classes, weight = target.long().contiguous().flatten(1), None if weight is None else weight.contiguous().view(-1)
    return backend.pick(nll_reference.nll_loss2d, input)(
        input.flatten(2), classes, weight, ignored, reduction == _MEAN
    ), "sum"


def total_may_overflow(
    grad: Tensor, input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, *_: object, **__: object
) -> bool:
    many = weight is not None or target.numel() >= _ROUNDS_TO_INFINITY
    return input.dtype == torch.float16 and reduction == _MEAN and many


@implements("nll_loss2d_backward", name="nll_loss2d", only_if=total_may_overflow)
def nll_loss_2d_backward(
    grad: Tensor, input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Served:
    """For a float16 mean. PyTorch divides by the total weight in float16, and so gives zeros once that is infinite.

    The division is done here, and PyTorch's kernel for a sum places the results. A finite total keeps PyTorch's bits.
    """
    if not (grad.numel() == total.numel() == 1 and input.dim() == 4 and input.size(1) and target.dtype == torch.int64):
        return None
    if any(x is not None and (x.dtype, x.device) != (input.dtype, input.device) for x in (grad, total, weight)):
        return None
    if target.device != input.device or (weight is not None and weight.shape != input.shape[1:2]):
        return None
    kept, overflowed = target != ignored, total.isinf().view(())
    if weight is None:
        grad = torch.where(overflowed, grad.float() / kept.sum(), grad / total).half()
    else:
        # PyTorch's kernel reports a class that is out of range.
        exact = weight[target.clamp(0, len(weight) - 1)].where(kept, 0).sum(dtype=torch.float64)
        weight = torch.where(overflowed, weight.float() * (grad.double().view(()) / exact).float(), weight).half()
        grad = (grad / total).masked_fill(overflowed, 1)
    return native(aten.nll_loss2d_backward.default, grad, input, target, weight, _SUM, ignored, total), "backward"


@implements("_ctc_loss_backward")
def ctc_backward(
    grad: Tensor, log_probs: Tensor, targets: Tensor, input_lengths: Sequence[int], target_lengths: Sequence[int],
    losses: Tensor, log_alpha: Tensor, blank: int, zero_infinity: bool = False,
) -> Served:  # fmt: skip
    """PyTorch's gradient. Its kernel adds the shares of a repeated label with atomics; here they are a scatter."""
    if not is_ctc(log_probs, targets, input_lengths, target_lengths, blank):
        return None
    if not _fits_forward(grad, log_probs, max(target_lengths), losses, log_alpha):
        return None
    (frames, batch, _), device = log_probs.shape, log_probs.device
    if targets.dim() == 1 and batch > 1 and not targets.is_contiguous():
        # PyTorch's forward pass leaves the stride out of where each target starts, so its loss is of other labels.
        raise RuntimeError(
            f"ctc_loss: PyTorch misreads concatenated targets of stride {targets.stride(0)}; pass targets.contiguous()"
        )
    starts = accumulate(target_lengths[:-1] if targets.dim() == 1 else [targets.size(1)] * (batch - 1), initial=0)
    numbers = torch.tensor([input_lengths, target_lengths, list(starts)], device="cpu").to(device)
    index, shares, silent = backend.pick(ctc_loss.shares, log_probs)(
        log_probs, targets.to(device).reshape(-1), numbers, input_lengths, target_lengths, losses, log_alpha, blank
    )
    result = log_probs.exp().contiguous()
    mechanism = scatter_into(result.view(1, frames, -1).mT, index, shares.view(1, frames, -1).mT, Rule("sum"))
    if zero_infinity:
        silent |= (losses == torch.inf).unsqueeze(1)
    return result.mul_(grad.view(1, -1, 1)).masked_fill_(silent, 0), mechanism


def _fits_forward(grad: Tensor, log_probs: Tensor, longest: int, losses: Tensor, log_alpha: Tensor) -> bool:
    frames, batch, _ = log_probs.shape
    alpha_fits = log_alpha.dim() == 3 and log_alpha.shape[:2] == (batch, frames) and log_alpha.size(2) > 2 * longest
    return alpha_fits and grad.shape == losses.shape == (batch,)


def is_ctc(
    log_probs: Tensor, targets: Tensor, input_lengths: Sequence[int], target_lengths: Sequence[int], blank: int
) -> bool:
    if log_probs.dim() != 3 or log_probs.dtype not in (torch.float32, torch.float64) or not log_probs.numel():
        return False
    frames, batch, classes = log_probs.shape
    if not len(input_lengths) == len(target_lengths) == batch:
        return False
    padded = targets.dim() == 2 and targets.size(0) == batch and targets.size(1) >= max(target_lengths)
    return (
        (padded or (targets.dim() == 1 and len(targets) >= sum(target_lengths)))
        and targets.dtype in INDEX_TYPES
        and 0 <= blank < classes
        and min(*input_lengths, *target_lengths) >= 0
        and max(input_lengths) <= frames
    )
