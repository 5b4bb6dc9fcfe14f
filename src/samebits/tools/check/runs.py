"""One recorded run of the script, under given conditions, in a sandbox."""

import json
import os
import shutil
import signal
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from samebits.formats.results.evidence import Evidence
from samebits.formats.trace.caches import is_cache
from samebits.formats.trace.reading import Trace
from samebits.formats.trace.redacting import Arguments
from samebits.formats.variables import THREAD_VARIABLES
from samebits.launcher import plan as launch_plan
from samebits.launcher.command import Command
from samebits.mode import environment
from samebits.tools._sandbox.running import Sandbox
from samebits.tools.record.plan import Plan
from samebits.tools.record.session import EVIDENCE

_LOG_BYTES, _LOG_LINES = 16384, 30


class Condition(NamedTuple):
    """What sets one run apart from the script as written."""

    # None leaves it to the environment.
    hash_seed: int | None = None
    # Whether the script and the processes that it spawns get that seed too.
    pass_on_hash_seed: bool = False
    threads: int | None = None
    # Those that make the machine act as another.
    variables: Mapping[str, str] | None = None
    # "listing", "workers" or "batch".
    vary: str | None = None
    # The options of `samebits run`, for a run under it.
    launcher: dict[str, Any] | None = None
    # Files of an earlier run to start from.
    on_top_of: Mapping[str, Path | None] | None = None


@dataclass(eq=False)
class Run:
    condition: Condition
    trace: Trace
    status: int
    log: Path
    # Where the bytes of each file that it wrote are kept, while this object lives; None for a file that it removed.
    written: dict[str, Path | None]
    arguments: Arguments
    evidence: Evidence

    @property
    def failure(self) -> str | None:
        if self.status < 0:
            return f"was ended by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"exited with status {self.status}" if self.status else None

    @cached_property
    def results(self) -> dict[str, Path]:
        return {path: stored for path, stored in self.written.items() if stored is not None and not is_cache(path)}

    @cached_property
    def ends_of_steps(self) -> str | None:
        """A file that lets a later run stop once it differs from this one. None for ranks, which must end together."""
        if len(self.trace.ordered) != 1 or self.trace.ordered[0].helper:
            return None
        last = {event.step: event for event in self.trace.ordered[0]}
        ends = {s: int.from_bytes(e.digests[-8:], "little") for s, e in last.items() if e.form.kind == "weights"}
        (path := self.trace.path / "steps.json").write_text(json.dumps(ends))
        return str(path)


def _take_evidence(folder: Path) -> Iterator[dict[str, Any]]:
    """Read and delete each process's evidence. It holds the tokens that the run drew, which may be secrets."""
    for file in folder.glob(f"*{EVIDENCE}"):
        # A process may have been killed as it wrote.
        with suppress(ValueError):
            yield json.loads(file.read_bytes())
        file.unlink()


def tail(path: Path, size: int) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - size, 0))
        return file.read().decode(errors="replace")


def last_output(log: Path) -> str:
    logs = filter(Path.exists, (log, log.with_suffix(".err")))
    return "\n".join(line for path in logs for line in tail(path, _LOG_BYTES).splitlines()[-_LOG_LINES:])


class Runner:
    def __init__(
        self,
        command: Command,
        sandbox: Sandbox,
        folder: Path,
        keep: bool,
        announce: Callable[[str], None],
        to_the_end: bool = False,
    ):
        """With `to_the_end`, a run goes on after it has parted from another, since a real change may come later."""
        self.to_the_end = to_the_end
        self.command, self.sandbox, self.folder, self.keep, self.announce = command, sandbox, folder, keep, announce
        self.count = 0
        # The output of the run under way.
        self.log: Path | None = None
        self._arguments = Arguments(command.argv[1:])

    def run(self, purpose: str, condition: Condition, plan: Plan) -> Run:
        self.count += 1
        self.announce(f"Run {self.count}: {purpose}")
        folder = self.folder / f"run{self.count}"
        folder.mkdir()
        environ, hidden = self._environ(condition)
        plan = plan._replace(path=str(folder), vary=condition.vary, hide_hash_seed=hidden, files="evidence")
        if condition.on_top_of:
            (listing := folder / "leftovers.json").write_text(json.dumps(list(condition.on_top_of)))
            plan = plan._replace(leftovers=str(listing))
        self.log, store, own = folder / "output.log", folder / "files", Evidence()
        try:
            done = self.sandbox.run(
                self.command.argv, plan.environ(environ), self.log, store, condition.on_top_of or {}
            )
        finally:
            # The run lasts longer than its Python processes.
            evidence = Evidence.load([own.dump(), *_take_evidence(folder)])
        run = Run(condition, Trace(folder), done.status, self.log, done.written, self._arguments, evidence)
        self.log = None
        if not self.keep:
            weakref.finalize(run, shutil.rmtree, store, ignore_errors=True)
        return run

    def _environ(self, condition: Condition) -> tuple[dict[str, str], bool]:
        """The run's environment, and whether its hash seed is to be hidden from the script."""
        environ, hidden = dict(os.environ), False
        if condition.launcher is not None:
            environ = launch_plan.make(self.command, condition.launcher, None).environ
        elif condition.hash_seed is not None:
            is_random = environment.parse_hash_seed(environ.get("PYTHONHASHSEED")) is None
            hidden = is_random and not condition.pass_on_hash_seed
            environ["PYTHONHASHSEED"] = str(condition.hash_seed)
        if condition.threads is not None and "threads" not in (condition.launcher or {}):
            # Or MKL lowers the count to that of the cores.
            environ |= dict.fromkeys(THREAD_VARIABLES, str(condition.threads)) | {"MKL_DYNAMIC": "FALSE"}
        return environ | dict(condition.variables or {}), hidden
