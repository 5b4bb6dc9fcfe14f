"""One recorded run of the script, under given conditions."""

import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from samebits.compare.text import printable
from samebits.mode import environment
from samebits.mode.launch import plan as launch_plan
from samebits.mode.launch.command import Command
from samebits.recorder.folder import prepare_folder
from samebits.recorder.plan import Plan
from samebits.sandbox import processes
from samebits.trace.reading import Trace

_LOG_BYTES, _LOG_LINES = 16384, 30


class Condition(NamedTuple):
    """What sets one run apart from the script as written."""

    # None leaves it to the environment.
    hash_seed: int | None = None
    # Whether the script and the processes that it spawns get that seed too.
    pass_on_hash_seed: bool = False
    threads: int | None = None
    # "listing" or "workers".
    vary: str | None = None
    # The options of `samebits run`, for a run under it.
    launcher: dict[str, Any] | None = None


class Run(NamedTuple):
    condition: Condition
    trace: Trace
    status: int
    log: Path

    @property
    def failure(self) -> str | None:
        if self.status < 0:
            return f"was ended by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"exited with status {self.status}" if self.status else None

    def last_output(self) -> str:
        return _end_of(self.log)


def _end_of(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _LOG_BYTES, 0))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-_LOG_LINES:])


class Runner:
    def __init__(self, command: Command, folder: Path, announce: Callable[[str], None]) -> None:
        self.command, self.folder, self.announce = command, folder, announce
        self.count = 0
        self._began = self._file_time()

    def _file_time(self) -> float:
        """Files are stamped by a coarser clock than `time.time`."""
        time.sleep(0.02)
        (self.folder / "clock").write_bytes(b"")
        return (self.folder / "clock").stat().st_mtime

    def run(self, purpose: str, condition: Condition, plan: Plan) -> Run:
        self.count += 1
        self.announce(f"Run {self.count}: {purpose}")
        folder = self.folder / f"run{self.count}"
        environ = dict(os.environ)
        hidden = False
        if condition.launcher is not None:
            environ = launch_plan.make(self.command, condition.launcher, None).environ
        elif condition.hash_seed is not None:
            hidden = (
                environment.parse_hash_seed(environ.get("PYTHONHASHSEED")) is None and not condition.pass_on_hash_seed
            )
            environ["PYTHONHASHSEED"] = str(condition.hash_seed)
        if condition.threads is not None and "threads" not in (condition.launcher or {}):
            # Or MKL lowers the count to that of the cores.
            environ |= dict.fromkeys(environment.THREAD_VARIABLES, str(condition.threads)) | {"MKL_DYNAMIC": "FALSE"}
        plan = plan._replace(
            path=prepare_folder(folder),
            vary=condition.vary,
            hide_hash_seed=hidden,
            leftovers=(self._began, self._file_time()) if self.count > 1 else None,
        )
        log = folder / "output.log"
        try:
            status = processes.run(self.command.argv, plan.environ(environ), log)
        except KeyboardInterrupt:
            # It may say why the script seemed stuck.
            if log.exists() and (output := _end_of(log)):
                print(printable(f"The output of run {self.count} ends:\n{output}"), file=sys.stderr)
            raise
        return Run(condition, Trace(folder), status, log)
