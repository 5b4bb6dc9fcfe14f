"""The epoch of each `SeededDataset`: one for each pass of a loader, unless the script or a callback chooses it."""

import itertools
import weakref
from typing import Any, Protocol, TypedDict

import msgspec
import torch

from samebits.formats import schemas
from samebits.mode.rng import contents


class State(TypedDict):
    next: schemas.Natural
    open: list[schemas.Natural]


class _Saved(msgspec.Struct):
    datasets: dict[str, list[State]]


_numbers = itertools.count()
_alive: weakref.WeakValueDictionary[int, "Epochs"] = weakref.WeakValueDictionary()
# Restored before a dataset of that name was made.
_early: dict[str, list[State]] = {}


class Pass(Protocol):
    def is_open(self) -> bool: ...


class Epochs:
    def __init__(self, seed: int, shared: bool, name: str) -> None:
        self.seed, self.name = seed, name
        # Whether the script gave the seed, and so means other datasets with that seed to draw alike.
        self.shared = shared
        # Tells a worker's copy which of a pass's epochs is its own.
        self.tag = seed, next(_numbers)
        self.latest = self._next = 0
        self._open: weakref.WeakKeyDictionary[Pass, int] = weakref.WeakKeyDictionary()
        # Those of passes that a checkpoint cut off. The next passes take them up.
        self.resumed: list[int] = []
        # In shared memory, so that running workers see it. Negative while passes are counted.
        with torch.inference_mode(False):
            self._chosen = torch.full((), -1, dtype=torch.int64, device="cpu").share_memory_()
        _alive[self.tag[1]] = self
        if _early.get(name):
            self.restore(_early[name].pop(0))

    @property
    def chosen(self) -> int | None:
        return epoch if (epoch := int(self._chosen)) >= 0 else None

    def choose(self, epoch: int) -> None:
        self._chosen.fill_(epoch)

    def count_again(self) -> None:
        """Go on from the chosen epoch."""
        if (epoch := self.chosen) is not None:
            self.latest, self._next = epoch, epoch + 1
            self._chosen.fill_(-1)

    def begin(self, each: Pass) -> int:
        if self.resumed:
            self.latest = self.resumed.pop(0)
        else:
            self.latest, self._next = self._next, self._next + 1
        self._open[each] = self.latest
        return self.latest

    def state(self) -> State:
        under_way = sorted(epoch for each, epoch in self._open.items() if each.is_open())
        return {"next": self._next, "open": list(self.resumed) or under_way}

    def restore(self, state: State) -> None:
        self._next, self.resumed = state["next"], list(state["open"])
        self.latest = self.resumed[0] if self.resumed else max(self._next - 1, 0)
        self._open.clear()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_open"}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _open=weakref.WeakKeyDictionary(), resumed=list(attributes["resumed"]))
        self._chosen.share_memory_()
        _alive[next(_numbers)] = self


def behind(dataset: object) -> list[Epochs]:
    """Those of every `SeededDataset` that a dataset is, or wraps."""
    return [found for _, found in contents.find(dataset, Epochs, through_code=True)] if _alive else []


def _counting() -> dict[str, list[Epochs]]:
    named: dict[str, list[Epochs]] = {}
    for _, each in sorted(_alive.items()):
        if each.chosen is None:
            named.setdefault(each.name, []).append(each)
    return named


def states() -> dict[str, list[State]]:
    """For a checkpoint: by name, and then in the order in which the datasets were made."""
    return {name: [each.state() for each in alike] for name, alike in _counting().items()}


def checked(states: object) -> dict[str, list[State]]:
    return schemas.checked({"datasets": states}, _Saved).datasets


def restore(states: dict[str, list[State]]) -> None:
    """The last that were made are matched, since a notebook may still hold those of an earlier run."""
    named = _counting()
    _early.clear()
    for name, alike in states.items():
        if name not in named:
            _early[name] = list(alike)
        for each, state in zip(reversed(named.get(name, [])), reversed(alike), strict=False):
            each.restore(state)
