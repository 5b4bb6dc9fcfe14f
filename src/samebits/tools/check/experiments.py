"""Finds every independent cause of a difference.

First every suspect gets its intervention, until two runs match: that is the baseline. Then each intervention in turn is
withheld. If the difference comes back, with all else as in the baseline, that suspect is a cause.
"""

from collections.abc import Iterable
from itertools import chain

from samebits.formats.trace.model import MARKS
from samebits.tools._text import counted
from samebits.tools.check import outputs
from samebits.tools.check.diagnosis import Diagnosis, replay
from samebits.tools.check.runs import Run
from samebits.tools.check.trial import CLOCK, DURATIONS, HASH_SEED, Trial
from samebits.tools.diff import sources
from samebits.tools.diff.clues import Clues
from samebits.tools.diff.explain import suspects_of
from samebits.tools.diff.suspect import Intervention, Kind, Suspect, line_of
from samebits.tools.diff.traces import Comparison

MOST_OPS = 1_000_000
_MOST_BASELINES = 5
_MOST_TESTS = 24
# Further suspects are tested as a group and bisected, since most of them are no cause.
_TESTED_ALONE = 4
# The budget of runs for a check with a few causes, and how many of them to keep for after the experiments.
USUAL_RUNS, _RESERVED_RUNS = 12, 3
# These interventions may change a result that was repeatable anyway. So a difference from the baseline proves nothing,
# and two runs without the intervention must differ from each other.
_NEED_TWO_RUNS = ("completion", "serial", "shared", "native", "uninitialised", "benchmark", "kernel")
_RACES = ("completion", "serial", "shared", "objects")
_READ_CLOCK = "read the clock, and the result depends on it"
_DESCRIPTIONS = {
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
        self.diagnoses: list[Diagnosis] = []
        # A run with all interventions applied, and a difference that two such runs still show.
        self.baseline: Run | None = None
        self.remaining: Comparison | None = None
        # Whether some differences are only measured times: they go away when the clock's readings are replayed.
        self.times = False
        self.may_match_by_chance = (
            matched_once or found.known_difference.changes is None or bool(found.known_difference.gaps)
        )
        self.notes: list[str] = []
        self._suspects: dict[Intervention, Suspect] = {}
        self._cleared: set[Intervention] = set()
        self._replays: dict[object, Diagnosis] = {}
        self._tests = 0

    def run(self) -> None:
        self._find_baseline()
        if self.baseline is None:
            return
        replayed = any(diagnosis.confirmed for diagnosis in self._replays.values())
        untested = [each for each in self._suspects if not (replayed and each.kind == "kernel")]
        likely = [each for each in untested if (site := self._suspects[each].site) and not site.via and each.target]
        races = [each for each in untested if each.kind in _RACES]
        alone = list(dict.fromkeys([*untested[:1], *likely[:_TESTED_ALONE], *races]))
        rest = [each for each in untested if each not in alone and each != DURATIONS]
        durations = [DURATIONS] if DURATIONS in untested and DURATIONS not in alone else []
        for group in [*([each] for each in alone), rest, durations]:
            self._test(group)
        self._repeat_baseline()

    def _find_baseline(self) -> None:
        """Add interventions until two runs match or none is left to try."""
        trial, found = self.trial, self.found
        suspects = self._examine(found)
        # A seed may differ only because of another suspect, which fixing the seed would hide.
        doubtful = [each for each in suspects if _kind(each) in ("seed", "serial")]
        sure = [each for each in suspects if each.intervention and each not in doubtful]
        self._add(chain(sources.volatile_seeds(Clues(found, whole=True)), sure))
        if not self._suspects:
            self._add(each for each in doubtful if _kind(each) == "seed")
        self._add([Suspect(Kind.CLOCK, None, "", DURATIONS)] * may_be_times(found))
        self._suspects = dict(sorted(self._suspects.items(), key=lambda item: item[1] not in suspects))
        trial.intervene_everywhere()
        for _ in range(_MOST_BASELINES):
            trial.forget_clock()
            first = trial.run("with the suspects made harmless", 0)
            second = first if first.failure else trial.run("with the suspects made harmless, again", 1, against=first)
            if second.failure and trial.everywhere and self.baseline is None:
                trial.intervene_by_line_only()
                continue
            if second.failure or (found := trial.compare(first, second)).verdict == "inconclusive":
                self.notes.append("Experiments could not go on: the script failed once its suspects were changed.")
                self.baseline = None
                return
            self.baseline, self.remaining = first, found if found.difference else None
            clues = Clues(found, whole=True)
            seen = chain(sources.seen_to_vary(clues), sources.of_values(clues))
            self._add(each for each in seen if _kind(each) in trial.everywhere)
            if self.remaining is None or not self._intervene_more(found):
                return
        self.baseline = None

    def _examine(self, found: Comparison) -> list[Suspect]:
        """A difference's suspects. Replays any op among them, and has later runs record ops around that step."""
        if not found.known_difference.with_ops and (step := found.known_difference.step) is not None:
            self.trial.plan = self.trial.plan._replace(first=max(step - 1, 0), last=None, most_ops=MOST_OPS)
        suspects = suspects_of(found)
        for suspect in [each for each in suspects if each.replay][:2]:
            if (key := line_of(suspect.site)) not in self._replays:
                self._replays[key] = replay(self.trial, suspect, found)
                self.diagnoses += [self._replays[key]] * self._replays[key].confirmed
        return suspects

    def _intervene_more(self, found: Comparison) -> bool:
        plan, form, clues = self.trial.plan, found.known_difference.form, Clues(found)
        suspects = self._examine(found)
        more = [each for each in suspects if each.intervention and each.intervention.kind != "serial"]
        if not any(each.replay for each in suspects[:1]):
            site = next((each.site for each in suspects if not each.intervention), form.site)
            a, b = self.trial.conditions
            if a.hash_seed != b.hash_seed and a.launcher is None:
                summary = "got values that depend on the hash seed, from a set or a hash() before this line"
                more.append(Suspect(Kind.HASH_SEED, site, summary, HASH_SEED))
            if DURATIONS not in self._suspects and may_be_times(found):
                more.append(Suspect(Kind.CLOCK, None, "", DURATIONS))
            elif (readings := clues.notes("clock")) and not self.trial.printed:
                branch = next((each for each in suspects if each.kind == Kind.CONTROL_FLOW), None)
                reading = Suspect(Kind.CLOCK, readings[0].site, _READ_CLOCK)
                more.append((branch or reading)._replace(intervention=CLOCK))
        # One worker at a time would hide any other race too, so it comes last.
        return self._add(more) or self._add(suspects) or plan != self.trial.plan

    def _add(self, suspects: Iterable[Suspect]) -> bool:
        """Returns whether that changes the next run."""
        changes = False
        for suspect in suspects:
            excused = self.trial.printed and suspect.kind == Kind.ENTROPY
            if suspect.intervention is not None and suspect.intervention not in self._suspects and not excused:
                self._suspects[suspect.intervention] = suspect
                self.trial.interventions.append(suspect.intervention)
                changes |= suspect.intervention.kind not in self.trial.everywhere
        return changes

    def _test(self, group: list[Intervention]) -> None:
        if not group or self._tests >= _MOST_TESTS:
            return
        self._tests += 1
        found = self._withhold(group)
        if found is None:
            # If the baseline still differs, that may have hidden their effect.
            self._cleared.update(group if self.remaining is None else ())
        elif len(group) > 1:
            self._test(group[: len(group) // 2])
            self._test(group[len(group) // 2 :])
        elif group != [DURATIONS]:
            outcome = "the runs match" if self.remaining is None else "the runs match until a later difference"
            others = " and the other suspects ruled out" * (len(self._suspects) > 1)
            evidence = f"Confirmed: with {_DESCRIPTIONS[group[0].kind]}{others}, {outcome}. Without that, they differ."
            self.diagnoses.append(Diagnosis(self._suspects[group[0]], found, True, [evidence]))
        elif suspect := _decided_by_clock(found):
            evidence = "Confirmed: with the clock's readings replayed, the runs match. Without that, they differ."
            self.diagnoses.append(Diagnosis(suspect, found, True, [evidence]))
        else:
            self.times = True

    def _withhold(self, group: list[Intervention]) -> Comparison | None:
        """A difference that comes back without these interventions, earlier than any that the baseline has."""
        trial, first, what = self.trial, self.baseline, group[0].kind
        assert first is not None
        purpose = (
            f"without {_DESCRIPTIONS[what]}" if len(group) == 1 else f"with {counted(len(group), 'suspect')} as written"
        )
        suspect = self._suspects[group[0]]
        which, runs = suspect.run, 1
        if len(group) == 1 and (what in _NEED_TWO_RUNS or suspect.mixed):
            first, which, runs = trial.run(purpose, 0, group), 1, 2 if what in _RACES else 1
        for _ in range(0 if first.failure else runs):
            run = trial.run(purpose, which, group, against=first)
            if not run.failure and self._is_new(found := trial.compare(first, run)) and not self._is_sooner(found):
                return found
        return None

    def _is_sooner(self, found: Comparison) -> bool:
        """Whether it is the branch that the baseline's runs part at too. Chance decides in which step they do."""
        return self.remaining is not None and not _branches(found).isdisjoint(_branches(self.remaining))

    def _is_new(self, found: Comparison) -> bool:
        if found.difference is None or self.remaining is None or self.remaining.difference is None:
            return found.difference is not None
        if found.files.path is not None and self.remaining.files.path is not None:
            return bool(found.files.keys - self.remaining.files.keys)
        return found.difference.when < self.remaining.difference.when

    def _repeat_baseline(self) -> None:
        """A fault with few outcomes, such as a coin's, may have let the baseline match by luck."""
        trial, baseline = self.trial, self.baseline
        assert baseline is not None
        by_experiment = [diagnosis for diagnosis in self.diagnoses if diagnosis.suspect.replay is None]
        if not (by_experiment or self.times):
            return
        racy = any(_kind(each.suspect) in _RACES for each in by_experiment)
        if racy or any(outputs.compare(run, baseline).difference is None for run in self._written):
            self.may_match_by_chance = True
        spare = USUAL_RUNS - _RESERVED_RUNS - trial.runner.count
        for number in range(max(min(spare, 4), 1) if self.may_match_by_chance else int(self.remaining is not None)):
            run = trial.run("with the suspects made harmless, once more", number % 2, against=baseline)
            if not run.failure and self._is_new(found := trial.compare(baseline, run)):
                self.remaining, self.times = found, False
                self.diagnoses[:] = [
                    each for each in self.diagnoses if each not in by_experiment or self._is_new(each.comparison)
                ]
                return

    def unexplained(self) -> Diagnosis | None:
        """The likeliest suspect for a difference that no experiment has accounted for."""
        found = self.remaining or (None if self.diagnoses or self.times else self.found)
        if found is None or (self.trial.printed and self.diagnoses):
            return None
        suspects = suspects_of(found)
        replayed_at = [diagnosis.suspect.site for diagnosis in self.diagnoses if diagnosis.suspect.replay]
        if suspects and suspects[0].site in replayed_at:
            return None
        # Where the difference never came back, a rare race is as likely as it was.
        cleared = {each for each in self._cleared if each.kind not in _RACES}
        ruled_out = set(self._suspects) if self.remaining else cleared
        if self.remaining is None and self.baseline is not None:
            self.notes.append("The difference did not come back in the experiments, so they confirm nothing.")
        for suspect in suspects:
            if suspect.replay and (replayed := self._replays.get(line_of(suspect.site))):
                return Diagnosis(suspect, found, evidence=replayed.evidence)
            if suspect.intervention not in ruled_out:
                return Diagnosis(suspect, found)
        return None

    def untested(self) -> int:
        confirmed = {diagnosis.suspect.intervention for diagnosis in self.diagnoses}
        return len(self._suspects.keys() - self._cleared - confirmed) if self._tests >= _MOST_TESTS else 0


def _branches(found: Comparison) -> set[tuple[str, int] | None]:
    return {line_of(each.site) for each in suspects_of(found) if each.kind == Kind.CONTROL_FLOW}


def _kind(suspect: Suspect) -> str | None:
    return suspect.intervention.kind if suspect.intervention else None


def _decided_by_clock(found: Comparison) -> Suspect | None:
    """Where the clock decided on a result, as opposed to being measured, or only adding lines to a log."""
    ours, theirs = ({n.site: n.value for n in trace.notes if n.kind == "work"} for trace in (found.a, found.b))
    sites = [site for site in ours | theirs if ours.get(site) != theirs.get(site)]
    if found.files.path == outputs.PRINTED:
        return None
    if sites and found.files.in_place:
        return Suspect(Kind.CONTROL_FLOW, sites[0], "did another amount of work, as the clock decided", DURATIONS)
    readings = Clues(found).notes("clock") if "array" in found.files.kinds else []
    return Suspect(Kind.CLOCK, readings[0].site, _READ_CLOCK, DURATIONS) if readings else None
