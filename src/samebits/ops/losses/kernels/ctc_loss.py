"""CTC's backward recursion. A program holds all the states of one target, and walks back through its frames."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.launch import Kernel, block_for
from samebits.ops._core.kernels.terms import assert_in_range, load_index
from samebits.ops.losses.reference import ctc_loss as reference

_MOST_STATES = 4096


@Kernel
def _shares(
    index: tl.tensor, shares: tl.tensor, silent: tl.tensor, log_probs: tl.tensor, targets: tl.tensor,
    numbers: tl.tensor, losses: tl.tensor, log_alpha: tl.tensor,
    frames: tl.int64, classes: tl.int64, states: tl.int64, blank: tl.int64,
    probs_t: tl.int64, probs_b: tl.int64, probs_c: tl.int64, alpha_b: tl.int64, alpha_t: tl.int64, alpha_s: tl.int64,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    b, batch, s = tl.program_id(0).to(tl.int64), tl.num_programs(0), tl.arange(0, BLOCK)
    heard, last = tl.load(numbers + b), 2 * tl.load(numbers + batch + b)
    labels = targets + tl.load(numbers + 2 * batch + b) + s // 2
    live, spoken = s <= last, (s % 2 == 1) & (s < last)
    label, valid = load_index(labels, spoken, classes, False)
    assert_in_range(valid, spoken)
    label = tl.where(valid, label, blank)
    skips = spoken & (s + 2 < last)
    skips &= tl.load(labels + 1, skips) != label
    tl.store(index + b * states + s, b * classes + label, s < states)

    emissions, alphas = log_probs + b * probs_b + label * probs_c, log_alpha + b * alpha_b + s * alpha_s
    loss = tl.load(losses + b)
    # As if one more frame ended every path in the last blank.
    beta = tl.where(s == last, 0, float("-inf")).to(loss.dtype)
    emitted = tl.load(emissions + (frames - 1) * probs_t, live, other=0)
    alpha = tl.load(alphas + (frames - 1) * alpha_t, live, other=0)
    for back in range(frames):
        t = frames - 1 - back
        # The next frame's loads start before this one's chain of exponentials.
        next_emitted = tl.load(emissions + (t - 1) * probs_t, live & (t > 0), other=0)
        next_alpha = tl.load(alphas + (t - 1) * alpha_t, live & (t > 0), other=0)
        step = tl.where(s < last, tl.gather(beta, tl.minimum(s + 1, BLOCK - 1), 0), float("-inf"))
        skip = tl.where(skips, tl.gather(beta, tl.minimum(s + 2, BLOCK - 1), 0), float("-inf"))
        top = tl.maximum(tl.maximum(beta, step), skip)
        top = tl.where(top == float("-inf"), 0, top)
        total = tl.log(tl.exp(beta - top) + tl.exp(step - top) + tl.exp(skip - top)) + top
        beta = tl.where(t < heard, total + emitted, beta)
        share = tl.where(live & (t < heard), tl.exp(beta + alpha + loss - emitted), 0)
        tl.store(shares + (t * batch + b) * states + s, -share, s < states)
        tl.store(silent + t * batch + b, t >= heard)
        emitted, alpha = next_emitted, next_alpha


@kernel_for(reference.shares)
def shares(
    log_probs: Tensor, targets: Tensor, numbers: Tensor, input_lengths: Sequence[int], target_lengths: Sequence[int],
    losses: Tensor, log_alpha: Tensor, blank: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The results of `reference.ctc_loss.shares`, but for the roundings of exp and log."""
    (frames, batch, classes), states = log_probs.shape, 2 * max(target_lengths) + 1
    if not 1 < states <= _MOST_STATES:
        return reference.shares(log_probs, targets, numbers, input_lengths, target_lengths, losses, log_alpha, blank)
    index, found = numbers.new_empty(1, batch * states, 1), log_probs.new_empty(frames, batch, states)
    silent, block = numbers.new_empty(frames, batch, 1, dtype=torch.bool), max(block_for(states, _MOST_STATES), 128)
    _shares(
        batch, min(block // 32, 16), index, found, silent, log_probs, targets.contiguous(), numbers,
        losses.contiguous(), log_alpha, frames, classes, states, blank, *log_probs.stride(), *log_alpha.stride(),
        block,
    )  # fmt: skip
    return index, found, silent
