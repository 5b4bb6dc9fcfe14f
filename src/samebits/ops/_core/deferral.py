"""Compiles the kernels of one op side by side. Its launches are put off from the first that needs compiling."""

import _thread
import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple, ParamSpec, TypeVar

from samebits.runtime.dispatch import active_modes

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Deferred(NamedTuple):
    variant: Hashable
    compile: Callable[[], object] | None  # into the cache on disk
    launch: Callable[[], None]


class _Thread(threading.local):
    queue: list[Deferred] | None = None  # None outside `side_by_side`


thread = _Thread()


def side_by_side(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """The function must call `catch_up` before any op of PyTorch's that depends on a launch."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        # A dispatch mode, such as the recorder, may read any tensor at any op, and launch kernels of its own.
        if thread.queue is not None or active_modes():
            return function(*args, **kwargs)
        thread.queue = []
        try:
            result = function(*args, **kwargs)
            if thread.queue:
                catch_up()
        finally:
            thread.queue = None
        return result

    return call


def catch_up() -> None:
    """Compile and make the launches that were put off."""
    if not (queue := thread.queue):
        return
    thread.queue = None
    jobs = {each.variant: each.compile for each in queue if each.compile is not None}
    for done in [_start(job) for job in jobs.values()] if len(jobs) > 1 else ():
        done.wait()
    for each in queue:
        each.launch()
    thread.queue = []


def _start(job: Callable[[], object]) -> threading.Event:
    done = threading.Event()

    def work() -> None:
        # The launch compiles again, and raises in the user's thread.
        with contextlib.suppress(BaseException):
            job()
        done.set()

    # A `Thread` would take a key from the launcher's streams, and so move the keys of the user's with a cold cache.
    try:
        _thread.start_new_thread(work, ())
    except RuntimeError:  # at the limit of threads, or while Python exits
        done.set()
    return done
