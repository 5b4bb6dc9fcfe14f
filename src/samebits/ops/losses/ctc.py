"""CTC loss across hardware. Each function takes ATen's arguments.

The recursion takes a dozen of this level's ops for each frame. The backward pass runs it again, mirrored.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.ops._core.registry import Served, implements
from samebits.ops.losses.elementwise import require
from samebits.ops.losses.ops import is_ctc
from samebits.ops.losses.reference.ctc_loss import shares
from samebits.ops.reductions.rows import HARDWARE

_Lengths = Sequence[int] | Tensor
_OURS: dict[str, Any] = {"name": "ctc_loss", "planned": False, **HARDWARE}


@implements("_use_cudnn_ctc_loss", name="ctc_loss", across="hardware", planned=False)
@implements("_use_cudnn_ctc_loss.Tensor", name="ctc_loss", across="hardware", planned=False)
def never_cudnn(*_: object) -> Served:
    return False, None


def _listed(lengths: _Lengths) -> list[int]:
    return lengths.reshape(-1).tolist() if isinstance(lengths, Tensor) else list(lengths)


def _numbers(targets: Tensor, heard: list[int], said: list[int], device: torch.device) -> Tensor:
    """Both lengths, and where each target starts among all the labels."""
    starts = accumulate(said[:-1] if targets.dim() == 1 else [targets.size(1)] * (len(said) - 1), initial=0)
    return torch.tensor([heard, said, list(starts)], device="cpu").to(device)


def _log_sum(terms: Tensor) -> Tensor:
    """Along the first dimension."""
    top = terms.amax(0)
    top = top.masked_fill(top == -torch.inf, 0)
    return (terms - top).exp().sum(0).log() + top


@implements("_ctc_loss", **_OURS)
@implements("_ctc_loss.Tensor", **_OURS)
def ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: _Lengths, target_lengths: _Lengths,
    blank: int = 0, zero_infinity: bool = False,
) -> Served:  # fmt: skip
    """Each sample's loss, and the logarithm of alpha as [batch, frames, states]."""
    heard, said, device = _listed(input_lengths), _listed(target_lengths), log_probs.device
    if not is_ctc(log_probs, targets, heard, said, blank):
        return None
    (frames, batch, classes), states = log_probs.shape, 2 * max(said) + 1
    ends, lengths, starts = _numbers(targets, heard, said, device).unsqueeze(2)
    state = torch.arange(states, device=device)
    path, padding = state.new_full((batch, states), blank), state[: states // 2] >= lengths
    if states > 1:
        places = (starts + state[: states // 2]).masked_fill(padding, 0)
        path[:, 1::2] = targets.to(device).reshape(-1)[places].masked_fill(padding, blank)
    require((path >= 0) & (path < classes), f"ctc_loss: a target is out of range. Give 0 to {classes - 1}.")
    emitted = log_probs.gather(2, path.expand(frames, -1, -1)).masked_fill(state > 2 * lengths, -torch.inf)
    # A blank may be skipped only between labels that differ.
    barred = torch.zeros(3, batch, states, dtype=torch.bool, device=device)
    barred[2, :, 2:] = path[:, 2:] == path[:, :-2]

    # Before the first frame, all paths are at the first state.
    rows = [log_probs.new_zeros(batch, states).masked_fill(state > 0, -torch.inf)]
    for frame in emitted:
        before = functional.pad(rows[-1], (2, 0), value=-torch.inf)
        sources = torch.stack([before[:, 2:], before[:, 1:-1], before[:, :-2]])
        rows.append(_log_sum(sources.masked_fill(barred, -torch.inf)) + frame)
    log_alpha = torch.stack(rows, 1)
    last = functional.pad(log_alpha.gather(1, ends[..., None].expand(-1, 1, states))[:, 0], (1, 0), value=-torch.inf)
    losses = -_log_sum(last.gather(1, 2 * lengths + torch.arange(2, device=device)).T)
    silent = (torch.arange(frames, device=device) >= ends)[..., None]
    return (losses, log_alpha[:, 1:].masked_fill(silent, -torch.inf).contiguous()), "formula"


@implements("_ctc_loss_backward", **_OURS)
@implements("_ctc_loss_backward.Tensor", **_OURS)
def ctc_loss_backward(
    grad: Tensor, log_probs: Tensor, targets: Tensor, input_lengths: _Lengths, target_lengths: _Lengths,
    losses: Tensor, log_alpha: Tensor, blank: int, zero_infinity: bool = False,
) -> Served:  # fmt: skip
    heard, said, device = _listed(input_lengths), _listed(target_lengths), log_probs.device
    if not is_ctc(log_probs, targets, heard, said, blank):
        return None
    numbers, frames = _numbers(targets, heard, said, device), log_probs.size(0)
    index, found, silent = shares(
        log_probs, targets.to(device).reshape(-1), numbers, heard, said, losses, log_alpha, blank
    )
    result = log_probs.exp().contiguous().view(frames, -1).index_add(1, index.view(-1), found.view(frames, -1))
    if zero_infinity:
        silent |= (losses == torch.inf).unsqueeze(1)
    return (result.view(log_probs.shape) * grad.reshape(1, -1, 1)).masked_fill_(silent, 0), "formula"
