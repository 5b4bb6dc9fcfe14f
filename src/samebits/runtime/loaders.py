"""The private parts of torch's DataLoader that seeding its batches relies on."""

from importlib import import_module
from typing import Any

from torch.utils.data import DataLoader

from samebits.runtime import private


def iterator_and_fetchers() -> tuple[Any, list[Any]]:
    """The base of a loader's iterators, and the classes whose `fetch(indices)` loads and collates one batch."""
    private.require("Seeding a DataLoader's batches", private.LOADERS)
    fetch = import_module("torch.utils.data._utils.fetch")
    iterator = import_module("torch.utils.data.dataloader")._BaseDataLoaderIter
    return iterator, [fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher]


def end_workers(loader: DataLoader[Any]) -> None:
    """Persistent workers keep the `collate_fn` that they started with."""
    loader._iterator = None
