"""Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).

Each random op takes one `Key`, and then has an endless list of 32-bit words. Words 4g to 4g + 3 are Philox's output
for the counter (g, call) and the key `seed`, low halves first.
"""

from typing import NamedTuple

import torch
from torch import Tensor

ROUNDS = 10
FIRST_FACTOR, SECOND_FACTOR = 0xD2511F53, 0xCD9E8D57
LOW_STEP, HIGH_STEP = 0x9E3779B9, 0xBB67AE85
_WORD = 2**32 - 1


class Key(NamedTuple):
    """A generator's seed and its count of earlier calls, both as signed 64-bit integers."""

    seed: int
    call: int


def four_words(key: Key, group: Tensor) -> Tensor:
    """The words of each group in an int64 tensor, along a new last dimension, as int64."""
    a, b = group & _WORD, (group >> 32) & _WORD
    c, d = torch.full_like(group, key.call & _WORD), torch.full_like(group, key.call >> 32 & _WORD)
    low, high = key.seed & _WORD, key.seed >> 32 & _WORD
    for _ in range(ROUNDS):
        first, second = a * FIRST_FACTOR, c * SECOND_FACTOR
        a, c = ((second >> 32) & _WORD) ^ b ^ low, ((first >> 32) & _WORD) ^ d ^ high
        b, d = second & _WORD, first & _WORD
        low, high = (low + LOW_STEP) & _WORD, (high + HIGH_STEP) & _WORD
    return torch.stack([a, b, c, d], -1)


def words(key: Key, index: Tensor) -> Tensor:
    """The word at each index, as int64."""
    return four_words(key, index >> 2).gather(-1, (index & 3)[..., None])[..., 0]


def threshold(probability: float) -> int:
    """A word is below this with that probability. Dropout keeps an element whose word is not below it."""
    return round(probability * 2**32)
