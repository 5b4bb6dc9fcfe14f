"""What to record, and which experiment to run meanwhile. It passes to each process in an environment variable."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from samebits.errors import SettingError
from samebits.launcher import handover

LEVELS = ("op", "step")
# How many recorded Python processes lie above this one.
DEPTH = "SAMEBITS_RECORD_DEPTH"


class Plan(NamedTuple):
    path: str
    # Ops are recorded from step `first` to before step `last`.
    first: int = 0
    last: int | None = None
    # No later step's ops are recorded once there are this many.
    most_ops: int | None = None
    stop_after: int | None = None
    # Hash each input afresh, which shows writes that the dispatcher doesn't.
    thorough: bool = False
    # Rewrite the user's code to see where it walks through sets and draws from generator objects.
    rewrite: bool = False
    # "listing", "workers" or "batch".
    vary: str | None = None
    # A check chose the hash seed, so that its experiments can keep it. The script must not see that.
    hide_hash_seed: bool = False
    # The (kind, file, line) of each intervention to apply. A file of "" stands for every place.
    interventions: tuple[tuple[str, str, int], ...] = ()
    # Those not to apply, although their kind is applied everywhere.
    withheld: tuple[tuple[str, str, int], ...] = ()
    # The name of the clock's log: the first run writes it, and later ones replay it, as it was or shifted to now.
    clock: str | None = None
    shift_clock: bool = False
    # What to do about the files that the run writes: "digest" them, leave "evidence" for a check to do so, or nothing.
    files: str | None = "digest"
    # A file that lists what an earlier run of the same check left behind.
    leftovers: str | None = None
    # A file with the last digests of another run's steps. This run ends at the first step that differs.
    against: str | None = None
    # The op to save and replay: rank, step, name, file, line, number among such ops, and where to write.
    capture: dict[str, Any] | None = None
    # When to save a snapshot: "nonfinite", "spike" and the numbers of steps. And how many to save at most.
    snapshots: tuple[str | int, ...] = ()
    most_snapshots: int = 0
    # What `samebits replay` asks of this run.
    replay: dict[str, Any] | None = None

    def environ(self, environ: Mapping[str, str]) -> dict[str, str]:
        """The environment in which every Python process records itself."""
        handover.require_bootable("Recording a script")
        added = {handover.RECORD: json.dumps(self._asdict()), DEPTH: "0", "PYTHONPATH": handover.python_path(environ)}
        return {**environ, **added}

    @classmethod
    def load(cls, text: str) -> "Plan":
        fields = json.loads(text)
        fields["snapshots"] = tuple(fields["snapshots"])
        return cls(**fields | {name: tuple(map(tuple, fields[name])) for name in ("interventions", "withheld")})


def window(level: str | None, steps: str | range | None) -> tuple[int, int | None]:
    """The steps whose ops are recorded."""
    if level is not None and level not in LEVELS:
        raise SettingError(f"level is {level!r}; give 'op' or 'step'.")
    if steps is None:
        return 0, 0 if level == "step" else None
    if isinstance(steps, range) and steps.step == 1:
        steps = f"{steps.start}:{steps.stop}"
    first, colon, last = steps.partition(":") if isinstance(steps, str) else ("", "", "")
    numbers = all(not part or (part.isascii() and part.isdecimal() and len(part) < 19) for part in (first, last))
    if not (colon and numbers) or (last and int(last) <= int(first or 0)):
        raise SettingError(f"steps is {steps!r}; give A:B with 0 <= A < B, such as 10:12 for steps 10 and 11.")
    return int(first or 0), int(last) if last else None
