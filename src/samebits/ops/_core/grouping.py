"""Sorts terms by destination, with no host sync."""

import torch
from torch import Tensor

from samebits.errors import UnsupportedError
from samebits.ops._core import backend
from samebits.ops._core.reference.order import Segments
from samebits.ops._core.reference.sort import sort_keys
from samebits.ops._core.reference.terms import count_below
from samebits.ops._core.reference.terms import keys as flat_keys


def keys_of(index: Tensor, size: int, wrap: bool = False) -> Tensor:
    """Checked, flat destinations of an [outer, terms, width] index."""
    slots = index.size(0) * size * index.size(2)
    dtype = torch.int32 if slots < 2**31 - 1 else torch.int64
    return backend.pick(flat_keys, index)(index, size, wrap, dtype)


def group(keys: Tensor, slots: int, *, in_order: bool = False, every_slot: bool = False) -> Segments:
    """The segments of `keys`. Where slots far outnumber terms, empty slots get none, unless `every_slot`."""
    terms, order = keys.size(0), None
    if not in_order:
        if terms >= 2**31:
            raise UnsupportedError(f"cannot sort {terms:,} indices at once: split them into calls of under 2**31")
        keys, order = backend.pick(sort_keys, keys)(keys, slots)
    if every_slot or slots <= 4 * terms + 1024 or not terms:
        return Segments(_starts(keys, slots), terms, order)
    ranks = (keys.diff(prepend=keys[:1]) != 0).cumsum(0).masked_fill_(keys == slots, terms)
    offsets = _starts(ranks, terms)
    return Segments(offsets, terms, order, keys.index_select(0, offsets[:-1].clamp(max=terms - 1)))


def _starts(keys: Tensor, slots: int) -> Tensor:
    return backend.pick(count_below, keys)(keys, 0, slots + 1)


def owners(offsets: Tensor, terms: int) -> Tensor:
    """For each term, the segment that holds it."""
    return backend.pick(count_below, offsets)(offsets[1:], 1, terms)
