"""Makes each pass over a DataLoader a function of the run's key and the epoch, and returns to a place within one.

Loading draws nothing from the generators that training uses, so it doesn't matter how far a loader runs ahead, or that
a resumed run opens it at another moment.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from samebits.errors import UnsupportedError
from samebits.integrations import inspection
from samebits.integrations.fetching import Collate, Skipped
from samebits.mode import findings, seeding, streams
from samebits.mode.data import SeededDataset
from samebits.mode.launch.children import wrap
from samebits.mode.settings import MAX_SEED
from samebits.recorder import state
from samebits.runtime import loaders

Position = dict[str, Any]
_END = object()


def _iterating_class(loader: object) -> type | None:
    return next((kind for kind in type(loader).__mro__ if "__iter__" in vars(kind)), None)


def can_feed(loader: object) -> bool:
    """Whether torch's or torchdata's own code iterates over it."""
    kind = _iterating_class(loader)
    return kind is DataLoader or (kind is not None and kind.__module__.startswith("torchdata.stateful_dataloader"))


@cache
def _take_over(kind: type) -> None:
    wrap(kind, "__iter__", _iterate)


def _iterate(original: Callable[[Any], Any], loader: Any) -> Any:
    collate = loader.collate_fn
    if type(collate) is not Collate or collate.iterate is None:
        return original(loader)
    return collate.iterate(loader) or original(loader)


class _Pass:
    """One pass over a loader, with a stream of random numbers of its own."""

    def __init__(self, key: int, epoch: int, number: int, at_start: dict[str, Any]) -> None:
        self.key, self.epoch, self.number, self.at_start = key, epoch, number, at_start
        self.count, self.ended = 0, False
        self.iterator: Any = iter(())
        self._enter: Callable[[], None] = lambda: seeding.seed_cpu(key & MAX_SEED)

    @contextmanager
    def apart(self) -> Iterator[None]:
        with state.unwatched():
            leave = seeding.save_cpu()
            self._enter()
        try:
            with streams.using(streams.derive(self.key, self.count)):
                yield
        finally:
            with state.unwatched():
                self._enter = seeding.save_cpu()
                leave()

    def take(self) -> Any:
        with self.apart():
            batch = next(self.iterator, _END)
        self.ended = batch is _END
        self.count += not self.ended
        return batch


class Feed:
    """Serves a loader until `release`, and every loader that a framework builds from its parts.

    Args:
        epoch: Gives the epoch of the pass that is being asked for, or None if it is not the framework that asks.
    """

    def __init__(self, loader: DataLoader[Any], key: int, epoch: Callable[[], int | None]) -> None:
        self.loader, self._key, self._epoch = loader, key, epoch
        # While set, a recording leaves the batches out.
        self.quiet = False
        self.sets_epoch = True
        self._pass: _Pass | None = None
        self._saved: Position | None = None
        self._caught_up = self._opening = False
        self._before_last: Position = {}
        original = loader.collate_fn.original if type(loader.collate_fn) is Collate else loader.collate_fn
        self._collate = loader.collate_fn = Collate(original, loader.persistent_workers)
        self._collate.iterate = self._iterate
        for kind in (DataLoader, _iterating_class(loader)):
            _take_over(kind)
        loaders.drop_iterator(loader)
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._attributes = inspection.attributes_of(self._samplers())
        if loader.num_workers > 1 and not loader.in_order:
            findings.warn_once(
                "A DataLoader has in_order=False, so its batches come in the order that workers finish them and the "
                "run may not repeat. Leave in_order=True."
            )

    def release(self) -> None:
        if self.loader.collate_fn is self._collate:
            self.loader.collate_fn = self._collate.original
            loaders.drop_iterator(self.loader)
        self._collate.iterate = self._pass = None

    def _ordering(self) -> list[tuple[str, Any]]:
        loader = self.loader
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        return [*inspection.walk(getattr(loader, name), name, loader.dataset), ("generator", loader.generator)]

    def _samplers(self) -> dict[str, Any]:
        found = self._ordering()
        return {path: each for path, each in found if path.endswith("sampler") and hasattr(each, "__dict__")}

    def _generators(self) -> dict[str, torch.Generator]:
        return {path: each for path, each in self._ordering() if isinstance(each, torch.Generator)}

    def _generator_states(self) -> dict[str, Any]:
        return {path: generator.get_state() for path, generator in self._generators().items()}

    def _set_generators(self, states: dict[str, Any]) -> None:
        for path, generator in self._generators().items():
            if path in states:
                generator.set_state(states[path].cpu())

    def _by_state(self) -> bool:
        """Whether the loader's own state brings it back. It would ask a sampler with no state for a new order."""
        if not inspection.is_stateful(self.loader):
            return False
        if self._is_stream:
            return inspection.is_stateful(self.loader.dataset) or not self._collate.stream_drew
        return all(
            inspection.is_stateful(each)
            or inspection.package_of(each) == "torchdata"
            or type(each) in (SequentialSampler, DistributedSampler)
            for each in self._samplers().values()
        )

    def _iterate(self, loader: DataLoader[Any]) -> Iterator[Any] | None:
        return None if self._opening or self._epoch() is None else self._batches(loader)

    def _batches(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """It opens the loader at the first request, since Lightning makes iterators before it sets the epoch."""
        self.catch_up(loader)
        epoch, current = self._epoch() or 0, self._pass
        if not (self._caught_up and current is not None and current.epoch == epoch):
            # The shorter of several loaders starts over within an epoch.
            number = current.number + current.ended if current is not None and current.epoch == epoch else 0
            current = self._open(loader, epoch, number, self._generator_states())
        self._caught_up = False
        while not current.ended:
            if self._is_stream:
                self._before_last = self._place(current)
            with self._unrecorded(self.quiet):
                batch = current.take()
            if type(batch) is Skipped:
                raise UnsupportedError("The loader's workers don't take batches in turn, so it can't be resumed.")
            if batch is not _END:
                yield batch

    @staticmethod
    @contextmanager
    def _unrecorded(wanted: bool = True) -> Iterator[None]:
        state.thread.loading += wanted
        try:
            yield
        finally:
            state.thread.loading -= wanted

    def _open(
        self, loader: Any, epoch: int, number: int, at_start: dict[str, Any], skip: int = 0, saved: Any = None
    ) -> _Pass:
        # Neither framework tells all of these, on every path.
        for each in (*self._samplers().values(), loader.dataset) if self.sets_epoch else ():
            if hasattr(each, "set_epoch") and (each is not loader.dataset or isinstance(each, SeededDataset)):
                each.set_epoch(epoch)
        key = streams.derive("pass", self._key, epoch, number)
        self._collate.plan(key, skip)
        self._opening = True
        try:
            # Starting persistent workers draws numbers that later passes don't, and a resumed run starts them later.
            if loader.persistent_workers and not (loaders.keeps_iterator(loader) or self._is_stream or saved):
                with _Pass(key, epoch, number, at_start).apart(), self._unrecorded():
                    iter(loader)
            self._set_generators(at_start)
            if saved:
                loader.load_state_dict(saved)
            current = self._pass = _Pass(key, epoch, number, at_start)
            with current.apart(), self._unrecorded():
                current.iterator = iter(loader)
        finally:
            self._opening = False
        return current

    def _place(self, current: _Pass) -> Position:
        own = copy.deepcopy(current.iterator.state_dict()) if self._by_state() else None
        return {"count": current.count, "ended": current.ended, "loader": own}

    def position(self, held_back: bool = False) -> Position | None:
        """Where the loader is. With `held_back`, its latest batch was fetched ahead and is not trained on yet."""
        current = self._pass
        if current is None:
            return self._saved
        with state.unwatched():
            place = self._before_last if held_back else self._place(current)
        generators = {"at_start": current.at_start, "generators": self._generator_states()}
        return {"epoch": current.epoch, "number": current.number, **generators, **place, "drew": self._drew()}

    def _drew(self) -> bool:
        return bool(self._collate.stream_drew)

    def resume(self, position: Position, epoch_done: bool) -> None:
        """Have the next pass continue from a position, or follow it."""
        self._saved = position | {"epoch_done": epoch_done}
        self._collate.stream_drew.fill_(position["drew"])

    def rewind(self, position: Position, epoch_done: bool) -> None:
        """As `resume`, for a framework that skips the batches itself."""
        self._set_generators(position["generators" if epoch_done else "at_start"])
        self._collate.stream_drew.fill_(position["drew"])

    def catch_up(self, loader: DataLoader[Any] | None = None) -> None:
        """Go to the position that `resume` was given."""
        saved, self._saved, loader = self._saved, None, self.loader if loader is None else loader
        if saved is None:
            return
        epoch, number, done = saved["epoch"], saved["number"], saved["epoch_done"]
        skip = 0 if done or saved["loader"] else saved["count"]
        # Asked for its state, a stateful loader with no iterator would make one, and draw for it.
        if not done or inspection.is_stateful(loader):
            current = self._open(loader, epoch, number, saved["at_start"], skip, saved["loader"])
        else:
            current = self._pass = _Pass(0, epoch, number, saved["at_start"])
        # A sampler may take up its state only when it is asked for more.
        spent = done and saved["loader"] and not self._is_stream and saved["count"] == len(loader)
        with self._unrecorded():
            for _ in range(1 if spent else skip):
                current.take()
        current.count, current.ended = saved["count"], done or saved["ended"]
        self._before_last = {name: saved[name] for name in ("count", "ended", "loader")}
        self._set_generators(saved["generators"])
        self._caught_up = True

    def obstacles(self, *, own_state: bool = True) -> list[str]:
        """What keeps a later run from loading the same batches. `own_state` says that a stateful loader gets it."""
        loader, found = self.loader, []
        by_state = own_state and self._by_state()
        samplers = self._samplers()
        kept = tuple(
            f"{path}."
            for path, each in {**samplers, "dataset": loader.dataset}.items()
            if by_state and inspection.is_stateful(each)
        )
        ours = {id(generator) for generator in self._generators().values()}
        holders = {"dataset": loader.dataset, "collate_fn": self._collate.original, **samplers}
        for name, holder in holders.items():
            for path, generator in inspection.generators_in(holder, name).items():
                if id(generator) not in ours and not path.startswith(kept):
                    ours.add(id(generator))
                    found.append(f"The loader's {path} is not saved. Draw from the global generators there.")
        for path, value in inspection.attributes_of(samplers).items():
            if self._attributes.get(path) != value and not path.startswith(kept):
                found.append(
                    f"The loader's {path} changes as it runs, and is not saved. Let the order depend on set_epoch "
                    "and the global generators alone."
                )
        if inspection.is_stateful(loader.dataset) and not by_state and not self._is_stream:
            found.append("The dataset has a state_dict, which this loader and sampler don't restore.")
        if self._drew() and by_state:
            found.append(
                "The iterable dataset or its collate_fn draws from global generators, which its state_dict leaves "
                "out. Draw from a generator that it saves."
            )
        elif self._drew() and loader.persistent_workers:
            found.append(
                "The iterable dataset draws random numbers in persistent workers, which a resumed run seeds anew. "
                "Switch persistent workers off."
            )
        if loader.num_workers > 1 and not loader.in_order:
            found.append("The loader has in_order=False. Leave it True.")
        return found
