"""Seeds for whatever asks for one and gives none, derived from where it asks and never from when.

Each process, thread and pool task has a `Source`, whose key comes from its parent's. A source counts requests per call
site, so a library that draws a seed or starts a process only on a cold cache doesn't shift anyone else's stream.
"""

import hashlib
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# Frames of these packages only pass a request on: its call site is whoever called them.
_GO_BETWEENS = frozenset(
    {"samebits", "random", "numpy", "copy", "threading", "subprocess", "multiprocessing", "concurrent", "asyncio", "os"}
)
# These have frames of their own only before Python 3.12.
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")


def derive(*parts: object) -> int:
    """128 bits that depend on every part, and are the same on any machine."""
    return int.from_bytes(hashlib.sha256(ascii(parts).encode()).digest()[:16], "little")


class Source:
    def __init__(self, key: int) -> None:
        self.key = key
        self.counts: dict[str, int] = {}

    def draw(self, purpose: str) -> int:
        count = self.counts[purpose] = self.counts.get(purpose, 0) + 1
        return derive(self.key, purpose, count)


# None unless the launcher started this process.
process: Source | None = None
_local = threading.local()


def begin_process(key: int) -> None:
    global process
    process = _local.source = Source(key)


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
def using(key: int) -> Iterator[None]:
    """Serve this thread's requests from a new source."""
    outer = getattr(_local, "source", None)
    _local.source = Source(key)
    try:
        yield
    finally:
        _local.source = outer


def call_site() -> tuple[str, str]:
    """The module and function that asked. No path or line number, so a moved or edited script keeps its seeds."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in _GO_BETWEENS and frame.f_code.co_name not in _COMPREHENSIONS:
            # A spawned worker imports the script under this other name.
            return "__main__" if module == "__mp_main__" else module, frame.f_code.co_name
        frame = frame.f_back
    return "", ""


def draw(kind: str) -> int:
    """A key for a new generator, thread, task or process."""
    module, function = call_site()
    assert process is not None
    # A module's top level runs once, in whichever thread or task imports it first.
    importing = function == "<module>" and module != "__main__"
    return (process if importing else current()).draw(f"{kind} {module}:{function}")
