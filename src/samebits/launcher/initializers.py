"""Makes the seeds that a pool's initializer sets count for all its tasks.

Timing decides which worker gets a task, and each worker may have set another seed. So all take the first worker's.
"""

import os
from collections.abc import Callable
from typing import Any

from samebits.launcher import global_generators
from samebits.mode.rng import streams

# Each takes a queue of its pool's as its first argument, and the initializer as its third.
_WORKERS = ("multiprocessing.pool", "concurrent.futures.process", "joblib.externals.loky.process_executor")
_WAIT_SECONDS = 60

# In a worker, a digest of those seeds, or 0.
seeds = 0


class Initializer:
    def __init__(self, function: Callable[..., Any], pipe: tuple[Any, Any], is_first: bool) -> None:
        self.function, self.pipe, self.is_first = function, pipe, is_first

    def __call__(self, /, *args: Any) -> None:
        global seeds
        reader, writer = self.pipe
        source, own = streams.current(), 0
        before, unseen = dict(source.seeds), global_generators.changed_unseen()
        try:
            self.function(*args)
            given: list[object] = [seed for place, seed in source.seeds.items() if before.get(place) != seed]
            given += [state for name, state in global_generators.changed_unseen().items() if state != unseen.get(name)]
            own = streams.derive(given) if given else 0
        finally:
            if self.is_first:
                # Spare copies, for a worker that is killed before it has put its own back.
                os.write(writer.fileno(), own.to_bytes(16) * 32)
        if own and reader.poll(_WAIT_SECONDS):
            os.write(writer.fileno(), first := os.read(reader.fileno(), 16))
            own = int.from_bytes(first) or own
        seeds = own


def of_thread() -> list[str]:
    """The seeds of a pool's thread, where only the initializer runs outside a task."""
    source = streams.current()
    return [] if source.leads else list(source.seeds.values())


def start(original: Callable[[Any], None], process: Any) -> None:
    args: tuple[Any, ...] = getattr(process, "_args", ())
    module = getattr(getattr(process, "_target", None), "__module__", None)
    if module in _WORKERS and len(args) > 2 and args[2] is not None:
        from multiprocessing import Pipe

        queue = args[0].__dict__
        is_first = "_samebits_seeds" not in queue
        if is_first:
            queue["_samebits_seeds"] = Pipe(duplex=False)
        process._args = (*args[:2], Initializer(args[2], queue["_samebits_seeds"], is_first), *args[3:])
    original(process)
