"""The sketch of a tensor: a few sums from which its distance to another tensor can be estimated.

Each element, by its row-major place, gets a sign and one of 8 buckets, and each bucket is summed in float64. Two
tensors' sums then lie about as far apart as the tensors do: it is the count sketch of Charikar, Chen and Farach-Colton.
The order of these additions is left open, since it moves a sum by far less than float32 can show.
"""

from typing import NamedTuple

import torch
from torch import Tensor

BUCKETS = 8
TILE = 1024
# A tile's buckets are rotated, so that one column of a matrix reaches them all. The rotations repeat after this many.
TURNS = 128
# A mask's -inf or lowest float counts as zero, or it would hide all else.
MASKED = -1e30
FIRST, SECOND = 0x1E3779B1, 0x05EBCA6B
_WORD = 2**32 - 1


class Sums(NamedTuple):
    buckets: list[float]
    squares: float
    # Each element sets one of 32 bits, by its value. So there are at least as many distinct values as bits.
    seen: int


def _mixed(numbers: Tensor) -> Tensor:
    numbers = (numbers & _WORD) * FIRST & _WORD
    return (numbers ^ numbers >> 15) * SECOND & _WORD


def sketch(flat: Tensor, stride: int) -> Sums:
    """Of every `stride`-th tile of a contiguous tensor on the CPU."""
    buckets, squares, seen = torch.zeros(BUCKETS, dtype=torch.float64, device="cpu"), 0.0, 0
    for tiles in torch.arange(0, len(flat), TILE * stride, device="cpu").split(TURNS):
        places = tiles[:, None] + torch.arange(TILE, device="cpu")
        turns = _mixed(torch.arange(len(tiles), device="cpu"))[:, None] >> 29
        x = torch.where(places < len(flat), flat[places.clamp(max=len(flat) - 1)].double(), 0)
        x = x.masked_fill(x <= MASKED, 0)
        signed = torch.where(_mixed(places) >> 31 == 1, -x, x)
        buckets += torch.bincount(((places + turns) % BUCKETS).view(-1), signed.view(-1), BUCKETS)
        squares += float(x.square().sum())
        for bit in (_mixed(x.float().view(torch.int32).long()) >> 27).unique().tolist():
            seen |= 1 << bit
    return Sums(buckets.tolist(), squares, seen | 1)
