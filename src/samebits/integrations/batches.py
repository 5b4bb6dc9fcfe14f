"""Seeds each batch where it is loaded, in a worker or not, by a key, its indices and, if those can recur, its place.

A loader's `collate_fn` is the one way in that survives spawning, and the copies that frameworks make of a loader.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from samebits.mode.data import drawing_from
from samebits.mode.rng import passes, samplers, streams
from samebits.mode.rng.contents import generator_in
from samebits.tools.record import state


class Collate(passes.Seeder):
    """Takes the place of a loader's `collate_fn`, and so marks it as one whose batches are seeded."""

    def __init__(self, original: Callable[[Any], Any]) -> None:
        passes.install()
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
        passes.install()
        vars(self).update(attributes)

    @contextmanager
    def loading(self, ticket: passes.Ticket, fetcher: Any) -> Iterator[None]:
        place = () if ticket.place is None else (ticket.place,)
        seeded = ExitStack()
        # A recording would take note of each seed.
        with state.unwatched():
            key = streams.derive("batch", int(self.key), samplers.plain(ticket.indices), *place)
            seeded.enter_context(drawing_from(key))
        try:
            yield
        finally:
            with state.unwatched():
                seeded.close()
        # A generator that is made in a worker can be seen only there.
        if not vars(fetcher).get("samebits_looked"):
            fetcher.samebits_looked = True
            if generator_in(fetcher.dataset, "dataset") or generator_in(self.original, "collate_fn"):
                self.saw_generator.fill_(True)
