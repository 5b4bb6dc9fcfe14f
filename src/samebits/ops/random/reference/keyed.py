"""Draws an index for each row from a hash of (seed, key, position), by inverting the row's cumulative weights.

The weights become integers first, so their sums are exact in any order. A draw is then the same on any device.
"""

import torch
from torch import Tensor

# A row's largest weight becomes 2**38, so that 2**24 of them fit in int64.
UNIT, MOST_CATEGORIES = 2.0**38, 2**24
# SplitMix64's increment and multipliers, as signed integers.
STEP, FIRST, SECOND = (each - 2**64 for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def _high(x: Tensor, dropped: int) -> Tensor:
    """A shift to the right that brings in zeros."""
    return (x >> dropped) & ((1 << 64 - dropped) - 1)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _high(x, 30)) * FIRST
    x = (x ^ _high(x, 27)) * SECOND
    return x ^ _high(x, 31)


def draw(weights: Tensor, keys: Tensor, positions: Tensor, offset: int, seed: int) -> tuple[Tensor, Tensor]:
    """Each row's index at `positions + offset`, and whether its weights are finite, not negative and not all zero.

    `weights` is a contiguous matrix of float32 or a half type, and `keys` and `positions` have an int64 for each row.
    """
    wide = weights.double()
    most = wide.amax(1)
    valid = (wide.amin(1) >= 0) & (most > 0) & (most < torch.inf)
    scale = torch.full_like(most, UNIT) / most
    running = torch.where(valid[:, None], wide * scale[:, None] + 0.5, 1).long().cumsum(1)
    total = running[:, -1]
    bits = _mix(_mix(keys * STEP + seed) + (positions + offset) * STEP)
    uniform = _high(bits, 11).double() * 2.0**-53
    target = torch.minimum((uniform * total.double()).long(), total - 1)
    return (running <= target[:, None]).sum(1), valid
