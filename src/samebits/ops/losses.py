"""Spatial NLL loss, and the backward of CTC loss. Each takes ATen's arguments."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from samebits.ops.lowering import INDEX_TYPES
from samebits.ops.paths import Rule, scatter_into
from samebits.reference.order import accumulator
from samebits.runtime.replay import Served

_UNREDUCED, _MEAN = 0, 1
aten = torch.ops.aten


def nll_loss_2d(input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Served:
    """PyTorch's unreduced kernel, which adds nothing, and then its ordinary sum, which has no atomics."""
    if reduction == _UNREDUCED:
        return None
    losses = aten.nll_loss2d_forward.default(input, target, None, _UNREDUCED, ignored)[0]
    wide, left_out = accumulator(input.dtype), target.long() == ignored
    if weight is None:
        count = (target.numel() - left_out.sum()).to(wide)
    else:
        if (weight.numel(), weight.dtype) != (input.size(1), input.dtype):
            raise RuntimeError(
                f"weight tensor should be defined either for all or no classes: give {input.size(1)} values of "
                f"{input.dtype}, not {weight.numel()} of {weight.dtype}"
            )
        weights = weight.reshape(-1).to(wide)[target.long().masked_fill(left_out, 0)].masked_fill_(left_out, 0)
        losses, count = losses * weights, weights.sum()
    total = losses.sum(dtype=wide)
    rounded = count.to(input.dtype)
    if reduction == _MEAN:
        total = total / count
        if input.dtype == torch.float16:
            # The backward divides by the rounded count. If that is infinite, a sound loss would hide a gradient of 0.
            total = total.masked_fill(rounded.isinf(), torch.nan)
    return (total.to(input.dtype), rounded), "sum"


def ctc_backward(
    grad: Tensor, log_probs: Tensor, targets: Tensor, input_lengths: Sequence[int], target_lengths: Sequence[int],
    losses: Tensor, log_alpha: Tensor, blank: int, zero_infinity: bool = False,
) -> Served:  # fmt: skip
    """PyTorch's gradient. Its kernel adds the shares of a repeated label with atomics; here they are a scatter."""
    if not _is_ctc(grad, log_probs, targets, input_lengths, target_lengths, losses, log_alpha, blank):
        return None
    (frames, batch, classes), longest = log_probs.shape, max(target_lengths)
    device, states = log_probs.device, 2 * longest + 1
    starts = accumulate(target_lengths[:-1] if targets.dim() == 1 else [targets.size(1)] * (batch - 1), initial=0)
    numbers = torch.tensor([input_lengths, target_lengths, list(starts)], device="cpu")
    heard, said, start = numbers.to(device).unsqueeze(2)
    t, s, b = (torch.arange(count, device=device) for count in (frames, states, batch))
    k, b = s[:longest], b.unsqueeze(1)

    # A state's class: blank, first label, blank and so on.
    path, padding = s.new_full((batch, states), blank), k >= said
    if longest:
        labels = targets.to(device).reshape(-1)[(start + k).masked_fill_(padding, 0)]
        path[:, 1::2] = labels.masked_fill_(padding, blank)
    emitted = log_probs.transpose(0, 1).gather(2, path.unsqueeze(1).expand(-1, frames, -1))

    # Beta is alpha with time and labels reversed. What lands in the padding is masked below.
    back_t, back_s = (heard - 1 - t).clamp_(min=0), (2 * said - s).clamp_(min=0)

    def mirrored(x: Tensor) -> Tensor:
        # Indexing by both at once would spell each index out in full.
        return x.gather(1, back_t.unsqueeze(2).expand_as(x)).gather(2, back_s.unsqueeze(1).expand_as(x))

    log_beta = mirrored(_alpha(mirrored(emitted), path.gather(1, back_s), input_lengths, target_lengths))
    shares = log_beta.add_(log_alpha[:, :, :states]).add_(losses.view(-1, 1, 1)).sub_(emitted).exp_()
    shares.masked_fill_((s > 2 * said).unsqueeze(1), 0).neg_()

    result = log_probs.exp().contiguous()
    result[:, :, blank] += shares[:, :, ::2].sum(2).t()
    index = (path[:, 1::2] + b * classes).view(1, -1, 1)
    terms = shares[:, :, 1::2].mT.reshape(1, batch * longest, frames)
    mechanism = scatter_into(result.view(1, frames, -1).mT, index, terms, Rule("sum"))
    silent = t >= heard
    if zero_infinity:
        silent |= (losses == torch.inf).unsqueeze(1)
    return result.mul_(grad.view(1, -1, 1)).masked_fill_(silent.t().unsqueeze(2), 0), mechanism


def _alpha(emitted: Tensor, path: Tensor, input_lengths: Sequence[int], target_lengths: Sequence[int]) -> Tensor:
    """PyTorch's forward recursion, which repeats, with the states as its classes, so that no vocabulary is copied."""
    labels = path[:, 1::2]
    places = torch.arange(1, path.size(1), 2, device=path.device)
    # Equal neighbours must stay equal: a blank between them cannot be skipped.
    names = torch.where(labels != labels.roll(1, 1), places, 1).cummax(1).values
    alpha: Tensor = aten._ctc_loss.default(emitted.transpose(0, 1), names, input_lengths, target_lengths, 0)[1]
    return alpha


def _is_ctc(
    grad: Tensor, log_probs: Tensor, targets: Tensor, input_lengths: Sequence[int], target_lengths: Sequence[int],
    losses: Tensor, log_alpha: Tensor, blank: int,
) -> bool:  # fmt: skip
    if log_probs.dim() != 3 or log_probs.dtype not in (torch.float32, torch.float64) or not log_probs.numel():
        return False
    frames, batch, classes = log_probs.shape
    if not (len(input_lengths) == len(target_lengths) == batch and grad.shape == losses.shape == (batch,)):
        return False
    longest = max(target_lengths)
    padded = targets.dim() == 2 and targets.size(0) == batch and targets.size(1) >= longest
    return (
        (padded or (targets.dim() == 1 and len(targets) >= sum(target_lengths)))
        and targets.dtype in INDEX_TYPES
        and 0 <= blank < classes
        and min(*input_lengths, *target_lengths) >= 0
        and max(input_lengths) <= frames
        and log_alpha.dim() == 3
        and log_alpha.shape[:2] == (batch, frames)
        and log_alpha.size(2) > 2 * longest
    )
