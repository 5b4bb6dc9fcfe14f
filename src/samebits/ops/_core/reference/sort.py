"""A stable sort of keys."""

from torch import Tensor


def sort_keys(keys: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """The keys, from 0 to `largest`, in ascending order, and where each came from. Equal keys keep their order."""
    return keys.sort(stable=True)
