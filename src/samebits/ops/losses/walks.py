"""Chooses what computes the fused cross-entropy. The arguments are those of `reference.cross_entropy`.

The lower levels use the device's own `exp` and `log`. Across hardware, two kernels of ours walk the logits, and each
row's few numbers go through ordinary ops, which reach that level's overrides.
"""

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.elementary.functions import log
from samebits.ops._core.elementary.terms import Term
from samebits.ops._core.elementwise import apply
from samebits.ops.losses.reference import cross_entropy, shares
from samebits.ops.losses.reference.cross_entropy import Objective
from samebits.ops.reductions.rows import total
from samebits.runtime import level
from samebits.runtime.level import Level


def _fits_kernels(logits: Tensor) -> bool:
    return logits.dtype != torch.float64 and logits.numel() > 0


def forward(
    logits: Tensor, target: Tensor, objective: Objective, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if level.current is not Level.HARDWARE:
        return backend.pick(cross_entropy.forward, logits)(logits, target, objective, weights)
    if not _fits_kernels(logits):
        return cross_entropy.forward(logits, target, objective, weights)
    cross_entropy.check_targets(target, objective)
    statistics = logits.new_zeros(4, logits.size(0), dtype=torch.float32)
    backend.pick(shares.peaks_and_sums, logits)(statistics[0], statistics[1], logits)
    statistics[2] = cross_entropy.targets_logits(logits, target, objective)
    if objective.smoothing:
        statistics[3] = total(logits, [1], dtype=torch.float32)
    statistics.masked_fill_(target == objective.ignored, 0)
    if weights is not None:
        backward(logits, logits, target, statistics, weights, objective)
    return cross_entropy.losses(statistics, target, objective), statistics


def _factors(peak: Term, exps: Term, weight: Term, z_loss: Term, spread: Term, kept: Term) -> tuple[Term, ...]:
    share = weight * (1 + 2 * z_loss * (peak + log(exps))) / exps
    return share, weight * spread, weight * spread + weight * kept


def backward(
    out: Tensor, logits: Tensor, target: Tensor, statistics: Tensor, weights: Tensor, objective: Objective
) -> None:
    if level.current is not Level.HARDWARE:
        return backend.pick(cross_entropy.backward, logits)(out, logits, target, statistics, weights, objective)
    if not _fits_kernels(logits):
        return cross_entropy.backward(out, logits, target, statistics, weights, objective)
    factors = statistics.clone(memory_format=torch.contiguous_format)
    numbers = objective.z_loss, objective.smoothing / objective.size, 1 - objective.smoothing
    apply(_factors, statistics[0], statistics[1], weights, *numbers, out=factors[1:].unbind())
    columns, counted = target.long() - objective.start, target != objective.ignored
    return backend.pick(shares.gradient, logits)(out, logits, columns, counted, factors)
