"""Begins and ends recordings: for a whole process under `samebits record`, and for a block of code."""

import atexit
import linecache
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from samebits._patching import Patcher, imports
from samebits.errors import SamebitsError
from samebits.formats.trace.frames import SUFFIX
from samebits.launcher import handover
from samebits.mode.settings import current_rank
from samebits.tools.record import current, hooks, places, state, written
from samebits.tools.record import plan as plans
from samebits.tools.record.plan import Plan
from samebits.tools.record.session import Session
from samebits.tools.record.snapshots import triggers
from samebits.tools.record.watch import arrays, clock, draws, files, native, order, rewriting, system_entropy, threads

_patch = Patcher("recorder", "end the trace of a process that skips its exit handlers")


def start() -> None:
    """Runs before the user's code in each Python process of a recorded command."""
    plan = Plan.load(os.environ[handover.RECORD])
    depth = int(os.environ.get(plans.DEPTH, "0"))
    os.environ[plans.DEPTH] = str(depth + 1)
    if plan.hide_hash_seed and not depth:
        os.environ.pop("PYTHONHASHSEED", None)
    hooks.session = Session(plan, depth, places.is_worker())
    _install()
    if plan.leftovers is not None:
        files.watch_leftovers(plan.leftovers)
    if plan.rewrite:
        rewriting.install()
    if plan.clock is not None and not hooks.session.helper:
        clock.replay = clock.Replay(plan.clock, depth, plan.shift_clock)
    _patch.wrap("multiprocessing.process", "BaseProcess._bootstrap", _work)
    imports.after_import("torch", lambda _: imports.after_own_imports(_begin_with_torch))
    _patch.wrap(os, "_exit", _exit)
    atexit.register(lambda: finish("crashed" if hasattr(sys, "last_value") else "finished"))


@cache
def _install() -> None:
    for watch in (draws, order, arrays, threads, clock, files, native, system_entropy):
        watch.install()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)


def _begin_with_torch() -> None:
    with state.unwatched():
        from samebits.tools.record.recording import Recorder
        from samebits.tools.record.watch import kernels, ops, training

        training.install(on_joining=_begin_observing)
        kernels.install()
        if hooks.intervenes("kernel", ""):
            from samebits.mode import stack
            from samebits.mode.settings import Settings

            stack.enter(Settings(warn_only=True), lasting=True, seed=False)
        if hooks.intervenes("benchmark", ""):
            from samebits.runtime.flags import guard_cudnn_benchmark

            guard_cudnn_benchmark(lambda: False)
        if hooks.session is not None and hooks.session.plan.vary == "batch":
            from samebits.tools.record.batch.script import Varying

            Varying(hooks.session.plan.path)
    if hooks.session is not None:
        current.recorder = Recorder(hooks.session, ops.Mode(), stop)
        _begin_observing()


def _begin_observing() -> None:
    """Take snapshots or replay one, if the plan says so and this process trains."""
    session = hooks.session
    if session is None or session.helper or current.observer is not None:
        return
    with state.unwatched():
        if session.plan.replay is not None:
            # By name, as `sitecustomize` starts the recorder: that layer is above this one.
            import_module("samebits.tools.replay.player").Player(session, stop).begin()
        elif session.plan.snapshots:
            from samebits.tools.record.snapshots.keeper import Keeper

            Keeper(session).begin()


def stop() -> None:
    finish("stopped")
    current.stopped = True
    raise SystemExit(0)


def _after_fork() -> None:
    session, recorder = hooks.session, current.recorder
    if session is None:
        return
    # Dropping the parent's recorder would free GPU memory, which a forked child must not touch.
    _inherited.append((recorder, current.observer))
    current.observer = None
    draws.after_fork()
    clock.replay = None
    hooks.session = Session(session.plan, session.depth + 1, helper=True)
    if recorder is not None:
        current.recorder = recorder.after_fork(hooks.session)


_inherited: list[object] = []


def _work(bootstrap: Callable[..., int], *args: Any, **kwargs: Any) -> int:
    status = 1
    try:
        status = bootstrap(*args, **kwargs)
        return status
    finally:
        finish("crashed" if status else "finished")


def _exit(original: Callable[[int], object], status: int) -> None:
    try:
        # Another thread may be cutting the training short.
        if current.recorder is None or current.recorder.in_main_thread():
            finish("crashed" if status else "finished")
    finally:
        original(status)


def finish(end: str) -> None:
    session, recorder = hooks.session, current.recorder
    if session is None:
        return
    rewriting.note_work()
    if current.observer is not None:
        current.observer.end(crashed=end == "crashed")
    hooks.session = current.recorder = None
    end, facts = (end, {}) if recorder is None else recorder.close(end)
    if clock.replay is not None:
        clock.replay.close()
    if recorder is not None and handover.RECORD in os.environ and not session.helper:
        # A file of settings may have no op, and an edit to it still changes the run.
        for module in list(sys.modules.values()):
            session.source(str(getattr(module, "__dict__", {}).get("__file__") or "<>"))
    if session.plan.files == "digest" and end == "finished":
        written.record(session)
    session.close(end, facts)


@contextmanager
def record(
    path: str | os.PathLike[str],
    *,
    level: str = "op",
    steps: str | range | None = None,
    snapshot: triggers.Given = None,
    max_snapshots: int | None = None,
) -> Iterator[None]:
    """Write a trace of the block, for `samebits.diff`. Every rank of a job may be given the same path.

    Args:
        path: The trace's folder. An earlier trace there is moved to a folder inside it.
        level: "op" records every op. "step" records only batches, losses, gradients and weights.
        steps: Record ops in these steps only, such as `range(10, 12)` or "10:12", and the rest at step level.
        snapshot: Save what some steps began with, for `samebits replay`: "nonfinite", "spike" or a step's number, or
            several, as in "nonfinite,spike,4000" or a list. Snapshots hold your weights and data.
        max_snapshots: How many each rank may save. By default three, or one for each item of `snapshot`.
    """
    first, last = plans.window(level, steps)
    snapshots, most = triggers.checked(snapshot, max_snapshots)
    if hooks.session is not None and handover.RECORD in os.environ:
        # The command's own recording covers the block, and the script must still run as written.
        print(f"samebits: the whole script is being recorded, so {os.fspath(path)} is not written.", file=sys.stderr)
        yield
        return
    with recording(Plan(os.fspath(path), first, last, snapshots=snapshots, most_snapshots=most)):
        yield


@contextmanager
def recording(plan: Plan) -> Iterator[None]:
    import torch.distributed as group

    # It imports the trace's reader, which the processes of a recorded command don't need.
    from samebits.tools.record.folder import claimed_by_rank, ranks_in_environment

    if hooks.session is not None:
        raise SamebitsError(f"A recording to {hooks.session.plan.path} is under way. End it before starting another.")
    rank, joined = current_rank(), group.is_available() and group.is_initialized()
    with claimed_by_rank(plan.path, rank, group.get_world_size() if joined else ranks_in_environment()) as folder:
        _install()
        draws.assume_seeded()
        linecache.checkcache()
        hooks.session = Session(plan._replace(path=folder), name=f"rank{rank}{SUFFIX}")
        end = "crashed"
        try:
            _begin_with_torch()
            hooks.session.begin()
            yield
            end = "finished"
        finally:
            finish(end)


def mark_step(*values: object) -> None:
    """End a step of the recording. From the first call on, optimizers no longer do. Outside one, it does nothing.

    Args:
        values: Tensors, modules or nests of them to digest as the step's results.
    """
    if current.recorder is not None or current.stopped:
        from samebits.tools.record.watch import training

        training.mark(values)
