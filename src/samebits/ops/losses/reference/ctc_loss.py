"""Each state's share of CTC's paths. A target's states are a blank, its first label, a blank and so on."""

from collections.abc import Sequence

import torch
from torch import Tensor


def shares(
    log_probs: Tensor, targets: Tensor, numbers: Tensor, input_lengths: Sequence[int], target_lengths: Sequence[int],
    losses: Tensor, log_alpha: Tensor, blank: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The rows of `numbers` are both lengths and where each target starts in the flat `targets`. Returns:

    - `[1, batch * states, 1]`: the place of each state's class in a frame of `[batch, classes]`;
    - `[frames, batch, states]`: minus the shares, which are 0 past a target's end;
    - `[frames, batch, 1]`: whether a frame is past its input's end, where the shares mean nothing.
    """
    (frames, batch, classes), longest = log_probs.shape, max(target_lengths)
    states = 2 * longest + 1
    heard, said, start = numbers.unsqueeze(2)
    t, s, b = (torch.arange(count, device=log_probs.device) for count in (frames, states, batch))
    path, padding = s.new_full((batch, states), blank), s[:longest] >= said
    if longest:
        path[:, 1::2] = targets[(start + s[:longest]).masked_fill_(padding, 0)].masked_fill_(padding, blank)
    emitted = log_probs.transpose(0, 1).gather(2, path.unsqueeze(1).expand(-1, frames, -1))

    # Beta is alpha with time and labels reversed. What lands in the padding is masked below.
    back_t, back_s = (heard - 1 - t).clamp_(min=0), (2 * said - s).clamp_(min=0)

    def mirrored(x: Tensor) -> Tensor:
        # Indexing by both at once would spell each index out in full.
        return x.gather(1, back_t.unsqueeze(2).expand_as(x)).gather(2, back_s.unsqueeze(1).expand_as(x))

    log_beta = mirrored(_alpha(mirrored(emitted), path.gather(1, back_s), input_lengths, target_lengths))
    found = log_beta.add_(log_alpha[:, :, :states]).add_(losses.view(-1, 1, 1)).sub_(emitted).exp_()
    found.masked_fill_((s > 2 * said).unsqueeze(1), 0).neg_()
    index = (path + b.unsqueeze(1) * classes).view(1, -1, 1)
    return index, found.transpose(0, 1).contiguous(), (t >= heard).t().unsqueeze(2)


def _alpha(emitted: Tensor, path: Tensor, input_lengths: Sequence[int], target_lengths: Sequence[int]) -> Tensor:
    """PyTorch's forward recursion, which repeats, with the states as its classes, so that no vocabulary is copied."""
    labels = path[:, 1::2]
    places = torch.arange(1, path.size(1), 2, device=path.device)
    # Equal neighbours must stay equal: a blank between them cannot be skipped.
    names = torch.where(labels != labels.roll(1, 1), places, 1).cummax(1).values
    alpha: Tensor = torch.ops.aten._ctc_loss.default(emitted.transpose(0, 1), names, input_lengths, target_lengths)[1]
    return alpha
