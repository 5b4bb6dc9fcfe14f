"""Seeds for data loading: per worker, per rank and per sample."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from samebits.errors import SettingError
from samebits.mode import seeding, stack, streams
from samebits.mode.settings import MAX_SEED, checked_integer, checked_seed, current_rank, seed_for_rank

_T = TypeVar("_T", covariant=True)


def _given_or_current(seed: int | None, caller: str) -> int:
    if seed is not None:
        return checked_seed(seed)
    settings = stack.settings()
    if settings is None:
        raise SettingError(f"{caller} has no seed to use outside the mode. Pass one, or call it inside the mode.")
    return settings.seed


def rank_seed(seed: int | None = None, rank: int | None = None) -> int:
    """A seed that differs on every rank. Rank 0 gets `seed` itself. The defaults are the mode's seed and this rank."""
    rank = current_rank() if rank is None else checked_integer("rank", rank, 0, 2**32 - 1)
    return seed_for_rank(_given_or_current(seed, "rank_seed()"), rank)


def make_generator(seed: int | None = None, device: torch.device | str = "cpu") -> torch.Generator:
    """A seeded generator, such as a DataLoader's, that no other code draws from. The default is the mode's seed."""
    return torch.Generator(device).manual_seed(_given_or_current(seed, "make_generator()"))


def seed_worker(worker_id: int) -> None:
    """A DataLoader's `worker_init_fn`: seeds Python, NumPy and torch differently for each worker, epoch and rank."""
    worker = get_worker_info()
    # A worker's seed is the loader's draw for the epoch plus the worker's number. Ranks seeded alike draw the same.
    seed = torch.initial_seed() + worker_id if worker is None else worker.seed
    seeding.seed_cpu(seed_for_rank(seed & MAX_SEED, current_rank()))


@contextmanager
def drawing_from(key: int) -> Iterator[None]:
    """Seed the CPU generators for a block. With no workers this is the training process, which gets its own back."""
    restore = seeding.save_cpu()
    try:
        seeding.seed_cpu(key & MAX_SEED)
        with streams.using(key):
            yield
    finally:
        restore()


class SeededDataset(Dataset[_T]):
    """Wraps a map-style dataset so that each sample's randomness depends on (seed, epoch, index) alone.

    The data is then the same for any worker count, batch size and order. Call `set_epoch` before each epoch.
    """

    def __init__(self, dataset: Dataset[_T], seed: int | None = None) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError(
                f"SeededDataset needs a dataset with indices, and {type(dataset).__name__} has none. "
                "For an iterable dataset, pass worker_init_fn=samebits.seed_worker and keep the worker count fixed."
            )
        self.dataset = dataset
        self.seed = _given_or_current(seed, "SeededDataset()")
        # In shared memory, so that persistent workers see each new epoch.
        with torch.inference_mode(False):
            self._epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()

    @property
    def epoch(self) -> int:
        return int(self._epoch)

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(checked_integer("epoch", epoch, 0, 2**63 - 1))
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def __getitem__(self, index: Any) -> _T:
        key = _plain(index)
        if isinstance(key, int) and key < 0 and hasattr(self.dataset, "__len__"):
            key += len(self)
        with drawing_from(streams.derive("sample", self.seed, self.epoch, key)):
            return self.dataset[index]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._epoch.share_memory_()


def _plain(index: Any) -> object:
    """An index as built-in values, whose text is the same in every process and release."""
    if hasattr(index, "tolist"):
        index = index.tolist()
    if isinstance(index, list | tuple):
        return [_plain(part) for part in index]
    if isinstance(index, str | bytes | float):
        return index
    if hasattr(index, "__index__"):
        return operator.index(index)
    raise TypeError(f"SeededDataset can't seed by the index {index!r}. Use numbers, strings, or tuples of them.")
