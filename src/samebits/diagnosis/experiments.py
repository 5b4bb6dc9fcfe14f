"""Reruns two runs that differ, with one thing changed, to find which suspect is to blame."""

import json
from dataclasses import dataclass, field
from typing import Any

from samebits.compare import traces
from samebits.compare.explain import suspects_of
from samebits.compare.suspect import Suspect
from samebits.compare.text import counted
from samebits.compare.traces import Comparison
from samebits.diagnosis.runs import Condition, Runner
from samebits.recorder.plan import Plan
from samebits.trace.model import Site

MOST_OPS = 1_000_000
_MOST_SUSPECTS = 6
# A race can come out the same twice by luck, so an experiment goes on well past the first difference.
_STEPS_AFTER = 20
_RACES = ("completion", "shared", "objects")
_DONE = {
    "unseeded": "that generator seeded",
    "entropy": "those bytes fixed",
    "seed": "that seed fixed",
    "listing": "that listing sorted",
    "set": "that set sorted",
    "objects": "that set sorted",
    "hash": "that hash fixed",
    "completion": "the results taken in order",
    "serial": "the workers run one at a time",
    "shared": "that thread's draws kept apart",
    "uninitialised": "that memory zeroed",
    "leftover": "that file hidden",
    "benchmark": "cudnn.benchmark off",
}


@dataclass
class Finding:
    comparison: Comparison
    suspect: Suspect | None
    confirmed: bool = False
    evidence: list[str] = field(default_factory=list)
    reproducer: str | None = None


