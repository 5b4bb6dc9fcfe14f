"""The course of a check: the runs as written, the runs with one condition changed, and the verdict."""

import os
import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from samebits.compare import environments, traces
from samebits.compare.conclusion import conclude
from samebits.compare.explain import clues_of
from samebits.compare.result import DiffResult
from samebits.compare.suspect import Suspect
from samebits.compare.text import counted, short_path
from samebits.compare.traces import Comparison
from samebits.diagnosis.experiments import MOST_OPS, Experiments, Finding
from samebits.diagnosis.runs import Condition, Run, Runner
from samebits.mode import environment
from samebits.recorder.plan import Plan

CONDITIONS = ("threads", "workers", "listing", "hashseed")
_NEVER_VARIED = ("hardware", "versions")


class Options(NamedTuple):
    runs: int
    vary: tuple[str, ...]
    reproducible: bool
    # None records ops until there are many, and then only steps.
    level: str | None
    stop_after: int | None


class Answer(NamedTuple):
    result: DiffResult
    comparison: Comparison | None = None


class Check:
    def __init__(self, runner: Runner, options: Options) -> None:
        self.runner, self.options = runner, options
        self.plan = Plan(
            "",
            last=0 if options.level == "step" else None,
            most_ops=None if options.level else MOST_OPS,
            stop_after=options.stop_after,
        )
        self.fixed_hash_seed = environment.parse_hash_seed(os.environ.get("PYTHONHASHSEED"))
        self.notes: list[str] = []
        self.varied: list[str] = []

    def answer(self) -> Answer:
        first = self.runner.run("as written", self._as_written(), self.plan)
        if first.failure:
            return self._failed(first)
        if not any(stream.forms for stream in first.trace.streams):
            note = "Check that it runs PyTorch in Python, and that no option such as -I hides PYTHONPATH from it."
            return Answer(DiffResult(verdict="inconclusive", summary="no PyTorch op was seen", notes=(note,)))
        for runs, (what, condition, plan) in enumerate(self._later_runs(first), 2):
            run = self.runner.run(f"with other {what}" if what in CONDITIONS else what, condition, plan)
            self._note_leftovers(run)
            if run.failure and plan.pins:
                self.notes.append("Without that file the script failed, so what wrote it was not compared.")
                continue
            if run.failure:
                return self._failed(run, what)
            found = traces.compare(first.trace, run.trace)
            found.compared = replace(found.compared, runs=runs)
            if found.difference is not None:
                return self._explain(first, run, what, plan, found)
            if found.doubt is not None:
                return Answer(replace(conclude(found), error=run.last_output()), found)
            if what in CONDITIONS:
                self._note_variation(what, first, run)
            else:
                as_written = found
        as_written.compared = found.compared
        return Answer(self._identical(as_written), as_written)

    def _as_written(self) -> Condition:
        hash_seed = _new_hash_seed() if self.fixed_hash_seed is None else None
        return Condition(hash_seed, launcher={} if self.options.reproducible else None)

    def _later_runs(self, first: Run) -> Iterator[tuple[str, Condition, Plan]]:
        for _ in range(self.options.runs - 1):
            yield "as written", self._as_written(), self.plan
        # A cache would hide a fault in the code that fills it.
        plan = self.plan._replace(pins=(("leftover", "", 0),))
        if self.notes:
            yield "without the first run's files", self._as_written(), plan
        for what in self.options.vary:
            if what == "threads":
                count = environments.of_trace(first.trace).get("threads")
                yield what, first.condition._replace(threads=2 if count == 1 else 1), self.plan
            elif what == "hashseed":
                yield what, first.condition._replace(hash_seed=_new_hash_seed()), self.plan
            else:
                yield what, first.condition._replace(vary=what), self.plan

    def _note_leftovers(self, run: Run) -> None:
        read = [note for note in run.trace.notes if note.kind == "leftover"]
        if read and not self.notes:
            where = f" at {short_path(read[0].site.file)}:{read[0].site.line}" if read[0].site else ""
            self.notes.append(f"A later run read {short_path(read[0].subject)}{where}, which an earlier run wrote.")

    def _note_variation(self, what: str, first: Run, run: Run) -> None:
        """A condition counts as varied only if the change reached the script."""
        seen = {note.kind for note in run.trace.notes}
        threads = {environments.of_trace(each.trace).get("threads") for each in (first, run)}
        if what in ("listing", "hashseed") and self.options.reproducible:
            self.notes.append(f"`samebits run` fixes the {what}, so it can't vary.")
        elif what == "threads" and len(threads) == 1:
            self.notes.append("The script sets its own thread count, so that can't vary.")
        elif what == "workers" and "loader" not in seen:
            self.notes.append("The script made no DataLoader, so there were no workers to vary.")
        elif what == "listing" and "listing" not in seen:
            self.notes.append("The script listed no folder from Python, so there was no listing to vary.")
        else:
            self.varied.append(what)

    def _identical(self, found: Comparison) -> DiffResult:
        if self.fixed_hash_seed is None and not self.options.reproducible and "hashseed" not in self.varied:
            self.varied.append("hashseed")
        result = conclude(found)
        left = [what for what in CONDITIONS if what not in self.varied]
        return replace(
            result, notes=(*result.notes, *self.notes), varied=tuple(self.varied), not_varied=(*left, *_NEVER_VARIED)
        )

    def _failed(self, run: Run, what: str = "") -> Answer:
        changed = f", with other {what}," if what in CONDITIONS else ""
        summary = f"run {self.runner.count}{changed} {run.failure}"
        return Answer(
            DiffResult(verdict="inconclusive", summary=summary, error=run.last_output(), notes=tuple(self.notes))
        )

    def _explain(self, first: Run, run: Run, what: str, plan: Plan, found: Comparison) -> Answer:
        matched_once = what == "as written" and found.compared.runs > 2
        experiments = Experiments(self.runner, (first.condition, run.condition), plan, found, matched_once)
        experiments.narrow()
        finding = self._blame_condition(what, run, experiments) or experiments.find_cause()
        finding.comparison.compared = replace(finding.comparison.compared, runs=found.compared.runs)
        result = conclude(finding.comparison, finding.suspect)
        cause = None
        if result.cause is not None and finding.suspect is not None:
            evidence = tuple(finding.evidence)
            cause = replace(result.cause, confirmed=finding.confirmed, evidence=evidence, reproducer=finding.reproducer)
        leftover = cause is not None and cause.kind == "leftover_file"
        rerun = None if self.options.reproducible or leftover else self._cure(what, first, experiments)
        notes = result.notes if leftover else (*result.notes, *self.notes)
        varied = (what,) if what in CONDITIONS else ()
        return Answer(replace(result, cause=cause, rerun=rerun, notes=notes, varied=varied), finding.comparison)

    def _blame_condition(self, what: str, run: Run, experiments: Experiments) -> Finding | None:
        """The runs as written matched. If two runs with the change match too, the change is the cause."""
        found = experiments.found
        if what == "workers":
            site, draws = clues_of(found).loader_line()
            how = "draws random numbers that depend" if draws else "made a loader whose data depends"
            suspect = Suspect("workers", site, f"{how} on the number of workers")
        elif what == "threads":
            # NumPy's threads can change data before torch sees it.
            fallback = Suspect(
                "threads", experiments.difference.form.site, "got values that depend on the thread count"
            )
            suspect = next((each for each in experiments.suspects if each.kind == "threads"), fallback)
        else:
            return None
        again = self.runner.run(f"with other {what} again", run.condition, experiments.plan)
        if again.failure or traces.compare(found.b, again.trace).verdict != "identical":
            return None
        return Finding(
            found, suspect, True, [f"Confirmed: runs with the same {what} match, and with other {what} differ."]
        )

    def _cure(self, what: str, first: Run, experiments: Experiments) -> dict[str, str]:
        threads = environments.of_trace(first.trace).get("threads") if what == "threads" else None
        command = "samebits run" + (f" --threads {threads}" if threads else "")
        plan = experiments.plan._replace(rewrite=False, thorough=False, pins=experiments.first_pins)
        found = experiments.rerun(
            f"under `{command}`", plan, runs=experiments.runs, launcher={"threads": threads} if threads else {}
        )
        if isinstance(found, str):
            return {"command": command, "verdict": "inconclusive", "summary": f"it failed: {found.rstrip('.')}"}
        summary = found.verdict if found.doubt is None else f"{found.verdict}, since {found.doubt}"
        if found.difference is not None:
            summary = f"still different: {conclude(found).summary}"
        elif found.doubt is None and any(stream.end == "stopped" for stream in found.a.streams):
            summary += f" for the {counted(found.compared.steps, 'step')} tried"
        return {"command": command, "verdict": found.verdict, "summary": summary}


def _new_hash_seed() -> int:
    return 1 + secrets.randbelow(2**32 - 1)
