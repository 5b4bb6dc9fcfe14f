"""Seeds each batch where it is loaded, in a worker or not, by a key and the batch's indices.

A loader's `collate_fn` is the one way in that survives spawning, and the copies that frameworks make of a loader.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch

from samebits.integrations.generators import held_by
from samebits.mode import streams
from samebits.mode.data import drawing_from
from samebits.mode.launch.children import wrap
from samebits.recorder import state
from samebits.runtime import loaders


class Collate:
    """Takes the place of a loader's `collate_fn`, and so marks it as one whose batches are seeded."""

    def __init__(self, original: Callable[[Any], Any]) -> None:
        _install()
        self.original = original
        # In shared memory, for persistent workers.
        with torch.inference_mode(False):
            self.key = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()
            self.saw_generator = torch.zeros((), dtype=torch.bool, device="cpu").share_memory_()

    def __call__(self, samples: Any) -> Any:
        return self.original(samples)

    def __getattr__(self, name: str) -> Any:
        if name == "original" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        _install()
        vars(self).update(attributes)


@cache
def _install() -> None:
    wrap(loaders.indexed_fetcher(), "fetch", _fetch)


def _fetch(fetch: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
    collate = fetcher.collate_fn
    if type(collate) is not Collate:
        return fetch(fetcher, indices)
    seeded = ExitStack()
    # A recording would take note of each seed.
    with state.unwatched():
        seeded.enter_context(drawing_from(streams.derive("batch", int(collate.key), _plain(indices))))
    try:
        batch = fetch(fetcher, indices)
    finally:
        with state.unwatched():
            seeded.close()
    # A generator that is made in a worker can be seen only there.
    if not vars(fetcher).get("samebits_looked"):
        fetcher.samebits_looked = True
        if held_by(fetcher.dataset, "dataset") or held_by(collate.original, "collate_fn"):
            collate.saw_generator.fill_(True)
    return batch


def _plain(index: Any) -> object:
    """An index as values whose text is the same in every process. Of any other object only its type is."""
    if hasattr(index, "tolist"):
        return index.tolist()
    if isinstance(index, list | tuple):
        return [part if type(part) is int else _plain(part) for part in index]
    if isinstance(index, dict):
        return _plain(list(index.items()))
    return index if isinstance(index, int | float | str | bytes | slice | range) else type(index).__name__
