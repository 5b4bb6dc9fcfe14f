"""Which steps get a snapshot. It needs no torch."""

import math
import operator
import statistics
from collections import deque
from collections.abc import Iterable

from samebits.errors import SettingError
from samebits.mode.settings import checked_integer

Given = str | int | Iterable[str | int] | None

KINDS = ("nonfinite", "spike")
_MOST_BY_DEFAULT = 3
_HISTORY, _LEAST_HISTORY, _SHORT_HISTORY, _RECENT = 32, 5, 16, 8


def checked(snapshot: Given, most: int | None) -> tuple[tuple[str | int, ...], int]:
    """The kinds and steps, and how many snapshots may be saved."""
    items = snapshot.split(",") if isinstance(snapshot, str) else snapshot
    given = () if items is None else items if isinstance(items, Iterable) else (items,)
    triggers = tuple(dict.fromkeys(map(_trigger, given)))
    if most is None:
        return triggers, max(_MOST_BY_DEFAULT, len(triggers))
    if not triggers:
        raise SettingError("A limit on snapshots is given, but none is asked for. Ask for some, such as 'nonfinite'.")
    most, steps = checked_integer("max_snapshots", most, 1, 10**6), sum(each not in KINDS for each in triggers)
    if most < (needed := steps + (steps < len(triggers))):
        raise SettingError(f"max_snapshots is {most}, but {','.join(map(str, triggers))} needs {needed}. Raise it.")
    return triggers, most


def _trigger(item: object) -> str | int:
    if isinstance(item, str):
        if (word := item.strip()) in KINDS:
            return word
        if word.isascii() and word.isdecimal() and len(word) < 19:
            return int(word)
    elif hasattr(item, "__index__") and not isinstance(item, bool) and (step := operator.index(item)) >= 0:
        return step
    raise SettingError(
        f"{item!r:.40} says nothing on when to take a snapshot; give nonfinite, spike or a step's number from 0, "
        "or several, as in nonfinite,spike,4000."
    )


class Budget:
    """Spikes leave room for the first step that is not finite, and both for the steps that were named."""

    def __init__(self, triggers: tuple[str | int, ...], most: int) -> None:
        self.kinds = {each for each in triggers if isinstance(each, str)}
        self.steps = {each for each in triggers if isinstance(each, int)}
        self._left = most
        self._awaits_nonfinite = "nonfinite" in self.kinds

    def allows(self, kind: str) -> bool:
        reserved = len(self.steps) + (kind == "spike" and self._awaits_nonfinite)
        return kind in self.kinds and self._left > reserved

    def spend(self, reason: str) -> None:
        self._left -= 1
        self._awaits_nonfinite &= reason != "nonfinite"


class Losses:
    """The last steps' values of one loss."""

    def __init__(self) -> None:
        self._last: deque[float] = deque(maxlen=_HISTORY)
        # How many backward passes the last step had.
        self.passes = 0

    def usual(self) -> float | None:
        return statistics.median(self._last) if self._last else None

    def is_spike(self, loss: float) -> bool:
        """Well above each recent loss, and six deviations above their median. A short history asks for more."""
        if len(self._last) < _LEAST_HISTORY:
            return False
        top = max(list(self._last)[-_RECENT:])
        if not loss > top + abs(top) * (2 if len(self._last) < _SHORT_HISTORY else 0.25):
            return False
        median = statistics.median(self._last)
        return loss > median + 6 * 1.4826 * statistics.median(abs(each - median) for each in self._last)

    def add(self, loss: float, passes: int) -> None:
        self.passes = passes
        if math.isfinite(loss):
            self._last.append(loss)
