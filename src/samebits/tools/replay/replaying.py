"""`samebits replay`. One run serves if it is the recorded step. If not, more runs find out why."""

import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from samebits.launcher.command import Command
from samebits.tools._sandbox import files, processes, running
from samebits.tools._text import counted, listed
from samebits.tools.replay import finding, judging
from samebits.tools.replay.finding import Recorded
from samebits.tools.replay.messages import Attempt
from samebits.tools.replay.result import Result
from samebits.tools.replay.runs import Run, Runner


def replay(trace: Path, step: int | None, command: Command, show: Callable[[Result], object], debug: bool) -> Result:
    """`show` gets the result before the debugger starts."""
    recorded, others = finding.find(trace, step)
    folder = tempfile.mkdtemp(prefix="samebits-")
    try:
        with processes.interruptible(), running.Sandbox(folder) as sandbox:
            for sentence in sandbox.unprotected:
                print(f"samebits: {sentence}", file=sys.stderr)
            work = _Replay(recorded, Runner(command, recorded, sandbox, Path(folder)))
            result = work.result()
            if others and step is None:
                result.notes.append(f"The trace also has step {listed(map(str, others))}, for --step.")
            show(result)
            if debug:
                work.debug(result)
            return result
    finally:
        files.remove_tree(folder)


