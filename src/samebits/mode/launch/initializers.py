"""Makes the seeds that a pool's initializer sets count for all its tasks.

Timing decides which worker gets a task, and each worker may have set another seed. So all take the first worker's.
"""

import time
from collections.abc import Callable
from typing import Any

from samebits.mode import streams
from samebits.mode.launch import global_generators

# Each takes a queue of its pool's as its first argument, and the initializer as its third.
_WORKERS = ("multiprocessing.pool", "concurrent.futures.process", "joblib.externals.loky.process_executor")
_WAIT_SECONDS = 60
_NO_SEEDS = 1

# In a worker, a digest of those seeds, or 0.
seeds = 0


class Initializer:
    def __init__(self, function: Callable[..., Any], shared: Any, is_first: bool) -> None:
        self.function, self.shared, self.is_first = function, shared, is_first

    def __call__(self, /, *args: Any) -> None:
        global seeds
        # A fork has the states, and what is known of them, from its parent.
        source, unseen = streams.current(), global_generators.changed_unseen()
        before, own = dict(source.seeds), _NO_SEEDS
        try:
            self.function(*args)
            given = [seed for place, seed in source.seeds.items() if before.get(place) != seed]
            given += [
                str(state) for name, state in global_generators.changed_unseen().items() if state != unseen.get(name)
            ]
            if given:
                own = streams.derive(given) % 2**63 + 2
        finally:
            if self.is_first:
                self.shared.value = own
        if own != _NO_SEEDS:
            deadline = time.monotonic() + _WAIT_SECONDS
            while not self.shared.value and time.monotonic() < deadline:
                time.sleep(0.005)
            seeds = self.shared.value if self.shared.value > _NO_SEEDS else own


def of_thread() -> list[str]:
    """The seeds of a pool's thread, where only the initializer runs outside a task."""
    source = streams.current()
    return [] if source.leads else list(source.seeds.values())


def start(original: Callable[[Any], None], process: Any) -> None:
    args: tuple[Any, ...] = getattr(process, "_args", ())
    if getattr(getattr(process, "_target", None), "__module__", None) in _WORKERS and len(args) > 2 and args[2]:
        from multiprocessing.sharedctypes import RawValue

        queue = args[0].__dict__
        is_first = "_samebits_seeds" not in queue
        if is_first:
            queue["_samebits_seeds"] = RawValue("Q")
        process._args = (*args[:2], Initializer(args[2], queue["_samebits_seeds"], is_first), *args[3:])
    original(process)
