"""The private parts of torch's DataLoader that seeding its batches relies on."""

from typing import Any

import torch
from torch.utils.data import DataLoader

from samebits.errors import UnsupportedError


def fetchers() -> tuple[type, type]:
    """The classes whose `fetch(indices)` loads and collates one batch: for indexed datasets, and for iterable ones."""
    try:
        from torch.utils.data._utils.fetch import _IterableDatasetFetcher, _MapDatasetFetcher
    except ImportError:
        raise UnsupportedError(
            f"samebits can't seed a DataLoader's batches in torch {torch.__version__}. Upgrade samebits."
        ) from None
    return _MapDatasetFetcher, _IterableDatasetFetcher


def keeps_iterator(loader: DataLoader[Any]) -> bool:
    """Whether the loader holds an iterator, as one with persistent workers does once they have started."""
    return loader._iterator is not None


def drop_iterator(loader: DataLoader[Any]) -> None:
    loader._iterator = None
