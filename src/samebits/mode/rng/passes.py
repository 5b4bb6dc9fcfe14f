"""Tells the code that loads a batch which pass of its DataLoader it is in, and where in that pass.

Only the training process knows, so it sends a `Ticket` in place of the batch's indices. That works for any kind and
number of workers, and for several passes at once. Loaders with no `SeededDataset` and no `Seeder` are left alone.
"""

import copy
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from torch.utils.data import ConcatDataset, IterableDataset, Subset

from samebits._patching import Patcher
from samebits.mode.rng import epochs, samplers
from samebits.mode.rng.epochs import Epochs
from samebits.runtime import private

_STATE_KEY = "samebits_epochs"
Tag = tuple[int, int]
_patch = Patcher("mode", "seed a DataLoader's samples by their epoch and place")


@dataclass
class Ticket:
    indices: Any
    # By dataset: its epoch in this pass, and whether two of the loader's indices can lead to one of its own.
    datasets: dict[Tag, tuple[int, bool]]
    # The batch's number in the pass, and that of each sample. None where the indices alone tell it from all others.
    place: int | None
    places: list[object]

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        install()
        vars(self).update(attributes)


class Seeder:
    """A `collate_fn` that is also shown each batch's ticket, and can act around its loading."""

    # False tells batches and samples apart by their indices alone.
    by_place = True

    def loading(self, ticket: Ticket, fetcher: Any) -> AbstractContextManager[object]:
        raise NotImplementedError


@dataclass
class Sample:
    """One of a loader's samples while it is loaded, or a batch that the dataset loads in a way of its own."""

    ticket: Ticket
    indices: Sequence[object]
    places: Sequence[object]
    reads: Counter[object] = field(default_factory=Counter)

    def read(self, dataset: Epochs, index: object) -> list[object]:
        """What tells this read of an element from others of it in the pass. For most, nothing is needed."""
        if dataset.tag not in self.ticket.datasets:
            return []
        # A batch is taken to be read in order.
        at = self._count(dataset.tag) % max(len(self.indices), 1)
        place, outer = (each[at] if each else None for each in (self.places, self.indices))
        if outer == index or not self.ticket.datasets[dataset.tag][1]:
            outer = None
        earlier = self._count(ascii((dataset.tag if dataset.shared else dataset.seed, index, place, outer)))
        parts = [place, outer, earlier or None]
        return parts if parts != [None] * 3 else []

    def _count(self, what: object) -> int:
        self.reads[what] += 1
        return self.reads[what] - 1


class _Local(threading.local):
    sample: Sample | None = None


local = _Local()
# By the id of the loader's dataset.
_latest: weakref.WeakValueDictionary[int, "_Pass"] = weakref.WeakValueDictionary()


@cache
def install() -> None:
    private.require("Seeding a DataLoader's batches", private.LOADERS)
    _patch.wrap("torch.utils.data.dataloader", "_BaseDataLoaderIter._reset", _reset)
    _patch.wrap("torch.utils.data.dataloader", "_BaseDataLoaderIter._next_index", _next_index)
    # Each loads and collates one batch.
    _patch.wrap("torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch", _fetch)
    _patch.wrap("torch.utils.data._utils.fetch", "_IterableDatasetFetcher.fetch", _fetch)
    _patch.when_imported("torchdata.stateful_dataloader", lambda module: _keep_in_state(module.StatefulDataLoader))


class _Pass:
    def __init__(self, iterator: Any, found: list[Epochs]) -> None:
        dataset, sampler, collate = iterator._dataset, iterator._index_sampler, iterator._collate_fn
        self._iterator, self._dataset = weakref.ref(iterator), id(dataset)
        _latest[self._dataset] = self
        self._epochs = {each: each.begin(self) for each in found}
        seeder, stateful = isinstance(collate, Seeder), hasattr(iterator, "_sampler_iter_yielded")
        by_place = not isinstance(dataset, IterableDataset) and (not seeder or collate.by_place)
        self._aliased = _aliased(dataset) if by_place and found else set()
        self._number = iterator._sampler_iter_yielded if stateful else samplers.skipped(sampler)
        self._batch_size = getattr(sampler, "batch_size", None) if iterator._auto_collation else 1
        self._repeats = by_place and samplers.repeats(sampler)
        if self._repeats is None and (seeder or stateful):
            # A resumed pass knows its place there, but not the indices that came before.
            self._repeats = True
        # Any other sampler may skip to its place unseen, so only the indices that it does repeat get one.
        self._seen: dict[object, int] = {}

    def is_open(self) -> bool:
        """Whether a run that is resumed from now has batches of this pass still to load."""
        iterator = self._iterator()
        if iterator is None or _latest.get(self._dataset) is not self or getattr(iterator, "_finished", False):
            return False
        try:
            return bool(iterator._num_yielded < len(iterator))
        except (TypeError, NotImplementedError):
            return True

    def take_up(self) -> None:
        """A script may open its loader and skip to its place before it calls `set_rng_state`."""
        for each in self._epochs:
            if each.resumed:
                self._epochs[each] = each.begin(self)

    def ticket(self, indices: Any, batched: bool) -> Ticket:
        number, self._number = self._number, self._number + 1
        if batched and isinstance(indices, Iterator):
            indices = list(indices)
        places: list[object] = []
        if self._epochs and self._repeats is not False:
            for offset, index in enumerate(indices if batched else [indices]):
                # By samples where that can be worked out, so that the batch size doesn't matter.
                regular = isinstance(self._batch_size, int) and offset < self._batch_size
                place = number * self._batch_size + offset if regular else (number, offset)  # type: ignore[operator]
                places.append(place if self._repeats or self._came_before(index) else None)
        datasets = {each.tag: (epoch, each.seed in self._aliased) for each, epoch in self._epochs.items()}
        return Ticket(indices, datasets, number if self._repeats else None, places)

    def _came_before(self, index: Any) -> bool:
        index = samplers.plain(index)
        # A bit for each number, since there may be billions.
        word, bit = divmod(index, 1024) if type(index) is int else (ascii(index), 0)
        before = self._seen.get(word, 0)
        self._seen[word] = before | 1 << bit
        return bool(before >> bit & 1)


