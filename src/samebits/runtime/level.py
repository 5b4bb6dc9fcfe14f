"""The level in force, which decides whether a call reaches our kernels.

Plain globals: thread-locals and context variables are unset on autograd's threads.
"""

import sys
from collections.abc import Callable
from enum import IntEnum
from types import ModuleType


class Level(IntEnum):
    """What the bits don't depend on. Each level includes those below it, and only OFF is false."""

    OFF = 0
    RUNS = 1
    BATCHES = 2
    HARDWARE = 3


current = Level.OFF


def across() -> str | None:
    """The level in force as `across=` names it, or None outside the mode."""
    return current.name.lower() if current else None


# PyTorch's CPU kernels mostly repeat and beat our references, so only tests send CPU calls to every override.
all_on_cpu = False

# Called after any of these is assigned to. The native launcher keeps a copy, which it reads without the GIL.
watchers: list[Callable[[], None]] = []


class _Watched(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        for watcher in watchers:
            watcher()


sys.modules[__name__].__class__ = _Watched
