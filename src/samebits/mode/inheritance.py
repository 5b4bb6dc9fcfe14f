"""Hands a level above "runs" on to the processes that `multiprocessing` spawns. A forked one has it already."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

from samebits._patching import Patcher, imports
from samebits.mode.settings import Settings

# The settings of the scope that this process has only from its parent, and which has seeded nothing.
unseeded: Settings | None = None


@functools.cache
def install(in_force: Callable[[], Settings | None]) -> None:
    def start(original: Callable[..., None], process: Any, /, *args: Any, **kwargs: Any) -> None:
        settings = in_force()
        if settings is not None and settings.deterministic:
            process._samebits_mode = _Inherited(settings)
        original(process, *args, **kwargs)

    patch = Patcher("mode", "start child processes and loader workers at their parent's level")
    patch.wrap("multiprocessing.process", "BaseProcess.start", start)


class _Inherited:
    """Takes effect when the child unpickles its process object, which is before its target runs."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def __reduce__(self) -> tuple[Any, ...]:
        return _enter_with_torch, (self.settings,)


def _enter_with_torch(parents: Settings) -> None:
    imports.after_import("torch", lambda _: imports.after_own_imports(functools.partial(_enter, parents)))


def _enter(parents: Settings) -> None:
    global unseeded
    # By name, since a worker that never imports torch must not pay for it.
    stack = import_module("samebits.mode.stack")
    # The launcher, or the top of the script, may have entered the mode here already.
    own = stack.settings()
    if own is None and parents.across == "runs":
        return
    if own is None or own.across != parents.across:
        base = own or parents
        kept = Settings(base.seed, True, base.warn_only, base.fill_memory, across=parents.across)
        stack.enter(kept, lasting=True, seed=False)
        unseeded = kept if own is None else None