def _aliased(dataset: Any) -> set[int]:
    """The seeds of those datasets of which one element may stand at several of the loader's indices."""
    ways: Counter[int] = Counter()
    waiting = [dataset]
    while waiting:
        each = waiting.pop()
        if type(each) is ConcatDataset:
            waiting += each.datasets
        elif type(each) is Subset and not samplers.has_duplicates(each.indices):
            waiting.append(each.dataset)
        else:
            own = getattr(each, "__dict__", {}).get("_epochs")
            for found in epochs.behind(each):
                ways[found.seed] += 1 if found is own else 2
    return {seed for seed, count in ways.items() if count > 1}


def _reset(original: Callable[..., None], iterator: Any, /, *args: Any, **kwargs: Any) -> None:
    vars(iterator).pop("_samebits_pass", None)
    original(iterator, *args, **kwargs)


def _next_index(original: Callable[[Any], Any], iterator: Any) -> Any:
    if (under_way := vars(iterator).get("_samebits_pass")) is not None:
        under_way.take_up()
    indices = original(iterator)
    # A pass begins with its first batch, since frameworks open loaders that they never read.
    if "_samebits_pass" not in vars(iterator):
        # Another library's iterator may do more with the indices than hand them to torch's fetcher.
        ours = type(iterator)._next_data.__module__.partition(".")[0] in ("torch", "torchdata")
        found = epochs.behind(iterator._dataset) if ours else []
        wanted = found or (ours and isinstance(iterator._collate_fn, Seeder))
        under_way = iterator._samebits_pass = _Pass(iterator, found) if wanted else None
    return indices if under_way is None else under_way.ticket(indices, iterator._auto_collation)


def _fetch(original: Callable[..., Any], fetcher: Any, ticket: Any) -> Any:
    collate = fetcher.collate_fn
    if type(ticket) is not Ticket:
        if not isinstance(collate, Seeder):
            return original(fetcher, ticket)
        ticket = Ticket(ticket, {}, None, [])
    with collate.loading(ticket, fetcher) if isinstance(collate, Seeder) else nullcontext():
        if not ticket.datasets:
            return original(fetcher, ticket.indices)
        if isinstance(fetcher.dataset, IterableDataset):
            # A stream has no indices, so reads are counted through the worker's whole pass.
            with _loading(Sample(ticket, (), (), vars(fetcher).setdefault("_samebits_reads", Counter()))):
                return original(fetcher, ticket.indices)
        one_by_one = copy.copy(fetcher)
        one_by_one.dataset = _Samples(fetcher.dataset, ticket)
        return original(one_by_one, ticket.indices)


class _Samples:
    """Stands for the dataset in one fetch, and says which sample is being loaded."""

    def __init__(self, dataset: Any, ticket: Ticket) -> None:
        self._dataset, self._ticket = dataset, ticket

    def __getitem__(self, index: Any, offset: int = 0) -> Any:
        with _loading(Sample(self._ticket, [samplers.plain(index)], self._ticket.places[offset : offset + 1])):
            return self._dataset[index]

    def __getitems__(self, indices: Any) -> Any:
        inner = self._dataset
        while type(inner) is Subset:
            inner = inner.dataset
        if not getattr(inner, "__getitems__", None):
            return [self.__getitem__(index, offset) for offset, index in enumerate(indices)]
        with _loading(Sample(self._ticket, [samplers.plain(index) for index in indices], self._ticket.places)):
            return self._dataset.__getitems__(indices)


@contextmanager
def _loading(sample: Sample) -> Iterator[None]:
    outer, local.sample = local.sample, sample
    try:
        yield
    finally:
        local.sample = outer


def _keep_in_state(loader_class: type) -> None:
    """torchdata's loader resumes from its own state, so that must hold the epochs."""

    def counting(loader: Any) -> list[Epochs]:
        return [each for each in epochs.behind(loader.dataset) if each.chosen is None]

    def state_dict(original: Callable[..., Any], loader: Any) -> Any:
        state, found = original(loader), counting(loader)
        return state | {_STATE_KEY: [each.state() for each in found]} if found else state

    def load_state_dict(original: Callable[..., None], loader: Any, state_dict: Any) -> None:
        original(loader, state_dict)
        saved = epochs.checked({"": state_dict.get(_STATE_KEY, [])})[""]
        for each, state in zip(counting(loader), saved, strict=False):
            each.restore(state)

    _patch.wrap(loader_class, "state_dict", state_dict)
    _patch.wrap(loader_class, "load_state_dict", load_state_dict)
