"""Finds every independent cause of a difference.

First all suspects are made harmless at once, until two runs match: that is the baseline. Then each suspect in turn is
left as written. If the difference comes back, with all else as in the baseline, the suspect is a cause.
"""

from collections.abc import Iterable
from itertools import chain

from samebits.formats.trace.model import MARKS
from samebits.tools.check import outputs, replays
from samebits.tools.check.findings import Finding
from samebits.tools.check.runs import Run
from samebits.tools.check.trial import CLOCK, DURATIONS, HASH_SEED, Trial
from samebits.tools.diff import sources
from samebits.tools.diff.clues import Clues
from samebits.tools.diff.explain import suspects_of
from samebits.tools.diff.kinds import Kind
from samebits.tools.diff.streams import Difference
from samebits.tools.diff.suspect import Pin, Suspect, line_of
from samebits.tools.diff.text import counted
from samebits.tools.diff.traces import Comparison

MOST_OPS = 1_000_000
_MOST_BASELINES = 5
_MOST_TESTS = 24
# The others are tested together at first, since most of them are bystanders.
_TESTED_ALONE = 4
# Runs that a check of a few causes keeps to, and those that must follow the experiments.
USUAL_RUNS, _RESERVED_RUNS = 12, 3
# These may differ from their pinned selves and yet repeat, so two runs that spare them must differ from each other.
_UNSEEN = ("completion", "serial", "shared", "native", "uninitialised", "benchmark", "kernel")
_RACES = ("completion", "serial", "shared", "objects")
_READ_CLOCK = "read the clock, and the result depends on it"
_DONE = {
    "unseeded": "that generator seeded",
    "entropy": "those bytes fixed",
    "seed": "that seed fixed",
    "listing": "that listing sorted",
    "set": "that set sorted",
    "objects": "that set sorted",
    "hash": "that hash fixed",
    "hashseed": "one hash seed",
    "native": "that order fixed",
    "completion": "the results taken in order",
    "serial": "the workers run one at a time",
    "shared": "that thread's draws kept apart",
    "uninitialised": "that memory zeroed",
    "benchmark": "cudnn.benchmark off",
    "kernel": "deterministic kernels",
    "clock": "the clock's readings replayed",
    "durations": "the clock's readings replayed",
}


def may_be_times(found: Comparison) -> bool:
    """Whether the script read the clock, and differs only in figures such as it would log."""
    difference = found.difference
    if difference is None or difference.changes is None or not any(found.noted("timed")):
        return False
    form = difference.form
    if form.kind == "file":
        return "file" not in found.files.kinds
    small = all("," not in value.type for value in difference.changes.inputs + difference.changes.outputs)
    logged = form.kind in ("op", "result") and not form.module and form.phase in ("forward", "step")
    return small and logged and form.name not in MARKS and not form.draws and found.same_outline()