class _Replay:
    def __init__(self, recorded: dict[int, Recorded], runner: Runner) -> None:
        self._recorded, self._runner = recorded, runner
        self._first = next(iter(recorded.values()))
        # Those of the run that is looked at op by op.
        self._options: dict[str, Any] = {"watch": True}

    def _is_same(self, run: Run, attempt: int) -> bool:
        return judging.is_recorded_step(self._recorded, run.attempt(attempt))

    def result(self) -> Result:
        runner = self._runner
        watched = runner.run(**self._options)
        if not self._is_same(watched, 0) and runner.take_instruction_set(watched):
            watched = runner.run(**self._options)
        if self._is_same(watched, 0):
            return self._explained(watched, watched, 0)
        # As the step was recorded, since looking at each op can change the path that PyTorch takes.
        with_ops = self._first.stream.has_ops(self._first.snapshot.step)
        plain = runner.run(with_ops, attempts=2)
        if self._is_same(plain, 0):
            return self._explained(plain, watched, 0)
        if self._is_same(plain, 1):
            # The script's first step is unlike its later ones.
            self._options["attempts"] = 2
            return self._explained(plain, runner.run(**self._options), 1)
        return self._different(watched, plain, runner.run(with_ops, attempts=2, force=True))

    def _begun(self, verdict: str, summary: str) -> Result:
        snapshot = self._first.snapshot
        return Result(verdict, snapshot.step, snapshot.reason, summary, snapshot.ranks)

    def _explained(self, proof: Run, watched: Run, at: int) -> Result:
        """`proof` had the recorded digests in attempt `at`."""
        snapshot, proven = self._first.snapshot, proof.attempt(at) or {}
        compiled = any(note.kind == "compiled" for stream in watched.streams.values() for note in stream.notes)
        if compiled:
            self._options["eager"] = True
            watched = self._runner.run(**self._options)
        count = sum(len(each.gradients) for each in proven.values())
        parts = ["its loss", *["the model's output"] * any(each.outputs for each in proven.values())]
        parts += [counted(count, "gradient")] * bool(count)
        what = f"{', '.join(parts[:-1])} and {parts[-1]} have" if parts[1:] else f"{parts[0]} has"
        ranks = f", on {counted(len(proven), 'rank')}" * (snapshot.ranks > 1)
        summary = f"Step {snapshot.step} is replayed: {what} the recorded digests{ranks}."
        result = self._begun("identical", summary)
        losses = [each.loss for each in proven.values()]
        usual = [each.snapshot.usual_loss for each in self._recorded.values()]
        result.loss, result.usual_loss = _mean(losses), _mean(usual)
        result.same_update = judging.same_update(self._recorded, proof, at)
        finite = all(each.weights_finite for each in proven.values())
        if result.same_update is False and not finite:
            # The trace's digests count a NaN's bits, on which devices don't agree.
            result.same_update = None
        self._take_findings(result, watched.attempt(at) or {})
        if not self._is_same(watched, at):
            how = "without torch.compile" if compiled else "op by op"
            result.notes.append(f"Ops, modules and rows were found in another run, {how}, which has other bits.")
        if not any(each.has_numbers for each in proven.values()):
            result.notes.append(
                "None of these holds a finite value, so their digests prove less than usual. The weights, batches and "
                "generators are the recorded ones."
            )
        if result.loss is None:
            # One NaN looks like another, so a change on the way to the loss need not show.
            unlike = [suspect.text for each in proven.values() for suspect in each.suspects if suspect.at]
            unlike += [f"{file} has been edited" for file in judging.edited(self._recorded, proof)]
            if unlike:
                result.notes.append(f"A loss that is not finite can hide a difference, and {listed(unlike)}.")
        if scale := next((each.overflow for each in proven.values() if each.overflow), None):
            result.notes.append(
                f"The gradients overflow at a scale of {scale:g}. That is routine: the scaler skips it."
            )
        if result.same_update is False:
            result.notes.append("The optimizer then leaves other weights than it did in the recording.")
        if result.origin is not None and result.origin[1].source in ("weight", "buffer", "optimizer") and snapshot.step:
            result.notes.append(
                "It is from before this step, perhaps from the last one's optimizer. To see that one op by op, record "
                f"again with --snapshot {snapshot.step - 1}."
            )
        return result

    def _take_findings(self, result: Result, attempts: dict[int, Attempt]) -> None:
        found = [(rank, each.origin, each.reached) for rank, each in attempts.items() if each.origin is not None]
        if found:
            # The other ranks only received it.
            rank, origin, result.reached = min(
                found, key=lambda x: (x[1].source == "unseen", x[2] != "loss", x[1].number)
            )
            result.origin = rank, origin
        result.rows = [(rank, row) for rank, each in attempts.items() for row in each.rows]
        result.several_batches = len(self._first.snapshot.losses) > 1
        seen: set[tuple[str, float]] = set()
        for rank, module in ((rank, module) for rank, each in attempts.items() for module in each.modules):
            # Ranks share their gradients.
            if (module.module, module.ratio) not in seen and result.origin is None:
                seen.add((module.module, module.ratio))
                result.modules.append((rank, module))

    def _different(self, watched: Run, plain: Run, forced: Run) -> Result:
        snapshot = self._first.snapshot
        result = self._begun("different", f"This is not step {snapshot.step} as it was recorded. These differ:")
        for rank, attempt in (plain.attempt(0) or {}).items():
            where = f" on rank {rank}" * (snapshot.ranks > 1)
            result.differences += [each + where for each in judging.differences(self._recorded[rank].snapshot, attempt)]
        result.cause = judging.cause(self._recorded, plain, forced)
        origin = next((each.origin for each in (watched.attempt(0) or {}).values() if each.origin), None)
        if origin is not None and origin.at is not None:
            result.notes.append(
                f"The replay has a value that is not finite, from {origin.op} at {origin.at.file}:{origin.at.line}. "
                "That need not be where the recorded step's began."
            )
        elif origin is None and snapshot.reason == "nonfinite":
            result.notes.append("The recorded step was not finite, and the replay is.")
        return result

    def debug(self, result: Result) -> None:
        """At the op that was named, or else once the gradients are known."""
        rank, origin = result.origin or (next(iter(self._recorded)), None)
        self._runner.run(**self._options, stop=(rank, origin.number if origin is not None and origin.op else None))


def _mean(values: list[float | None]) -> float | None:
    numbers = [value for value in values if value is not None and abs(value) < float("inf")]
    return statistics.fmean(numbers) if numbers and len(numbers) == len(values) else None
