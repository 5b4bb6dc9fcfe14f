"""Cross-entropy of [rows, columns] logits, which may be a shard of the vocabulary.

A row's statistics are its peak logit, the sum of exp(logit - peak), the target's logit and the sum of all logits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops._core.reference.order import accumulator
from samebits.ops.reductions import rows
from samebits.runtime import level
from samebits.runtime.level import Level


class Objective(NamedTuple):
    ignored: int
    smoothing: float
    z_loss: float
    size: int  # of the whole vocabulary
    start: int = 0  # the class of the first column


def forward(
    logits: Tensor, target: Tensor, objective: Objective, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its statistics as [4, rows]. With `weights`, its gradient replaces the logits."""
    check_targets(target, objective)
    x = logits.to(accumulator(logits.dtype)).contiguous()
    # Finite, because a shard may be masked out whole.
    peak = x.amax(1).clamp_(min=torch.finfo(x.dtype).min)
    picked, counted = targets_logits(x, target, objective), target != objective.ignored
    total = _row_sums(x) if objective.smoothing else torch.zeros_like(peak)
    statistics = torch.stack([peak, _row_sums((x - peak[:, None]).exp_()), picked, total]).masked_fill_(~counted, 0)
    if weights is not None:
        backward(logits, logits, target, statistics, weights, objective)
    return losses(statistics, target, objective), statistics


def check_targets(target: Tensor, objective: Objective) -> None:
    bad = (target != objective.ignored) & ((target < 0) | (target >= objective.size))
    if not target.is_cpu:
        torch._assert_async(~bad.any(), "samebits: a target is outside the vocabulary")
    elif bad.any():
        raise IndexError(
            f"The target {int(target[bad][0])} is outside the vocabulary. Give 0 to {objective.size - 1}, "
            f"or the ignore_index, which is {objective.ignored}."
        )


def targets_logits(logits: Tensor, target: Tensor, objective: Objective) -> Tensor:
    """Zero for a target in another shard."""
    column = target - objective.start
    near = column.clamp(0, logits.size(1) - 1)
    return torch.where(near == column, logits.gather(1, near.long()[:, None])[:, 0], 0)


def _row_sums(x: Tensor) -> Tensor:
    """PyTorch shares a lone row among its threads."""
    return rows.total(x, [1]) if level.current >= Level.BATCHES and x.numel() else x.sum(1)


def losses(statistics: Tensor, target: Tensor, objective: Objective) -> Tensor:
    """From the statistics of whole rows."""
    (peak, exps, picked, total), smoothing = statistics, objective.smoothing
    log_exps = exps.log()
    # Large logits cancel before the logarithm is added, which keeps its digits.
    loss: Tensor = peak - picked + log_exps
    if smoothing:
        loss = (1 - smoothing) * loss + smoothing * (peak - total / objective.size + log_exps)
    if objective.z_loss:
        loss += objective.z_loss * (peak + log_exps).square()
    return loss.masked_fill_(target == objective.ignored, 0)


def gradient(shares: Tensor, log_total: Tensor, target: Tensor, weights: Tensor, objective: Objective) -> Tensor:
    """From the softmax and its log normaliser. Autograd can go through this."""
    if objective.z_loss:
        shares = shares * (1 + 2 * objective.z_loss * log_total[:, None])
    if objective.smoothing:
        shares = shares - objective.smoothing / objective.size
    hit = torch.arange(shares.size(1), device=shares.device) == target[:, None] - objective.start
    ignored = (target == objective.ignored)[:, None]
    weights = weights[:, None].masked_fill(ignored, 0)
    return (torch.where(hit, shares - (1 - objective.smoothing), shares) * weights).masked_fill_(ignored, 0)


def backward(
    out: Tensor, logits: Tensor, target: Tensor, statistics: Tensor, weights: Tensor, objective: Objective
) -> None:
    """Store the gradient of the sum of each row's loss times its weight. `out` may be the logits."""
    peak, exps = statistics[:2]
    shares = (logits - peak[:, None]).exp_().div_(exps[:, None])
    out.copy_(gradient(shares, peak + exps.log(), target, weights, objective))


def rescale(out: Tensor, x: Tensor, factor: Tensor) -> None:
    """Store `x * factor`, rounded once. Both are contiguous, and may be one tensor."""
    out.copy_(x.to(accumulator(x.dtype)) * factor)