class Experiments:
    def __init__(self, trial: Trial, first: Run, second: Run, found: Comparison, matched_once: bool) -> None:
        self.trial, self.found, self._written = trial, found, (first, second)
        self.findings: list[Finding] = []
        # A run with all suspects pinned, and a difference that two such runs still show.
        self.baseline: Run | None = None
        self.left: Comparison | None = None
        # Whether replaying the clock, shifted to another moment, removes differences that are there without that.
        self.times = False
        # Whether the runs might match by luck.
        self.chancy = matched_once or self._difference.changes is None or bool(self._difference.gaps)
        self.notes: list[str] = []
        self._suspects: dict[Pin, Suspect] = {}
        self._cleared: set[Pin] = set()
        self._replays: dict[object, Finding] = {}
        self._tests = 0

    @property
    def _difference(self) -> Difference:
        assert self.found.difference is not None
        return self.found.difference

    def run(self) -> None:
        self._settle()
        if self.baseline is None:
            return
        replayed = any(finding.confirmed for finding in self._replays.values())
        pins = [pin for pin in self._suspects if not (replayed and pin[0] == "kernel")]
        likely = [pin for pin in pins if (site := self._suspects[pin].site) and not site.via and pin[1]]
        alone = list(dict.fromkeys([*pins[:1], *likely[:_TESTED_ALONE], *(p for p in pins if p[0] in _RACES)]))
        rest = [pin for pin in pins if pin not in alone and pin != DURATIONS]
        for group in [*([pin] for pin in alone), rest, [DURATIONS] * (DURATIONS in pins and DURATIONS not in alone)]:
            self._test(group)
        self._repeat_baseline()

    def _settle(self) -> None:
        """Pin more and more, until two runs match or nothing is left to try."""
        trial, found = self.trial, self.found
        suspects = self._examine(found)
        # A seed may differ only because of another suspect, which pinning it would hide.
        doubtful = [each for each in suspects if each.pin and each.pin[0] in ("seed", "serial")]
        sure = [each for each in suspects if each.pin and each not in doubtful]
        self._add(chain(sources.volatile_seeds(Clues(found, whole=True)), sure))
        self._add([] if self._suspects else (each for each in doubtful if each.pin and each.pin[0] == "seed"))
        self._add([Suspect(Kind.CLOCK, None, "", DURATIONS)] * may_be_times(found))
        self._suspects = dict(sorted(self._suspects.items(), key=lambda item: item[1] not in suspects))
        trial.pin_everywhere()
        for _ in range(_MOST_BASELINES):
            trial.forget_clock()
            first = trial.run("with the suspects made harmless", 0)
            second = first if first.failure else trial.run("with the suspects made harmless, again", 1, against=first)
            if second.failure and trial.everywhere and self.baseline is None:
                trial.pin_by_line_only()
                continue
            if second.failure or (found := trial.compare(first, second)).verdict == "inconclusive":
                self.notes.append("Experiments could not go on: the script failed once its suspects were changed.")
                self.baseline = None
                return
            self.baseline, self.left = first, found if found.difference else None
            clues = Clues(found, whole=True)
            seen = chain(sources.seen_to_vary(clues), sources.of_values(clues))
            self._add(each for each in seen if each.pin and each.pin[0] in trial.everywhere)
            if self.left is None or not self._pin_more(found):
                return
        self.baseline = None

    def _examine(self, found: Comparison) -> list[Suspect]:
        """Its suspects. From now on ops are recorded where it lies, and an op that is in doubt has been replayed."""
        assert found.difference is not None
        if not found.difference.with_ops and (step := found.difference.step) is not None:
            self.trial.plan = self.trial.plan._replace(first=max(step - 1, 0), last=None, most_ops=MOST_OPS)
        suspects = suspects_of(found)
        for suspect in [each for each in suspects if each.replay][:2]:
            if (key := line_of(suspect.site)) not in self._replays:
                self._replays[key] = replays.replay(self.trial, suspect, found)
                self.findings += [self._replays[key]] * self._replays[key].confirmed
        return suspects

    def _pin_more(self, found: Comparison) -> bool:
        assert found.difference is not None
        plan, form, clues = self.trial.plan, found.difference.form, Clues(found)
        suspects = self._examine(found)
        more = [each for each in suspects if each.pin and each.pin[0] != "serial"]
        if not any(each.replay for each in suspects[:1]):
            site = next((each.site for each in suspects if not each.pin), form.site)
            a, b = self.trial.conditions
            if a.hash_seed != b.hash_seed and a.launcher is None:
                summary = "got values that depend on the hash seed, from a set or a hash() before this line"
                more.append(Suspect(Kind.HASH_SEED, site, summary, HASH_SEED))
            if DURATIONS not in self._suspects and may_be_times(found):
                more.append(Suspect(Kind.CLOCK, None, "", DURATIONS))
            elif (readings := clues.notes("clock")) and not self.trial.printed:
                branch = next((each for each in suspects if each.kind == Kind.CONTROL_FLOW), None)
                reading = Suspect(Kind.CLOCK, readings[0].site, _READ_CLOCK)
                more.append((branch or reading)._replace(pin=CLOCK))
        # One worker at a time would hide any other race too, so it comes last.
        return self._add(more) or self._add(suspects) or plan != self.trial.plan

    def _add(self, suspects: Iterable[Suspect]) -> bool:
        """Returns whether that changes the next run."""
        changes = False
        for suspect in suspects:
            excused = self.trial.printed and suspect.kind == Kind.ENTROPY
            if suspect.pin is not None and suspect.pin not in self._suspects and not excused:
                self._suspects[suspect.pin] = suspect
                self.trial.pins.append(suspect.pin)
                changes |= suspect.pin[0] not in self.trial.everywhere
        return changes

    def _test(self, group: list[Pin]) -> None:
        if not group or self._tests >= _MOST_TESTS:
            return
        self._tests += 1
        found = self._spare(group)
        if found is None:
            # What is left of the difference may have hidden their effect.
            self._cleared.update(group if self.left is None else ())
        elif len(group) > 1:
            self._test(group[: len(group) // 2])
            self._test(group[len(group) // 2 :])
        elif group != [DURATIONS]:
            outcome = "the runs match" if self.left is None else "the runs match until a later difference"
            others = " and the other suspects ruled out" * (len(self._suspects) > 1)
            evidence = f"Confirmed: with {_DONE[group[0][0]]}{others}, {outcome}. Without that, they differ."
            self.findings.append(Finding(self._suspects[group[0]], found, True, [evidence]))
        elif steered := _steered(found):
            evidence = "Confirmed: with the clock's readings replayed, the runs match. Without that, they differ."
            self.findings.append(Finding(steered, found, True, [evidence]))
        else:
            self.times = True

    def _spare(self, group: list[Pin]) -> Comparison | None:
        """A difference that comes back when these are left as written, before any that the baseline has."""
        trial, first, what = self.trial, self.baseline, group[0][0]
        assert first is not None
        purpose = f"without {_DONE[what]}" if len(group) == 1 else f"with {counted(len(group), 'suspect')} as written"
        suspect = self._suspects[group[0]]
        which, runs = suspect.run, 1
        if len(group) == 1 and (what in _UNSEEN or suspect.mixed):
            first, which, runs = trial.run(purpose, 0, group), 1, 2 if what in _RACES else 1
        for _ in range(0 if first.failure else runs):
            run = trial.run(purpose, which, group, against=first)
            if not run.failure and self._is_new(found := trial.compare(first, run)):
                return found
        return None

    def _is_new(self, found: Comparison) -> bool:
        if found.difference is None or self.left is None or self.left.difference is None:
            return found.difference is not None
        if found.files.path is not None and self.left.files.path is not None:
            return bool(found.files.keys - self.left.files.keys)
        return found.difference.when < self.left.difference.when

    def _repeat_baseline(self) -> None:
        """A fault with few outcomes, such as a coin's, may have let the baseline match by luck."""
        trial, baseline = self.trial, self.baseline
        assert baseline is not None
        by_experiment = [finding for finding in self.findings if finding.suspect.replay is None]
        if not (by_experiment or self.times):
            return
        racy = any(finding.suspect.pin and finding.suspect.pin[0] in _RACES for finding in by_experiment)
        self.chancy |= racy or any(outputs.compare(run, baseline).difference is None for run in self._written)
        spare = USUAL_RUNS - _RESERVED_RUNS - trial.runner.count
        for number in range(max(min(spare, 4), 1) if self.chancy else int(self.left is not None)):
            run = trial.run("with the suspects made harmless, once more", number % 2, against=baseline)
            if not run.failure and self._is_new(found := trial.compare(baseline, run)):
                self.left, self.times = found, False
                self.findings[:] = [
                    each for each in self.findings if each not in by_experiment or self._is_new(each.comparison)
                ]
                return

    def unexplained(self) -> Finding | None:
        """The likeliest suspect for a difference that no experiment has accounted for."""
        found = self.left or (None if self.findings or self.times else self.found)
        if found is None or (self.trial.printed and self.findings):
            return None
        suspects = suspects_of(found)
        if any(
            finding.suspect.replay and finding.suspect.site == each.site
            for finding in self.findings
            for each in suspects[:1]
        ):
            return None
        # Where the difference never came back, a rare race is as likely as it was.
        ruled_out = set(self._suspects) if self.left else {pin for pin in self._cleared if pin[0] not in _RACES}
        if self.left is None and self.baseline is not None:
            self.notes.append("The difference did not come back in the experiments, so they confirm nothing.")
        for suspect in suspects:
            if suspect.replay and (replayed := self._replays.get(line_of(suspect.site))):
                return Finding(suspect, found, evidence=replayed.evidence)
            if suspect.pin not in ruled_out:
                return Finding(suspect, found)
        return None

    def untested(self) -> int:
        confirmed = {finding.suspect.pin for finding in self.findings}
        return len(self._suspects.keys() - self._cleared - confirmed) if self._tests >= _MOST_TESTS else 0


def _steered(found: Comparison) -> Suspect | None:
    """Where the clock decided on a result, as opposed to being measured, or only adding lines to a log."""
    ours, theirs = ({n.site: n.value for n in trace.notes if n.kind == "work"} for trace in (found.a, found.b))
    sites = [site for site in ours | theirs if ours.get(site) != theirs.get(site)]
    if found.files.path == outputs.PRINTED:
        return None
    if sites and found.files.in_place:
        return Suspect(Kind.CONTROL_FLOW, sites[0], "did another amount of work, as the clock decided", DURATIONS)
    readings = Clues(found).notes("clock") if "array" in found.files.kinds else []
    return Suspect(Kind.CLOCK, readings[0].site, _READ_CLOCK, DURATIONS) if readings else None
