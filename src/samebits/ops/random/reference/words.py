"""A call's words as a tensor, and dropout."""

import torch
from torch import Tensor

from samebits.ops.random.reference.philox import Key, four_words

# A call that needs several words for an element takes them from lists that start this far apart.
LIST_LENGTH = 1 << 48


def _run(key: Key, first: int, count: int, device: torch.device) -> Tensor:
    return four_words(key, torch.arange(first // 4, (first + count + 3) // 4, device=device)).view(-1)[:count]


def fill(out: Tensor, key: Key, first: int) -> None:
    """Row j of the int32 matrix gets the words from `first + j * LIST_LENGTH` on. That and the width divide by 4."""
    for at, row in enumerate(out):
        row.copy_((_run(key, first + at * LIST_LENGTH, row.numel(), out.device) ^ 2**31) - 2**31)


def drop(out: Tensor | None, kept: Tensor, x: Tensor | None, key: Key, threshold: int, scale: float) -> None:
    """Keeps the elements whose word is not below the threshold. The tensors are contiguous, and `kept` is bool."""
    kept.view(-1).copy_(_run(key, 0, kept.numel(), kept.device) >= threshold)
    if out is not None and x is not None:
        wide = x.detach().to(torch.promote_types(x.dtype, torch.float32))
        out.copy_(wide * torch.where(kept, wide.new_full((), scale), 0))
