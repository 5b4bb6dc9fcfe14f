"""Seeds for whatever asks for one and gives none, derived from where it asks and never from when.

Each process, thread and pool task has a `Source`, whose key comes from its parent's. A source counts requests per call
site, so a library that draws a seed or starts a process only on a cold cache doesn't shift anyone else's stream. It
also holds the seeds that the script has set, so that runs with different seeds share nothing.
"""

import hashlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

# Frames of these packages only pass a request on: its call site is whoever called them.
_GO_BETWEENS = frozenset(
    {"samebits", "random", "numpy", "copy", "threading", "subprocess", "multiprocessing", "concurrent", "asyncio", "os"}
)
_GO_BETWEEN_MODULES = frozenset({"ray.actor", "ray.remote_function"})
# It starts a compiler only on a cold cache, so its requests are counted apart from the script's.
_BUILDER = "samebits.runtime.building"
# These have frames of their own only before Python 3.12.
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")
# A script that sets a seed for each sample would otherwise leave a count for each.
_MOST_COUNTS = 4096
GLOBAL_GENERATORS = frozenset({"random", "numpy", "torch", "gpu"})


def derive(*parts: object) -> int:
    """128 bits that depend on every part, and are the same on any machine."""
    return int.from_bytes(hashlib.sha256(ascii(parts).encode()).digest()[:16], "little")


class Source:
    def __init__(self, key: int, leads: bool = False) -> None:
        self.key = key
        # Whether the global generators follow its seeds. They can't follow several threads in an order that repeats.
        self.leads = leads
        # The script's seeds in force, in the order in which they were set, by where they were set.
        self.seeds: dict[str, str] = {}
        self.counts: dict[str, int] = {}
        # In a sweep's job, the key that goes with each first seed. Under "" is the one for any other.
        self.keys: dict[str, int] = {}

    def count(self, what: str) -> int:
        if what not in self.counts and len(self.counts) >= _MOST_COUNTS:
            self.key, self.counts, self.keys = derive(self.key, "full"), {}, {}
        count = self.counts[what] = self.counts.get(what, 0) + 1
        return count

    def draw(self, purpose: str) -> int:
        # Counted for each combination of seeds, so that going back to one continues its streams and replays nothing.
        if self.seeds:
            purpose = f"{purpose} {derive(*tuple(self.seeds.values())):x}"
        count = self.count(purpose)
        return derive(self.key, purpose, count)

    def set_seed(self, place: str, seed: str) -> None:
        """A place that is reached again is in a loop, and what the last round set from there on no longer counts.

        So each round of a sweep draws what it would alone, while a fixed seed further down doesn't hide the run's own.
        """
        while place in self.seeds:
            self.seeds.popitem()
        if self.keys and not self.seeds:
            self.key = self.keys.get(seed, self.keys[""])
        self.seeds[place] = seed


# None unless the launcher started this process.
process: Source | None = None
# The global generators whose state the script has set or saved. The launcher doesn't seed them again.
claimed: set[str] = set()
# Installed packages that count as the user's own code under the launcher.
own_packages: tuple[str, ...] = ()
# The launcher's, for the other global generators that it seeds. Gets the seed with which the mode is entered.
on_mode_seed: list[Callable[[int], None]] = []
_local = threading.local()


def begin_process(key: int) -> None:
    global process
    process = _local.source = Source(key, leads=True)


def assign(thread: threading.Thread, key: int) -> None:
    vars(thread)["_samebits_source"] = Source(key)


def current() -> Source:
    source: Source | None = getattr(_local, "source", None)
    if source is None:
        assert process is not None
        # Threads that C code starts, such as autograd's, have no parent to take a key from, and share one source.
        source = vars(threading.current_thread()).get("_samebits_source", process)
    return source


@contextmanager
def using(key: int, leads: bool = False) -> Iterator[None]:
    """Serve this thread's requests from a new source."""
    outer = getattr(_local, "source", None)
    _local.source = Source(key, leads)
    try:
        yield
    finally:
        _local.source = outer


def follow(library: str, seed: object) -> str:
    """Make all later draws of this thread depend on a seed that the script has set. Returns where it was set."""
    calls = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        # The whole stack, since one helper such as `seed_everything` may set every seed.
        if not str(frame.f_globals.get("__name__")).startswith("samebits."):
            calls.append((frame.f_code.co_name, frame.f_lineno))
        frame = frame.f_back
    place = f"{derive(library, calls) % 2**64:x}"
    current().set_seed(place, seed_digest(library, seed))
    return place


def seed_digest(library: str, seed: object) -> str:
    return f"{derive(library, seed):x}"


class Block:
    """The streams of a `reproducible` block, which start afresh each time that it is entered."""

    def __init__(self, seed: int) -> None:
        self._source = current()
        key = self._source.keys.get(seed_digest("samebits", seed), self._source.key)
        self._inside = vars(Source(derive(key, "block", seed))), set(GLOBAL_GENERATORS)

    def resume(self) -> None:
        self._source = current()
        self._outside = self._exchange(*self._inside)

    def suspend(self) -> None:
        """Any thread may call it."""
        self._inside = self._exchange(*self._outside)

    def _exchange(self, fields: dict[str, Any], claims: set[str]) -> tuple[dict[str, Any], set[str]]:
        before = dict(vars(self._source)), claimed & GLOBAL_GENERATORS
        vars(self._source).update(fields)
        claimed.difference_update(GLOBAL_GENERATORS)
        claimed.update(claims)
        return before


def enter_mode(seed: int, lasting: bool) -> Block | None:
    """The mode has seeded the global generators. A lasting seed, as from `set_seed`, counts as any other does."""
    if process is None:
        return None
    for listener in on_mode_seed:
        listener(seed)
    if lasting:
        claimed.update(GLOBAL_GENERATORS)
        follow("samebits", seed)
        return None
    block = Block(seed)
    block.resume()
    return block


def caller() -> FrameType | None:
    """The frame that asked, past those that only pass a request on."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        passes_on = module.partition(".")[0] in _GO_BETWEENS or module in _GO_BETWEEN_MODULES
        if module == _BUILDER or (not passes_on and frame.f_code.co_name not in _COMPREHENSIONS):
            return frame
        frame = frame.f_back
    return None


def call_site() -> tuple[str, str]:
    """The module and function that asked. No path or line number, so a moved or edited script keeps its seeds."""
    frame = caller()
    if frame is None:
        return "", ""
    module = str(frame.f_globals.get("__name__"))
    # A spawned worker imports the script under this other name.
    return "__main__" if module == "__mp_main__" else module, frame.f_code.co_name


def draw(kind: str) -> int:
    """A key for a new generator, thread, task or process."""
    module, function = call_site()
    assert process is not None
    # A module's top level runs once, in whichever thread or task imports it first.
    importing = function == "<module>" and module != "__main__"
    return (process if importing else current()).draw(f"{kind} {module}:{function}")
