"""Scatters that need no order of additions, and the keys by which the others are sorted.

Every scatter arrives in one form: `out[o, index[o, e, w], w]` receives `src[o, e, w]`. The index has size 1 in the
first or last dimension where it is shared along it. With `wrap`, negative indices count from the end.
"""

import torch
from torch import Tensor


def in_range(index: Tensor, size: int, wrap: bool) -> Tensor:
    """The index as non-negative int64, or IndexError."""
    index = index.long()
    low = -size if wrap else 0
    bad = (index < low) | (index >= size)
    if bad.any():
        raise IndexError(
            f"index {int(index[bad][0])} is out of bounds for a dimension of size {size}: "
            f"it must be at least {low} and below {size}"
        )
    return torch.where(index < 0, index + size, index) if wrap else index


def key_type(slots: int) -> torch.dtype:
    return torch.int32 if slots < 2**31 - 1 else torch.int64


def keys(index: Tensor, size: int, wrap: bool, dtype: torch.dtype) -> Tensor:
    """Each entry's flat destination in a contiguous [index.size(0), size, index.size(2)] tensor."""
    outer, _, width = index.shape
    o = torch.arange(outer, device=index.device).view(-1, 1, 1)
    w = torch.arange(width, device=index.device)
    return ((o * size + in_range(index, size, wrap)) * width + w).reshape(-1).to(dtype)


def integer_sum(out: Tensor, index: Tensor, src: Tensor, wrap: bool) -> None:
    """Integer addition is associative, so any order will do."""
    where = keys(index.expand(src.shape), out.size(1), wrap, torch.int64)
    out.copy_(out.reshape(-1).index_add(0, where, src.reshape(-1)).view(out.shape))


def last_write(out: Tensor, index: Tensor, src: Tensor, wrap: bool, contested: bool) -> None:
    """Each destination takes the last term that names it. `contested` is false if no two terms can disagree."""
    where, order = keys(index.expand(src.shape), out.size(1), wrap, torch.int64).sort(stable=True)
    wins = where != where.roll(-1)
    wins[-1:].fill_(True)
    out.copy_(out.reshape(-1).index_copy(0, where[wins], src.reshape(-1)[order[wins]]).view(out.shape))


def rounds(ascending: Tensor) -> tuple[Tensor, ...]:
    """The positions of every key's first term, then of its second, and so on: terms that can be added at once."""
    rank = torch.arange(len(ascending), device=ascending.device) - torch.searchsorted(ascending, ascending)
    return rank.argsort(stable=True).split_with_sizes(rank.bincount().tolist())


def run_starts(ascending: Tensor, end: int) -> Tensor:
    """Offsets of a segment for each key: its run if it is the run's first and under `end`, and else an empty one."""
    wanted = torch.cat([ascending.new_zeros(1), ascending.clamp(max=end - 1) + 1])
    return torch.searchsorted(ascending, wanted, out_int32=ascending.size(0) < 2**31)


def count_below(ascending: Tensor, first: int, count: int) -> Tensor:
    """For each of the `count` whole numbers from `first`, how many elements are smaller."""
    wanted = torch.arange(first, first + count, device=ascending.device)
    return torch.searchsorted(ascending.long(), wanted, out_int32=ascending.size(0) < 2**31)
