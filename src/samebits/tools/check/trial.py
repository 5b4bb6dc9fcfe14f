"""The script with its suspects made harmless. An experiment is a run of it that spares some of them."""

from collections.abc import Collection
from typing import Any

from samebits.tools.check import outputs
from samebits.tools.check.runs import Condition, Run, Runner
from samebits.tools.diff.suspect import Pin
from samebits.tools.diff.traces import Comparison
from samebits.tools.record.plan import Plan

# Pins that the recorder doesn't carry out itself: one hash seed, the clock's readings, and those shifted to now.
HASH_SEED: Pin = ("hashseed", "", 0)
CLOCK: Pin = ("clock", "", 0)
DURATIONS: Pin = ("durations", "", 0)
# Each use of these leaves a note, so they can be pinned everywhere before any suspect is known.
_NOTED = ("unseeded", "entropy", "listing", "set", "objects", "hash", "completion", "native")


class Trial:
    def __init__(self, runner: Runner, plan: Plan, conditions: tuple[Condition, Condition]) -> None:
        self.runner, self.plan, self.conditions = runner, plan, conditions
        self.pins: list[Pin] = []
        self.everywhere: tuple[str, ...] = ()
        # Whether the numbers that the script prints count too.
        self.printed = False
        self._logs = 0

    def pin_everywhere(self) -> None:
        # With `os.urandom` fixed, a script that logs at random would print the same, which shows nothing.
        self.everywhere = tuple(what for what in _NOTED if not (self.printed and what == "entropy"))
        self.plan = self.plan._replace(rewrite=True, thorough=True)

    def pin_by_line_only(self) -> None:
        """For a script that can't bear being rewritten, or having every generator seeded."""
        self.everywhere = ()
        self.plan = self.plan._replace(rewrite=False)

    def forget_clock(self) -> None:
        self._logs = self.runner.count

    def run(
        self, purpose: str, which: int, spared: Collection[Pin] = (), against: Run | None = None, **changed: Any
    ) -> Run:
        """`which` of the two conditions it has. With `against`, it ends once it has parted from that run."""
        condition = self.conditions[which]._replace(**changed)
        pins = [pin for pin in self.pins if pin not in spared]
        if HASH_SEED in self.pins:
            seed = self.conditions[HASH_SEED in spared].hash_seed
            condition = condition._replace(hash_seed=seed, pass_on_hash_seed=True)
        plan = self.plan._replace(
            pins=(*pins, *((what, "", 0) for what in self.everywhere)),
            spared=tuple(spared),
            against=None if against is None else against.ends_of_steps,
        )
        if CLOCK not in spared and {CLOCK, DURATIONS} & {*pins}:
            plan = plan._replace(clock=str(self.runner.folder / f"clock{self._logs}"), shift_clock=CLOCK not in pins)
        return self.runner.run(purpose, condition, plan)

    def compare(self, a: Run, b: Run) -> Comparison:
        return outputs.compare(a, b, self.printed)
