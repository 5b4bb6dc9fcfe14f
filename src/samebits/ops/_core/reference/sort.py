"""A stable sort of keys."""

from torch import Tensor

from samebits.ops._core.reference import terms


def sort_keys(keys: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """The keys, from 0 to `largest`, in ascending order, and where each came from. Equal keys keep their order."""
    return keys.sort(stable=True)


def sort_index(index: Tensor, size: int, wrap: bool) -> tuple[Tensor, Tensor]:
    """`sort_keys` for a [1, terms, 1] index that has yet to be checked."""
    return sort_keys(terms.keys(index, size, wrap, terms.key_type(size)), size)
