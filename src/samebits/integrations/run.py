"""What the callbacks share about one training run: the mode, the report and the trace."""

import atexit
import os
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from samebits.errors import SamebitsError, SettingError
from samebits.mode import stack
from samebits.mode.reporting import Reporter
from samebits.mode.settings import Settings
from samebits.tools.record import hooks, plan, start, state
from samebits.tools.record.snapshots import triggers

Folder = str | os.PathLike[str]

_open: ExitStack | None = None
_catching_up = ExitStack()


def checked_folder(run_dir: Folder | None, digests: bool) -> str | None:
    if digests not in (True, False):
        raise TypeError(f"digests must be True or False, not {digests!r}.")
    return Settings(run_dir=run_dir).checked().run_dir  # type: ignore[arg-type]


class Tracing(NamedTuple):
    digests: bool
    snapshots: tuple[str | int, ...]
    most_snapshots: int


def checked_tracing(digests: bool, snapshot: triggers.Given, max_snapshots: int | None) -> Tracing:
    tracing = Tracing(digests, *triggers.checked(snapshot, max_snapshots))
    if tracing.snapshots and not digests:
        raise SettingError("A snapshot is part of the trace, which digests=False turns off. Give only one of them.")
    return tracing


def enter_mode(seed: int, across: str | None, reseed: bool = False) -> None:
    """As `set_seed`, which may have been called already."""
    outer = stack.settings() or Settings()
    given = Settings(seed, True, outer.warn_only, outer.fill_memory, across=across)
    stack.enter(given.checked(), lasting=True, seed=reseed)


def begin(folder: Folder, tracing: Tracing, resumed_at: int | None) -> None:
    """Start the report and the trace. A resumed run gets a folder of its own, and leaves the earlier run's alone."""
    global _open
    end(failed=True)
    if "://" in os.fspath(folder):
        raise SettingError(f"Can't write the report in {os.fspath(folder)!r}. Give the callback a local run_dir.")
    path = Path(folder) if resumed_at is None else Path(folder) / f"from-step-{resumed_at}"
    with ExitStack() as opened:
        settings = stack.settings() or Settings()
        opened.callback(Reporter(settings._replace(run_dir=str(path))).close)
        # A recording that is under way covers the run already.
        if tracing.digests and hooks.session is None:
            wanted = plan.Plan(str(path), *plan.window("step", None), files=None)
            wanted = wanted._replace(snapshots=tracing.snapshots, most_snapshots=tracing.most_snapshots)
            opened.enter_context(start.recording(wanted))
            if resumed_at is not None:
                # Until its first step, a resumed run loads other batches than the unbroken one did.
                state.thread.loading += 1
                _catching_up.callback(setattr, state.thread, "loading", state.thread.loading - 1)
                opened.callback(_catching_up.close)
        _open = opened.pop_all()
    if resumed_at is not None:
        # The framework loaded these before, or out of the recorder's sight. `diff` aligns the runs by these notes.
        for part in ("model", "optimizer", "scheduler"):
            hooks.note("load_state_dict", hooks.users_line(), part)


def begin_step() -> None:
    _catching_up.close()


def end(failed: bool = False) -> None:
    global _open
    opened, _open = _open, None
    if opened is not None and failed:
        error = SamebitsError("The run did not reach its end.")
        opened.__exit__(type(error), error, None)
    elif opened is not None:
        opened.close()


# transformers' Trainer tells its callbacks of no exception.
atexit.register(end, failed=True)
