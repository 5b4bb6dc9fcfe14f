"""Sorts terms by destination, with no host sync."""

from torch import Tensor

from samebits.errors import UnsupportedError
from samebits.ops._core import backend
from samebits.ops._core.deferral import side_by_side
from samebits.ops._core.reference.order import Old, Reduce, Segments
from samebits.ops._core.reference.segment import segment_reduce
from samebits.ops._core.reference.sort import sort_index, sort_keys
from samebits.ops._core.reference.terms import count_below, key_type, run_starts
from samebits.ops._core.reference.terms import keys as flat_keys
from samebits.ops._core.refusing import in_backward
from samebits.runtime import level
from samebits.runtime.level import Level


def in_chains() -> bool:
    """Whether sums must take `chain_reduce`'s order. Gradients need only repeat, so they keep the quicker ones."""
    return level.current >= Level.BATCHES and not in_backward()


def keys_of(index: Tensor, size: int, wrap: bool = False) -> Tensor:
    """Checked, flat destinations of an [outer, terms, width] index."""
    return backend.pick(flat_keys, index)(index, size, wrap, key_type(index.size(0) * size * index.size(2)))


@side_by_side
def group(keys: Tensor, slots: int, *, in_order: bool = False, every_slot: bool = False) -> Segments:
    """The segments of `keys`. Where slots far outnumber terms, empty slots get none, unless `every_slot`."""
    if in_order:
        return _segments(keys, None, slots, every_slot)
    _check_count(keys.size(0))
    return _segments(*backend.pick(sort_keys, keys)(keys, slots), slots, every_slot)


@side_by_side
def group_index(index: Tensor, size: int, wrap: bool = False, *, every_slot: bool = False) -> Segments:
    """`group` for a [1, terms, 1] index that has yet to be checked, with one launch fewer."""
    _check_count(index.size(1))
    return _segments(*backend.pick(sort_index, index)(index, size, wrap), size, every_slot)


def _check_count(terms: int) -> None:
    if terms >= 2**31:
        raise UnsupportedError(f"cannot sort {terms:,} indices at once: split them into calls of under 2**31")


def _segments(ascending: Tensor, order: Tensor | None, slots: int, every_slot: bool) -> Segments:
    terms = ascending.size(0)
    if every_slot or slots <= 4 * terms + 1024 or not terms:
        return Segments(backend.pick(count_below, ascending)(ascending, 0, slots + 1), terms, order)
    return Segments(backend.pick(run_starts, ascending)(ascending, slots), terms, order, ascending)


@side_by_side
def reduce_by_index(
    out: Tensor, index: Tensor, values: Tensor, reduce: Reduce, old: Old, wrap: bool = False,
    source: Tensor | None = None, weights: Tensor | None = None, chosen: Tensor | None = None,
) -> None:  # fmt: skip
    """`segment_reduce`, for an unsorted [1, terms, 1] index into the rows of `out`."""
    segments = group_index(index, out.size(1), wrap)
    backend.pick(segment_reduce, out)(out, values, segments, reduce, old, source, weights, 1, chosen)


def owners(offsets: Tensor, terms: int) -> Tensor:
    """For each term, the segment that holds it."""
    return backend.pick(count_below, offsets)(offsets[1:], 1, terms)
