"""The negative log-likelihood of a class for each pixel, added up."""

import torch
from torch import Tensor
from torch.nn import functional

from samebits.ops._core.reference.order import accumulator, add_pairs
from samebits.ops._core.reference.terms import in_range

BLOCK, LANES = 512, 1024


def nll_loss2d(
    scores: Tensor, target: Tensor, weight: Tensor | None, ignored: int, mean: bool
) -> tuple[Tensor, Tensor]:
    """The loss and the total weight, from [images, classes, pixels] and [images, pixels].

    Each BLOCK of pixels is added in pairs. Those sums are dealt to LANES float64 accumulators, then added in pairs.
    """
    wide, kept = accumulator(scores.dtype), target != ignored
    classes = in_range(target.where(kept, 0), scores.size(1), wrap=False)
    weights = (kept if weight is None else weight[classes]).to(wide).where(kept, 0)
    picked = scores.gather(1, classes.unsqueeze(1)).squeeze(1).to(wide).where(kept, 0)
    blocks = add_pairs(_cut(torch.stack([picked * weights, weights]).flatten(1), BLOCK).mT)
    lanes = blocks.new_zeros((2, LANES), dtype=torch.float64)
    for round_ in _cut(blocks, LANES).unbind(1):
        lanes += round_
    total, count = add_pairs(lanes)
    loss = (0 - total) / count if mean else 0 - total
    return loss.to(wide).to(scores.dtype), count.to(wide).to(scores.dtype)


def _cut(rows: Tensor, width: int) -> Tensor:
    return torch.unflatten(functional.pad(rows, (0, -rows.size(1) % width)), 1, (-1, width))
