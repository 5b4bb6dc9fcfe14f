"""Tests what is the same in every run of a check until it is changed: the first files, threads, workers, hardware."""

from pathlib import Path
from typing import Any

from samebits.formats.trace.redacting import disguised, relative
from samebits.tools.check import hardware
from samebits.tools.check.diagnosis import Diagnosis
from samebits.tools.check.runs import Run
from samebits.tools.check.trial import Trial
from samebits.tools.diff import environments, sources
from samebits.tools.diff.clues import Clues
from samebits.tools.diff.explain import suspects_of
from samebits.tools.diff.suspect import Kind, Suspect, line_of
from samebits.tools.diff.traces import Comparison


class Conditions:
    """`reference` is a run of the trial that another has matched, which makes that pair the control."""

    def __init__(self, trial: Trial, reference: Run) -> None:
        self.trial, self.reference = trial, reference
        self.diagnoses: list[Diagnosis] = []
        # Each pair of runs on other hardware that differs, also where it adds no cause.
        self.differing: list[Comparison] = []
        self.varied: list[str] = []
        self.notes: list[str] = []
        self.failed: tuple[str, Run] | None = None
        # The changes to `Condition` that made a difference.
        self.changes: dict[str, Any] = {}
        self.hid_gpu = False

    def try_leftovers(self) -> None:
        trial, reference = self.trial, self.reference
        if not reference.results:
            return
        run = trial.run("on top of an earlier run's files", 0, against=reference, on_top_of=reference.written)
        paths = {disguised(path): path for path in reference.written}
        read = [note for note in run.trace.notes if (note.kind, note.value) == ("leftover", "read")]
        if run.failure:
            self.notes.append(f"On top of an earlier run's files the script {run.failure}, so no cache was looked for.")
        elif (found := trial.compare(reference, run)).difference is not None:
            self._blame_leftover(found, paths)
        elif found.doubt is not None:
            self.notes.append(f"A run on top of an earlier one's files showed nothing, since {found.doubt}.")
        elif read:
            where = f" at {relative(site.file)}:{site.line}" if (site := read[0].site) else ""
            shown = reference.arguments.path(paths[read[0].subject])
            self.notes.append(f"A run on top of an earlier one's files read {shown}{where}, and computed the same.")

    def _blame_leftover(self, found: Comparison, paths: dict[str, str]) -> None:
        reference = self.reference
        notes = Clues(found).notes("leftover") or Clues(found, whole=True).notes("leftover")
        # The file that was read last, at the first line that used it.
        path = min(notes, key=lambda note: note.value != "read").subject if notes else None
        uses = [note for note in notes if note.subject == path]
        uses.sort(key=lambda note: (note.value != "read", note.time))
        alone = {paths[path]: reference.written[paths[path]]} if path else reference.written
        confirmed = self._differs_on_top_of(alone)
        what = reference.arguments.path(paths[path]) if path and confirmed else "files"
        confirmed = confirmed or (alone != reference.written and self._differs_on_top_of(reference.written))
        site = uses[0].site if uses else found.known_difference.form.site
        evidence = ["Confirmed: runs from the same files match, and two on top of an earlier run's differ from them."]
        suspect = Suspect(Kind.LEFTOVER_FILE, site, f"read {what}, which an earlier run wrote")
        self.diagnoses.append(Diagnosis(suspect, found, confirmed, evidence * confirmed))

    def _differs_on_top_of(self, files: dict[str, Path | None]) -> bool:
        run = self.trial.run("on top of an earlier run's files, again", 0, against=self.reference, on_top_of=files)
        return not run.failure and self.trial.compare(self.reference, run).difference is not None

    def try_other(self, what: str) -> None:
        trial, reference = self.trial, self.reference
        count = environments.of_trace(reference.trace).get("threads")
        change: dict[str, Any] = {"threads": 2 if count == 1 else 1} if what == "threads" else {"vary": what}
        run = trial.run(f"with other {what}", 0, **change)
        if run.failure:
            self.failed = what, run
        elif (found := trial.compare(reference, run)).difference is not None:
            # Only rewritten code shows the draws from a generator that the data set holds.
            plan, trial.plan = trial.plan, trial.plan._replace(rewrite=trial.plan.rewrite or what == "workers")
            again = trial.run(f"with other {what}, again", 0, against=run, **change)
            trial.plan = plan
            confirmed = not again.failure and trial.compare(run, again).verdict == "identical"
            evidence = [f"Confirmed: runs with the same {what} match, and with other {what} differ."]
            suspect = _suspect(what, trial.compare(reference, again) if confirmed else found)
            self.diagnoses.append(Diagnosis(suspect, found, confirmed, evidence * confirmed))
            self.varied.append(what)
            self.changes |= change
        elif found.doubt is not None:
            self.notes.append(f"The run with other {what} showed nothing, since {found.doubt}.")
        elif what == "threads" and environments.of_trace(run.trace).get("threads") == count:
            self.notes.append("The script sets its own thread count, so that can't vary.")
        elif what == "workers" and not any(note.kind == "loader" for note in run.trace.notes):
            self.notes.append("The script made no DataLoader, so there were no workers to vary.")
        else:
            self.varied.append(what)

    def try_hardware(self) -> None:
        parts = hardware.parts(environments.of_trace(self.reference.trace))
        tried = [part.change for part in parts if self.failed is None and self._try_part(part)]
        if "variables" in self.changes or parts[0].change in tried:
            self.varied.append("hardware")
        if tried and "variables" not in self.changes:
            self.notes.append(f"The bits stayed with {'; '.join(tried)}. No other machine was tried.")

    def _try_part(self, part: hardware.Part) -> bool:
        """Whether its run could be compared."""
        trial, reference, plan = self.trial, self.reference, self.trial.plan
        # Without a GPU there are other ops, such as no copies, so the steps' results decide.
        trial.plan = plan._replace(last=0) if part.hides_gpu else plan
        run = trial.run(f"with {part.change}", 0, against=reference, variables=part.variables)
        trial.plan = plan
        if run.failure and part.hides_gpu:
            self.notes.append(f"Without a GPU the script {run.failure}, so the device was not varied.")
        elif run.failure:
            self.failed = "hardware", run
        elif (found := trial.compare(reference, run)).difference is not None:
            self._blame_part(part, run, found)
            return True
        elif found.doubt is not None:
            self.notes.append(f"The run with {part.change} showed nothing, since {found.doubt}.")
        else:
            return True
        return False

    def _blame_part(self, part: hardware.Part, run: Run, found: Comparison) -> None:
        trial, reference = self.trial, self.reference
        again = trial.run(f"with {part.change}, again", 0, against=reference, variables=part.variables)
        confirmed = not again.failure and trial.compare(run, again).verdict == "identical"
        if confirmed and part.hides_gpu and (with_ops := trial.compare(reference, again)).difference is not None:
            found = with_ops
        suspect = hardware.suspect(part, found)
        self.differing.append(found)
        self.changes["variables"] = self.changes.get("variables", {}) | part.variables
        self.hid_gpu |= part.hides_gpu
        # One level cures all of torch's ops, so the first stands for them.
        known = [each.suspect for each in self.diagnoses if each.suspect.kind == suspect.kind]
        if not any(suspect.kind == Kind.HARDWARE or line_of(each.site) == line_of(suspect.site) for each in known):
            evidence = [f"Confirmed: runs on like hardware match, and two with {part.change} differ from them."]
            self.diagnoses.append(Diagnosis(suspect, found, confirmed, evidence * confirmed))


def _suspect(what: str, found: Comparison) -> Suspect:
    if what == "workers":
        return sources.loader_draw(Clues(found))
    # NumPy's threads can change data before torch sees it.
    fallback = Suspect(Kind.THREADS, found.known_difference.form.site, "got values that depend on the thread count")
    return next((each for each in suspects_of(found) if each.kind == Kind.THREADS), fallback)
