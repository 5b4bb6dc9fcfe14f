"""The script with a set of interventions. An experiment is a run of it that withholds some of them."""

from collections.abc import Collection
from typing import Any

from samebits.tools.check import outputs
from samebits.tools.check.runs import Condition, Run, Runner
from samebits.tools.diff.suspect import Intervention
from samebits.tools.diff.traces import Comparison
from samebits.tools.record.plan import Plan

# Interventions that no hook applies: one hash seed, the clock's readings replayed, and those shifted to the present.
HASH_SEED = Intervention("hashseed")
CLOCK = Intervention("clock")
DURATIONS = Intervention("durations")
# The recorder notes each line that these affect, so they can be applied everywhere before any suspect is known.
_NOTED = ("unseeded", "entropy", "listing", "set", "objects", "hash", "completion", "native")


class Trial:
    def __init__(self, runner: Runner, plan: Plan, conditions: tuple[Condition, Condition]) -> None:
        self.runner, self.plan, self.conditions = runner, plan, conditions
        self.interventions: list[Intervention] = []
        self.everywhere: tuple[str, ...] = ()
        # Whether the numbers that the script prints count too.
        self.printed = False
        self._logs = 0

    def intervene_everywhere(self) -> None:
        # With `os.urandom` fixed, a script that logs at random would print the same, which shows nothing.
        self.everywhere = tuple(what for what in _NOTED if not (self.printed and what == "entropy"))
        self.plan = self.plan._replace(rewrite=True, thorough=True)

    def intervene_by_line_only(self) -> None:
        """For a script that fails when it is rewritten, or when every generator is seeded."""
        self.everywhere = ()
        self.plan = self.plan._replace(rewrite=False)

    def forget_clock(self) -> None:
        """The next run logs the clock's readings afresh, for later ones to replay."""
        self._logs = self.runner.count

    def run(
        self,
        purpose: str,
        which: int,
        withheld: Collection[Intervention] = (),
        against: Run | None = None,
        **changed: Any,
    ) -> Run:
        """Run under `conditions[which]`. With `against`, stop at the first step that differs from that run's."""
        condition = self.conditions[which]._replace(**changed)
        interventions = [each for each in self.interventions if each not in withheld]
        if HASH_SEED in self.interventions:
            seed = self.conditions[HASH_SEED in withheld].hash_seed
            condition = condition._replace(hash_seed=seed, pass_on_hash_seed=True)
        plan = self.plan._replace(
            interventions=(*interventions, *(Intervention(what) for what in self.everywhere)),
            withheld=tuple(withheld),
            against=None if against is None or self.runner.to_the_end else against.ends_of_steps,
        )
        if CLOCK not in withheld and {CLOCK, DURATIONS} & {*interventions}:
            plan = plan._replace(
                clock=str(self.runner.folder / f"clock{self._logs}"), shift_clock=CLOCK not in interventions
            )
        return self.runner.run(purpose, condition, plan)

    def compare(self, a: Run, b: Run) -> Comparison:
        return outputs.compare(a, b, self.printed)