class Experiments:
    def __init__(
        self, runner: Runner, conditions: tuple[Condition, Condition], plan: Plan, found: Comparison, matched_once: bool
    ) -> None:
        self.runner, self.conditions, self.plan, self.found = runner, conditions, plan, found
        self._limit = plan.stop_after
        self._tried: set[object] = set()
        self._acquitted: set[object] = set()
        # Why a replay confirmed nothing.
        self._replayed: str | None = None
        self.first_pins = plan.pins
        self._matched_once = matched_once
        self._aim(found)

    @property
    def racy(self) -> bool:
        """Whether two runs might match by luck."""
        return any(suspect.pin in _RACES or _gathers(suspect) for suspect in self.suspects)

    @property
    def runs(self) -> int:
        """How many must match for a cure to count. A fault with few outcomes, as a coin's, often repeats by luck."""
        if self._matched_once or self.difference.changes is None or self.difference.gaps:
            return 4
        return 2 + (self.racy or sum(bool(suspect.pin) for suspect in self.suspects) > 1)

    def _aim(self, found: Comparison) -> None:
        assert found.difference is not None
        self.found, self.difference, step = found, found.difference, found.difference.step
        self.suspects = suspects_of(found)
        if step is not None:
            horizon = min(step + _STEPS_AFTER, self._limit or step + _STEPS_AFTER)
            self.plan = self.plan._replace(stop_after=horizon)

    def rerun(self, purpose: str, plan: Plan, runs: int = 2, **changed: Any) -> Comparison | str:
        """The first comparison that isn't identical, or else the last. If a run fails, the end of its output."""
        made = []
        for number in range(runs):
            made.append(self.runner.run(purpose, self.conditions[min(number, 1)]._replace(**changed), plan))
            if made[-1].failure:
                return made[-1].last_output().rpartition("\n")[2] or made[-1].failure
            if number:
                found = traces.compare(made[0].trace, made[-1].trace)
                if found.verdict != "identical":
                    break
        return found

    def _look_again(self, purpose: str, plan: Plan) -> bool:
        found = self.rerun(purpose, plan, runs=3)
        if isinstance(found, str) or found.difference is None:
            return False
        self.plan = plan
        self._aim(found)
        return True

    def narrow(self) -> None:
        """From a step to an op. A race may move, so this follows it a little."""
        for _ in range(3):
            step = self.difference.step
            if self.difference.with_ops or step is None:
                return
            window = self.plan._replace(first=max(step - 1, 0), last=None, most_ops=MOST_OPS)
            if not self._look_again(f"recording the ops of step {step}", window):
                return

    def find_cause(self) -> Finding:
        return (
            self._test_suspects()
            or self._look_closer()
            or self._look_past_memory()
            or self._try_one_at_a_time()
            or self._try_one_hash_seed()
            or self._likeliest()
        )

    def _look_closer(self) -> Finding | None:
        plan = self.plan._replace(thorough=True, rewrite=True)
        return self._test_suspects() if self._look_again("watching sets and hidden writes", plan) else None

    def _look_past_memory(self) -> Finding | None:
        """Zeroing uninitialised memory cured nothing. With it zeroed, what wrote there or read it comes into view."""
        pins = _pins([suspect for suspect in self.suspects if suspect.kind == "uninitialised"])
        plan = self.plan._replace(pins=self.plan.pins + pins)
        return self._test_suspects() if pins and self._look_again("with that memory zeroed", plan) else None

    def _try_one_at_a_time(self) -> Finding | None:
        """It would hide any other race too, so it comes after their own experiments."""
        suspect = next((each for each in self.suspects if _gathers(each)), None)
        if suspect is None or not self._goes_with([suspect._replace(pin="serial")]):
            return None
        return self._confirmed(suspect._replace(pin="serial"), "the difference is gone")

    def _try_one_hash_seed(self) -> Finding | None:
        """For a set that is walked where we can't see it, as inside a library."""
        first, second = (condition.hash_seed for condition in self.conditions)
        likeliest = next((each for each in self.suspects if not each.pin), None)
        if first == second or self.conditions[0].launcher is not None or (likeliest and likeliest.replay):
            return None
        found = self.rerun("with one hash seed", self.plan, runs=3, hash_seed=first or 0, pass_on_hash_seed=True)
        if isinstance(found, str) or found.verdict != "identical":
            return None
        # A coin that fell the same way three times must not pass for the hash seed.
        other = self.rerun("with the other hash seed", self.plan, runs=3, hash_seed=second, pass_on_hash_seed=True)
        if isinstance(other, str) or other.verdict != "identical":
            return None
        if traces.compare(found.a, other.a).verdict != "different":
            return None
        summary = "got values that depend on the hash seed, from a set or a hash() before this line"
        suspect = Suspect("hash_seed", likeliest.site if likeliest else self.difference.form.site, summary)
        return Finding(self.found, suspect, True, ["Confirmed: runs with one hash seed match, and with two differ."])

    def _test_suspects(self) -> Finding | None:
        suspects = [suspect for suspect in self.suspects if _key(suspect) not in self._tried]
        for suspect in [suspect for suspect in suspects if suspect.replay][:2]:
            if (finding := self._replay(suspect)) is not None:
                return finding
        pinnable = [suspect for suspect in suspects if suspect.pin and suspect.site]
        if not pinnable:
            return None
        self._tried.update(map(_key, pinnable))
        if self._goes_with(pinnable[:1]):
            return self._confirmed(pinnable[0], "the difference is gone")
        # Two faults may feed one tensor, so that neither cures it alone.
        everything = [suspect for suspect in self.suspects if suspect.pin and suspect.site]
        if len(everything) > 1 and self._goes_with(everything):
            for suspect in [*pinnable[1:_MOST_SUSPECTS], pinnable[0]]:
                if self._goes_with([other for other in everything if other != suspect]) is False:
                    return self._confirmed(
                        suspect, "and other suspects ruled out, the difference goes; without, it stays"
                    )
                self._acquitted.add(_key(suspect))
        else:
            self._acquitted.update(map(_key, pinnable))
        return None

    def _confirmed(self, suspect: Suspect, outcome: str) -> Finding:
        return Finding(self.found, suspect, True, [f"Confirmed: with {_DONE[suspect.pin or '']}, {outcome}."])

    def _goes_with(self, suspects: list[Suspect]) -> bool | None:
        """Whether the difference goes once the suspects are made harmless. None if a run failed."""
        pins = _pins(suspects)
        plan = self.plan._replace(pins=self.plan.pins + pins)
        found = self.rerun(f"with {', '.join(dict.fromkeys(_DONE[pin[0]] for pin in pins))}", plan, runs=self.runs)
        if isinstance(found, str) or found.verdict == "inconclusive":
            return None
        old, new = self.difference, found.difference
        if new is None:
            return True
        # Another fault may show later. The same one moving later shows at the same line.
        later = new.step is not None and old.step is not None and (new.step, new.position) > (old.step, old.position)
        return (
            later and new.with_ops and not (self.racy or self.runs > 3) and _line(new.form.site) != _line(old.form.site)
        )

    def _replay(self, suspect: Suspect) -> Finding | None:
        assert suspect.replay is not None
        self._tried.add(_key(suspect))
        form, step, number = suspect.replay
        folder = self.runner.folder / "reproducer"
        answer = self.runner.folder / f"probe{self.runner.count}.json"
        file, line = _line(form.site) or (None, None)
        target = {"name": form.name, "step": step, "file": file, "line": line, "number": number}
        target |= {"rank": self.difference.a.rank, "folder": str(folder), "answer": str(answer)}
        plan = self.plan._replace(capture=target, stop_after=step + 1)
        self.runner.run(f"replaying {form.name} on its saved inputs", self.conditions[0], plan)
        probed = json.loads(answer.read_text()) if answer.exists() else {}
        if probed.get("raised") or probed.get("distinct", 0) < 2:
            self._replayed = probed.get("raised") or probed.get("summary")
            return None
        evidence = [f"Confirmed: replayed on its saved inputs, it {probed['summary']}."]
        if probed["kernels"]:
            evidence.append(f"GPU kernels: {', '.join(name[:80] for name in probed['kernels'][:4])}")
        return Finding(self.found, suspect, True, evidence, probed.get("reproducer"))

    def _likeliest(self) -> Finding:
        left = [suspect for suspect in self.suspects if _key(suspect) not in self._acquitted]
        finding = Finding(self.found, next(iter(left), None))
        if finding.suspect is not None and finding.suspect.replay and self._replayed:
            finding.evidence.append(f"Replayed in one process on its saved inputs: {self._replayed}.")
        if self._acquitted:
            finding.evidence.append(f"Experiments on {counted(len(self._acquitted), 'other suspect')} did not cure it.")
        return finding


def _gathers(suspect: Suspect) -> bool:
    return suspect.kind == "completion_order" and suspect.pin is None


def _pins(suspects: list[Suspect]) -> tuple[tuple[str, str, int], ...]:
    return tuple((each.pin, each.site.file, each.site.line) for each in suspects if each.pin and each.site)


def _line(site: Site | None) -> tuple[str, int] | None:
    return site and (site.file, site.line)


def _key(suspect: Suspect) -> object:
    return suspect.kind, _line(suspect.site)
