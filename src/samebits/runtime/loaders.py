"""The private parts of torch's DataLoader that seeding its batches relies on."""

from importlib import import_module
from typing import Any

from torch.utils.data import DataLoader

from samebits.runtime import private


def indexed_fetcher() -> Any:
    """The class whose `fetch(indices)` loads and collates one batch."""
    private.require("Seeding a DataLoader's batches", private.LOADERS)
    return import_module("torch.utils.data._utils.fetch")._MapDatasetFetcher


def end_workers(loader: DataLoader[Any]) -> None:
    """Persistent workers keep the `collate_fn` that they started with."""
    loader._iterator = None
