"""What runs where a batch is loaded, in a worker or not. A loader's `collate_fn` is the one way in that spawn keeps."""

import pickle
import random
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from samebits.mode import streams
from samebits.mode.data import drawing_from
from samebits.mode.launch.children import wrap
from samebits.recorder import state
from samebits.runtime import loaders


class Skipped:
    """Stands for a batch that a resumed run has already trained on."""


class Collate:
    """Takes the place of a loader's `collate_fn`, and so marks it as one whose batches are seeded."""

    def __init__(self, original: Callable[[Any], Any], persistent: bool) -> None:
        install()
        self.original = original
        # Called for the loader's iterator. Workers have no use for it.
        self.iterate: Callable[..., Any] | None = None
        self._plan = (0, 0)
        with torch.inference_mode(False):
            # Persistent workers outlive a pass. Others keep the plan that they started with, whatever comes after.
            self._shared_plan = torch.zeros(2, dtype=torch.int64, device="cpu").share_memory_() if persistent else None
            self.stream_drew = torch.zeros((), dtype=torch.bool, device="cpu").share_memory_()

    def plan(self, key: int, skip: int) -> None:
        """Set the key of the coming pass, and how many of its first batches need not be loaded."""
        self._plan = key % 2**63, skip
        if self._shared_plan is not None:
            self._shared_plan[0], self._shared_plan[1] = self._plan

    def planned(self) -> tuple[int, int]:
        return self._plan if self._shared_plan is None else (int(self._shared_plan[0]), int(self._shared_plan[1]))

    def __call__(self, samples: Any) -> Any:
        return self.original(samples)

    def __getattr__(self, name: str) -> Any:
        if name == "original" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"iterate": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        install()
        vars(self).update(attributes)


@cache
def install() -> None:
    indexed, iterable = loaders.fetchers()
    wrap(indexed, "fetch", _fetch_indexed)
    wrap(iterable, "fetch", _fetch_next)


def _fetch_indexed(fetch: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
    collate = fetcher.collate_fn
    if type(collate) is not Collate:
        return fetch(fetcher, indices)
    if "samebits_plan" not in vars(fetcher):
        fetcher.samebits_plan, fetcher.samebits_count = collate.planned(), 0
    key, skip = fetcher.samebits_plan
    # Workers take batches in turn.
    worker = get_worker_info()
    number = fetcher.samebits_count if worker is None else fetcher.samebits_count * worker.num_workers + worker.id
    fetcher.samebits_count += 1
    if number < skip:
        return Skipped()
    with ExitStack() as seeded:
        # A recording would take note of each seed.
        with state.unwatched():
            seeded.enter_context(drawing_from(streams.derive("batch", key, _plain(indices))))
        try:
            return fetch(fetcher, indices)
        finally:
            with state.unwatched():
                seeded.close()


def _plain(index: Any) -> object:
    """An index as values whose text is the same in every process. Of any other object only its type is."""
    if hasattr(index, "tolist"):
        return index.tolist()
    if isinstance(index, list | tuple):
        return [part if type(part) is int else _plain(part) for part in index]
    if isinstance(index, dict):
        return _plain(list(index.items()))
    return index if isinstance(index, int | float | str | bytes | slice | range) else type(index).__name__


def _fetch_next(fetch: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
    """A stream's batches depend on those before them, so they can't be seeded one by one. Note whether they draw."""
    collate = fetcher.collate_fn
    if type(collate) is not Collate or collate.stream_drew:
        return fetch(fetcher, indices)
    before = _generators()
    try:
        return fetch(fetcher, indices)
    finally:
        if _generators() != before:
            collate.stream_drew.fill_(True)


def _generators() -> object:
    with state.unwatched():
        numpy = pickle.dumps(np.random.get_state(legacy=False))
        return random.getstate(), numpy, torch.get_rng_state().numpy().tobytes()
