"""The course of a check: the runs as written, the experiments, the changed conditions, and the verdict."""

import os
import secrets
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from samebits.formats.trace.redacting import relative
from samebits.mode import environment
from samebits.tools._text import counted, listed
from samebits.tools.check import batches, hardware, outputs
from samebits.tools.check.conditions import Conditions
from samebits.tools.check.diagnosis import Diagnosis
from samebits.tools.check.experiments import MOST_OPS, USUAL_RUNS, Experiments, may_be_times
from samebits.tools.check.runs import Condition, Run, Runner
from samebits.tools.check.trial import DURATIONS, Trial
from samebits.tools.diff import environments
from samebits.tools.diff.conclusion import UNEXPLAINED, conclude
from samebits.tools.diff.result import DiffResult
from samebits.tools.diff.size.sizing import unknown, with_size
from samebits.tools.diff.suspect import Kind
from samebits.tools.diff.traces import Comparison
from samebits.tools.record.plan import Plan

CONDITIONS = ("threads", "workers", "listing", "hashseed", "batch", "hardware")
_NEVER_VARIED = ("versions",)


class Options(NamedTuple):
    runs: int
    vary: tuple[str, ...]
    reproducible: bool
    # None records ops until there are many, and then only steps.
    level: str | None
    stop_after: int | None
    # The mode's level, where the runs are `reproducible`.
    across: str | None = None


class Answer(NamedTuple):
    result: DiffResult
    comparison: Comparison | None = None
    # The output of a run that failed.
    log: Path | None = None


