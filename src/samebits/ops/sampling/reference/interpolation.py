"""How an interpolated value changes as its point moves. Each point reads its own pixels, so nothing collides."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samebits.ops._core.reference.order import add_pairs

# For each axis, x first, a factor for each of its taps.
Filter = Sequence[Sequence[Tensor | float]]


def lanes_for(channels: int) -> int:
    """Interleaved accumulators for a sum over channels."""
    return 8 if channels >= 8 else 1


def whole(x: Tensor) -> Tensor:
    """Whole numbers as integers. NaN, and what no image is large enough for, land outside."""
    return torch.where(x.abs() < 2.0**40, x, -9).long()


def read_taps(image: Tensor, taps: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """The [images, channels, points] values at each combination of taps, x varying fastest. Outside they are 0."""
    places = [(torch.zeros_like(taps[0][0]), torch.ones_like(taps[0][0], dtype=torch.bool))]
    for along, length in zip(reversed(taps), image.shape[2:], strict=True):
        places = [(at * length + tap, ok & (tap >= 0) & (tap < length)) for at, ok in places for tap in along]
    flat = image.flatten(2)
    return [
        flat.gather(2, (at * ok).unsqueeze(1).expand(-1, flat.size(1), -1)).masked_fill(~ok.unsqueeze(1), 0)
        for at, ok in places
    ]


def blend(values: Sequence[Tensor], factors: Filter) -> Tensor:
    """Weigh and add the taps along x in order, then those totals along y, then along z."""
    for along in factors:
        count = len(along)
        products = [value * along[at % count] for at, value in enumerate(values)]
        values = [sum(products[at + 1 : at + count], products[at]) for at in range(0, len(values), count)]
    return values[0]


def over_channels(terms: Tensor) -> Tensor:
    """Deal dimension 1 in turn to accumulators that start from 0, and add neighbouring ones in pairs."""
    lanes = lanes_for(terms.size(1))
    acc = terms.new_zeros(terms.size(0), lanes, terms.size(2))
    for part in terms.split(lanes, 1):
        acc[:, : part.size(1)] += part
    return add_pairs(acc)
