"""Ops in other threads and in pools' workers, which must reach the trace before their results reach the script."""

import os
import sys
import threading
from collections.abc import Iterable
from functools import partial
from typing import Any

from samebits._patching import Function, Patcher
from samebits.launcher import handover
from samebits.runtime import watching
from samebits.tools.record import current, hooks, state, written

_patch = Patcher("recorder", "record ops in other threads and in workers")


def install() -> None:
    _patch.wrap(threading.Thread, "start", _start_thread)
    _patch.wrap("concurrent.futures.thread", "ThreadPoolExecutor.submit", _submit_here)
    _patch.wrap("concurrent.futures.process", "ProcessPoolExecutor.submit", _submit_away)
    _patch.wrap("multiprocessing.process", "BaseProcess.start", _start_process)
    _patch.wrap("multiprocessing.queues", "Queue.put", _sending)
    for name in ("send", "send_bytes"):
        _patch.wrap("multiprocessing.connection", f"Connection.{name}", _sending)
    for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
        _patch.wrap("multiprocessing.pool", f"Pool.{name}", _give_to_pool)


def _sending(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    # A pool kills its workers once it has their results.
    if current.recorder is not None and current.recorder.session.helper:
        current.recorder.hand_over()
        if current.recorder.session.plan.files == "digest" and not state.thread.loading:
            written.record(current.recorder.session)
    return original(*args, **kwargs)


def _start_thread(start: Function, thread: threading.Thread, /, *args: Any, **kwargs: Any) -> None:
    recorder = current.recorder
    if recorder is not None and recorder.with_ops and not state.thread.muted and thread.ident is None:
        run, loading = thread.run, state.thread.loading or watching.is_loaders_thread(thread)

        def watched() -> None:
            del thread.run
            state.thread.loading = int(loading)
            recorder.run_thread(run)

        thread.run = watched  # type: ignore[method-assign]
    start(thread, *args, **kwargs)


def _as_task(function: Function) -> Function:
    recorder = current.recorder
    if recorder is None or state.thread.muted or state.thread.loading:
        return function
    return partial(recorder.run_task, function)


def _submit_here(submit: Function, executor: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return submit(executor, _as_task(function), *args, **kwargs)


def _submit_away(submit: Function, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    future = submit(executor, *args, **kwargs)
    _require_recorded((executor._processes or {}).values())
    return future


def _give_to_pool(give: Function, pool: Any, /, func: Function, *args: Any, **kwargs: Any) -> Any:
    if isinstance(pool, sys.modules["multiprocessing.pool"].ThreadPool):
        return give(pool, _as_task(func), *args, **kwargs)
    _require_recorded(pool._pool)
    return give(pool, func, *args, **kwargs)


def _start_process(start: Function, process: Any) -> None:
    start(process)
    if hooks.session is not None:
        if process._popen.method == "fork":
            hooks.session.forked.add(process.pid)
        _require_recorded([process])


def _require_recorded(processes: Iterable[Any]) -> None:
    """A block's recording reaches only the processes that are forked inside it."""
    session = hooks.session
    if session is None or handover.RECORD in os.environ or state.thread.loading:
        return
    if any(process.pid not in session.forked for process in list(processes)):
        hooks.note("unrecorded", hooks.users_line(), most=1)