class Check:
    def __init__(self, runner: Runner, options: Options, tell: Callable[[DiffResult], None]) -> None:
        """`tell` gets the verdict as soon as two runs are known to differ."""
        self.runner, self.options, self._tell = runner, options, tell
        last, most_ops = 0 if options.level == "step" else None, None if options.level else MOST_OPS
        self.plan = Plan("", last=last, most_ops=most_ops, stop_after=options.stop_after)
        self.fixed_hash_seed = environment.parse_hash_seed(os.environ.get("PYTHONHASHSEED"))
        self.notes: list[str] = []
        self.varied: list[str] = []
        # The first two runs that differ.
        self._found: Comparison | None = None
        self._diagnoses: list[Diagnosis] = []
        # The answer, while only its remedy remains to be tried.
        self._settled: Answer | None = None
        self._replays_clock = False
        self._watches_printing = True
        self._conditions_tried = False
        self._also_differ: list[Comparison] = []

    def so_far(self) -> Answer | None:
        """What is known when the check is interrupted."""
        self.notes.append("Interrupted, so there may be more causes.")
        known = self._settled or (None if self._found is None else self._different(None))
        return known and known._replace(result=replace(known.result, size=unknown("the check was interrupted")))

    def answer(self) -> Answer:
        answer = self._compare_runs()
        answer = self._vary_batch(answer) if "batch" in self.options.vary and answer.comparison else answer
        return answer._replace(result=self._sized(answer))

    def _sized(self, answer: Answer) -> DiffResult:
        """It is rounding only if it is for every cause, and nothing that was asked for is left untried."""
        pairs = [answer.comparison, self._found, *(each.comparison for each in self._diagnoses), *self._also_differ]
        result = with_size(answer.result, *{id(each): each for each in pairs if each is not None}.values())
        untried = not self._conditions_tried and {"threads", "workers", "hardware"} & {*self.options.vary}
        if any(cause.kind.startswith("batch") for cause in result.causes):
            why = "what other batches change is not measured"
        elif result.error is not None:
            why = result.error
        elif untried and result.size is not None and result.size.kind == "rounding":
            why = "the runs differ by rounding as written, which kept `--vary` from being tried"
        else:
            return result
        return result if result.size is None or result.size.kind == "real" else replace(result, size=unknown(why))

    def _vary_batch(self, answer: Answer) -> Answer:
        """Its control is inside the run, so it needs no runs that match."""
        trial = Trial(self.runner, self.plan._replace(first=0, last=0), (self._condition(), self._condition()))
        outcome = batches.vary(trial)
        result = batches.joined(answer.result, outcome)
        if outcome.findings and self._found is None:
            self._tell(result)
        self._settled = Answer(result, answer.comparison) if outcome.findings else None
        if any(each.reason == "rounding" and not each.under_level for each in outcome.findings):
            result = batches.with_rerun(result, trial)
        return Answer(result, answer.comparison, outcome.run.log if result.error else None)

    def _compare_runs(self) -> Answer:
        trial = self._as_written(self._condition(), self._condition())
        first = trial.run("as written", 0)
        if first.failure:
            return self._failed(first)
        if not any(stream.forms for stream in first.trace.streams):
            note = "Check that it runs PyTorch in Python, and that no option such as -I hides PYTHONPATH from it."
            return Answer(DiffResult(verdict="inconclusive", summary="no PyTorch op was seen", notes=(note,)))
        for runs, (what, condition) in enumerate(self._later_runs(first), 2):
            trial.conditions = first.condition, condition
            run = trial.run(f"with other {what}" if what else "as written", 1, against=first)
            if run.failure:
                return self._failed(run, what)
            found = outputs.compare(first, run, self._watches_printing)
            found.compared = replace(found.compared, runs=runs)
            if found.difference is not None and (answer := self._explain(first, run, what, found)) is not None:
                return answer
            if found.difference is not None:
                found = outputs.compare(first, run)
            if found.doubt is not None:
                return Answer(conclude(found), found)
            self._note_variation(what, run)
            if not what:
                as_written = found
        conditions = self._try_conditions(trial, first)
        if conditions.diagnoses:
            return self._different(self._rerun_under_launcher(trial, conditions, runs=2))
        if conditions.failed is not None:
            return self._failed(conditions.failed[1], conditions.failed[0])
        as_written.compared = replace(as_written.compared, runs=runs + len(conditions.varied))
        return Answer(self._identical(as_written), as_written)

    def _condition(self) -> Condition:
        hash_seed = _new_hash_seed() if self.fixed_hash_seed is None else None
        return Condition(hash_seed, launcher={"across": self.options.across} if self.options.reproducible else None)

    def _as_written(self, first: Condition, second: Condition) -> Trial:
        trial = Trial(self.runner, self.plan._replace(rewrite=self._replays_clock), (first, second))
        trial.interventions += [DURATIONS] * self._replays_clock
        trial.forget_clock()
        return trial

    def _later_runs(self, first: Run) -> Iterator[tuple[str, Condition]]:
        for _ in range(self.options.runs - 1):
            yield "", self._condition()
        if "listing" in self.options.vary:
            yield "listing", first.condition._replace(vary="listing")
        if "hashseed" in self.options.vary:
            yield "hashseed", first.condition._replace(hash_seed=_new_hash_seed())

    def _note_variation(self, what: str, run: Run) -> None:
        """A condition counts as varied only if the change reached the script."""
        if what and self.options.reproducible:
            self.notes.append(f"`samebits run` fixes the {what}, so it can't vary.")
        elif what == "listing" and not any(note.kind == "listing" for note in run.trace.notes):
            self.notes.append("The script listed no folder from Python, so there was no listing to vary.")
        elif what:
            self.varied.append(what)

    def _try_conditions(self, trial: Trial, reference: Run) -> Conditions:
        trial.printed, self._conditions_tried = False, True
        conditions = Conditions(trial, reference)
        tests: list[Callable[[], None]] = [conditions.try_leftovers]
        tests += [partial(conditions.try_other, what) for what in self.options.vary if what in ("threads", "workers")]
        tests += [conditions.try_hardware] * ("hardware" in self.options.vary)
        for test in tests:
            test()
            for diagnosis in [each for each in conditions.diagnoses if each not in self._diagnoses]:
                self._diagnoses.append(diagnosis)
                self._announce(diagnosis.comparison)
        self.notes += conditions.notes
        self.varied += conditions.varied
        self._also_differ += conditions.differing
        return conditions

    def _announce(self, found: Comparison) -> None:
        if self._found is None:
            self._found = found
            self._tell(self._different(None).result)

    def _explain(self, first: Run, run: Run, what: str, found: Comparison) -> Answer | None:
        """None if only printed numbers differ, and no cause was found for them."""
        printed, weak = found.files.path == outputs.PRINTED, found.files.unreadable
        if not (printed or weak or may_be_times(found)):
            self._announce(found)
        # With the listing reversed in one of the two, a cause that only `--vary` shows is found along with the others.
        second = run.condition._replace(vary="listing") if "listing" in self.options.vary else run.condition
        trial = self._as_written(first.condition, second)
        trial.printed = printed
        experiments = Experiments(trial, first, run, found, matched_once=not what and found.compared.runs > 2)
        self._diagnoses = experiments.diagnoses
        experiments.run()
        self._diagnoses = list(experiments.diagnoses)
        if not experiments.diagnoses and printed:
            why = "by times" if experiments.times else "and no experiment showed why, so they were not counted"
            self.notes.append(f"Numbers that the script printed differ {why}.")
            self._watches_printing = False
            return None
        only_times = experiments.times and not experiments.diagnoses and experiments.remaining is None
        if only_times and not self._replays_clock:
            self.notes.append(f"Set aside as times, since they match once the clock is replayed: {_where(found)}.")
            self.notes += found.files.notes
            self._replays_clock, self._found = True, None
            return self._compare_runs()
        if not experiments.diagnoses and (weak or (self._found is None and experiments.baseline is None)):
            why = "in a format that samebits can't read" if weak else "and may be times, which could not be tested"
            summary = f"{_where(found)} differ, {why}; all else matches"
            return Answer(replace(conclude(found), verdict="inconclusive", summary=summary, causes=()), found)
        self._announce(found)
        self._replays_clock |= experiments.times
        self._diagnoses += filter(None, [experiments.unexplained()])
        self.notes += experiments.notes
        self.varied += [what] * bool(what)
        if experiments.remaining is not None and not printed:
            self.notes.append("Causes that come after a difference which no experiment removed can't be seen.")
        if untested := experiments.untested():
            self.notes.append(f"{counted(untested, 'suspect')} remained untested. Fix these causes and check again.")
        conditions = None
        if experiments.baseline is not None and experiments.remaining is None:
            conditions = self._try_conditions(trial, experiments.baseline)
        trial = self._as_written(first.condition, second)
        trial.printed = printed
        certain = all(diagnosis.confirmed for diagnosis in self._diagnoses) and not experiments.may_match_by_chance
        came_back = experiments.remaining is not None
        return self._different(self._rerun_under_launcher(trial, conditions, 2 if certain else 4, came_back))

    def _rerun_under_launcher(
        self, trial: Trial, conditions: Conditions | None, runs: int, came_back: bool = False
    ) -> dict[str, str] | None:
        """Rerun under the launcher. Its control is an experiment that showed the difference, or else two more runs."""
        kinds = {diagnosis.suspect.kind for diagnosis in self._diagnoses}
        changes = conditions.changes if conditions else {}
        cured_by_level = Kind.HARDWARE in kinds
        # What else hardware changes is beyond every level.
        if not cured_by_level and (
            self.options.reproducible or "variables" in changes or kinds == {Kind.LEFTOVER_FILE}
        ):
            return None
        trial.conditions = trial.conditions[0], trial.conditions[1]._replace(**changes)
        threads = conditions and "threads" in changes and environments.of_trace(conditions.reference.trace)["threads"]
        command = "samebits run" + (f" --threads {threads}" if threads else "")
        options: dict[str, Any] = {"threads": threads} if threads else {}
        if cured_by_level:
            command, options = hardware.REMEDY, {"across": "hardware"}
            if conditions and conditions.hid_gpu:
                trial.plan = trial.plan._replace(last=0)
        runs = max(min(runs, USUAL_RUNS - self.runner.count), 2)
        found = _repeat(trial, f"under `{command}`", runs, launcher=options)
        if isinstance(found, str):
            return {"command": command, "verdict": "inconclusive", "summary": f"it {found}"}
        summary = found.verdict if found.doubt is None else f"{found.verdict}, since {found.doubt}"
        if found.difference is not None:
            summary = f"still different: {conclude(found).summary}"
        elif found.doubt is None and not (came_back or any(diagnosis.confirmed for diagnosis in self._diagnoses)):
            control = _repeat(trial, "as written, as a control", 2)
            if isinstance(control, str) or control.difference is None:
                summary = "inconclusive, since the runs now match without it too"
                return {"command": command, "verdict": "inconclusive", "summary": summary}
        if found.verdict == "identical" and any(stream.end == "stopped" for stream in found.a.streams):
            summary += f" for the {counted(found.compared.steps, 'step')} tried"
        return {"command": command, "verdict": found.verdict, "summary": summary}

    def _different(self, rerun: dict[str, str] | None) -> Answer:
        found = self._found
        assert found is not None and found.difference is not None
        # A changed condition comes after what differs with no change.
        changed = (Kind.LEFTOVER_FILE, Kind.THREADS, Kind.WORKERS, Kind.HARDWARE, Kind.OUTSIDE_TORCH)
        diagnoses = sorted(self._diagnoses, key=lambda each: each.comparison.known_difference.when)
        diagnoses.sort(key=lambda each: each.suspect.kind in changed)
        result = conclude(found)
        for closer in [each.comparison for each in diagnoses[:1] if not found.difference.with_ops]:
            if closer.difference is not None and closer.difference.step == found.difference.step:
                result, found = replace(conclude(closer), summary=result.summary, compared=result.compared), closer
        if diagnoses or rerun:
            notes = [note for note in result.notes if note != UNEXPLAINED]
            notes += ["No experiment showed why."] * (not diagnoses)
            result = replace(result, causes=tuple(each.cause() for each in diagnoses), notes=tuple(notes))
        notes = list(dict.fromkeys([*result.notes, *self.notes]))
        return Answer(replace(result, rerun=rerun, notes=tuple(notes), varied=tuple(self.varied)), found)

    def _identical(self, found: Comparison) -> DiffResult:
        if self.fixed_hash_seed is None and not self.options.reproducible:
            self.varied.append("hashseed")
        result = conclude(found)
        varied, left = ([what for what in CONDITIONS if (what in self.varied) == side] for side in (True, False))
        notes = tuple(dict.fromkeys([*result.notes, *self.notes]))
        return replace(result, notes=notes, varied=tuple(varied), not_varied=(*left, *_NEVER_VARIED))

    def _failed(self, run: Run, what: str = "") -> Answer:
        changed = f", with other {what}," if what else ""
        summary = f"run {run.log.parent.name.removeprefix('run')}{changed} {run.failure}"
        result = DiffResult(verdict="inconclusive", summary=summary, error=summary, notes=tuple(self.notes))
        return Answer(result, log=run.log)


def _repeat(trial: Trial, purpose: str, runs: int, **changed: Any) -> Comparison | str:
    """The first comparison that isn't identical, or else the last; or how a run failed."""
    trial.forget_clock()
    first = trial.run(purpose, 0, **changed)
    for _ in range(runs - 1):
        run = first if first.failure else trial.run(purpose, 1, against=first, **changed)
        if run.failure:
            return run.failure
        if (found := trial.compare(first, run)).verdict != "identical":
            break
    return found


def _where(found: Comparison) -> str:
    if found.files.path or not (site := found.known_difference.form.site):
        return f"values in {listed(found.files.paths)}"
    return f"values at {relative(site.file)}:{site.line}"


def _new_hash_seed() -> int:
    return 1 + secrets.randbelow(2**32 - 1)
