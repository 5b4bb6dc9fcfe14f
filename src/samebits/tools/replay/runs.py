"""Starts the script with the recorded settings, in a sandbox, and gathers its ranks' answers."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from samebits.errors import SamebitsError
from samebits.formats.snapshot import Snapshot
from samebits.formats.trace.reading import Stream, Trace
from samebits.formats.variables import THREAD_VARIABLES
from samebits.launcher import like
from samebits.launcher import plan as launch_plan
from samebits.launcher.command import Command
from samebits.tools._sandbox import files, processes
from samebits.tools._sandbox.running import Sandbox
from samebits.tools.record.plan import Plan
from samebits.tools.replay.finding import Recorded
from samebits.tools.replay.messages import Answer, Attempt, Request

_LOG_BYTES, _LOG_LINES = 16384, 20
_INSTRUCTION_SET = "ATEN_CPU_CAPABILITY"


@dataclass
class Run:
    # By rank.
    attempts: dict[int, list[Attempt]]
    streams: dict[int, Stream]

    def attempt(self, at: int) -> dict[int, Attempt] | None:
        """None unless every rank got that far."""
        if any(at >= len(each) for each in self.attempts.values()):
            return None
        return {rank: each[at] for rank, each in self.attempts.items()}


def environment_for(command: Command, snapshot: Snapshot) -> dict[str, str]:
    """Across hardware, the threads and the instruction set stay this machine's."""
    environ = dict(os.environ)
    if (launcher := snapshot.launcher) is not None:
        options = msgspec.structs.asdict(launcher)
        options["tuning"] = launcher.tuning if os.path.isfile(launcher.tuning or "") else None
        packages = options.pop("packages")
        environ = launch_plan.make(command, options, None, packages).environ
    earlier: Any = {"at_start": {"environment": snapshot.variables}, "hash_seed": snapshot.hash_seed}
    taken = like.variables(earlier, environ)
    if snapshot.across == "hardware":
        own = (*THREAD_VARIABLES, _INSTRUCTION_SET)
        taken = {name: value for name, value in taken.items() if name not in own}
        taken |= {name: environ[name] for name in own if name in environ}
    return taken


class Runner:
    def __init__(self, command: Command, recorded: dict[int, Recorded], sandbox: Sandbox, folder: Path) -> None:
        self._command, self._recorded, self._sandbox, self._folder = command, recorded, sandbox, folder
        self._first = next(iter(recorded.values()))
        self._environ = environment_for(command, self._first.snapshot)
        self.count = 0

    def take_instruction_set(self, run: Run) -> bool:
        """Use the recorded one from now on, if this CPU has a higher one. Only a run can tell."""
        streams = next(iter(run.streams.values()), self._first.stream), self._first.stream
        native, wanted = (str(stream.environment.get("cpu_instruction_set")) for stream in streams)
        if lower := self._first.snapshot.across != "hardware" and like.can_lower(native, wanted):
            self._environ[_INSTRUCTION_SET] = wanted.lower()
        return lower

    def run(self, with_ops: bool = False, eager: bool = False, **options: Any) -> Run:
        """`options` are the fields of a `Request`. With `with_ops` the run's own trace holds every op."""
        self.count += 1
        (folder := self._folder / f"run{self.count}").mkdir()
        paths = {rank: os.path.abspath(each.path) for rank, each in self._recorded.items()}
        request = Request(paths, str(folder), **options)
        plan = Plan(
            str(folder), 0, None if with_ops else 0, files=None, replay=msgspec.to_builtins(request, str_keys=True)
        )
        environ = plan.environ(self._environ | ({"TORCHDYNAMO_DISABLE": "1"} if eager else {}))
        log = folder / "output.log" if request.stop is None else None
        with processes.handling(self._pass_on) if log is None else processes.interruptible():
            status = self._sandbox.run(self._command.argv, environ, log, folder / "files", {}).status
        files.remove_tree(str(folder / "files"))
        written = {rank: path for rank in paths if (path := request.answer_of(rank)).exists()}
        answers = {rank: msgspec.json.decode(path.read_bytes(), type=Answer) for rank, path in written.items()}
        if error := next((each.error for each in answers.values() if each.error), None):
            raise SamebitsError(error)
        if log is not None and (missing := [rank for rank in paths if rank not in answers]):
            raise SamebitsError(self._no_step(missing, status, log))
        trained = (each for each in Trace(folder).ordered if not each.helper)
        streams = {each.rank: each for each in sorted(trained, key=lambda each: each.events)}
        return Run({rank: each.attempts for rank, each in answers.items()}, streams)

    def _pass_on(self, number: int, _: object) -> None:
        # The terminal sends Ctrl-C to the debugger too.
        if number != signal.SIGINT:
            self._sandbox.send_signal(number)

    def _no_step(self, missing: list[int], status: int, log: Path) -> str:
        ended = (
            f"was ended by signal {-status}" if status < 0 else f"exited with status {status}" if status else "ended"
        )
        where = f" on rank {missing[0]} of {self._first.snapshot.ranks}" if self._first.snapshot.ranks > 1 else ""
        lines = []
        for path in filter(Path.exists, (log, log.with_suffix(".err"))):
            with path.open("rb") as file:
                file.seek(max(path.stat().st_size - _LOG_BYTES, 0))
                lines += file.read().decode(errors="replace").splitlines()[-_LOG_LINES:]
        return "\n  ".join(
            [
                f"The script {ended} before it had run the snapshot's step{where}. Give the command that was recorded. "
                "If the script resumes from a checkpoint, it must have a step left to run.",
                *lines,
            ]
        )
