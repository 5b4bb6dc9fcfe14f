"""Seeds for data loading: per worker, per rank and per sample."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from samebits.errors import SettingError
from samebits.mode import stack
from samebits.mode.rng import epochs, passes, seeding, streams
from samebits.mode.settings import MAX_SEED, checked_integer, checked_seed, current_rank, seed_for_rank

_T = TypeVar("_T", covariant=True)


def seed_or_default(seed: int | None, caller: str) -> int:
    """The default is the mode's seed."""
    if seed is not None:
        return checked_seed(seed)
    settings = stack.settings()
    if settings is None:
        raise SettingError(f"{caller} has no seed to use outside the mode. Pass one, or call it inside the mode.")
    return settings.seed


def rank_seed(seed: int | None = None, rank: int | None = None) -> int:
    """A seed that differs on every rank. Rank 0 gets `seed` itself. The defaults are the mode's seed and this rank."""
    rank = current_rank() if rank is None else checked_integer("rank", rank, 0, 2**32 - 1)
    return seed_for_rank(seed_or_default(seed, "rank_seed()"), rank)


def make_generator(seed: int | None = None, device: torch.device | str = "cpu") -> torch.Generator:
    """A seeded generator, such as a DataLoader's, that no other code draws from. The default is the mode's seed."""
    return seeding.use_whole_seed(torch.Generator(device).manual_seed(seed_or_default(seed, "make_generator()")))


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

    The data is then the same for any worker count, batch size and order. Each pass of a DataLoader is a new epoch,
    until `set_epoch` is called. An index that is drawn twice in one pass gets other random numbers each time.
    """

    def __init__(self, dataset: Dataset[_T], seed: int | None = None) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError(
                f"SeededDataset needs a dataset with indices, and {type(dataset).__name__} has none. "
                "For an iterable dataset, pass worker_init_fn=samebits.seed_worker and keep the worker count fixed."
            )
        self.dataset = dataset
        self.seed = seed_or_default(seed, "SeededDataset()")
        kind = self._kind()
        # Two views of one dataset must differ. Other datasets don't count, since a resumed run may skip making them.
        if seed is None and (earlier := stack.count_dataset((kind, streams.call_site()))):
            self.seed = streams.derive("dataset", self.seed, earlier) & MAX_SEED
        passes.install()
        self._epochs = epochs.Epochs(self.seed, seed is not None, f"{kind}, seed {self.seed}")

    def _kind(self) -> str:
        kind = type(self.dataset).__name__
        # While a cycle is unpickled, the dataset may lack its attributes.
        with suppress(TypeError, NotImplementedError, AttributeError):
            kind += f" of {len(self)}"
        return kind

    @property
    def epoch(self) -> int:
        """The one that `set_epoch` chose, or else that of the latest pass."""
        if (chosen := self._epochs.chosen) is not None:
            return chosen
        sample, latest = passes.local.sample, self._epochs.latest
        return latest if sample is None else sample.ticket.datasets.get(self._epochs.tag, (latest,))[0]

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, for all passes until the next call."""
        self._epochs.choose(checked_integer("epoch", epoch, 0, 2**63 - 1))
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def __getitem__(self, index: Any) -> _T:
        key = _plain(index)
        if isinstance(key, int) and key < 0 and hasattr(self.dataset, "__len__"):
            key += len(self)
        apart = [] if passes.local.sample is None else passes.local.sample.read(self._epochs, key)
        with drawing_from(streams.derive("sample", self.seed, self.epoch, key, *apart)):
            return self.dataset[index]

    def __setstate__(self, state: dict[str, Any]) -> None:
        passes.install()
        vars(self).update(state)
        if "_epochs" not in state:
            # As 0.1.0 pickled it: with only the epoch, which was 0 until `set_epoch` was called.
            self._epochs = epochs.Epochs(self.seed, True, f"{self._kind()}, seed {self.seed}")
            if epoch := int(vars(self).pop("_epoch")):
                self._epochs.choose(epoch)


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
