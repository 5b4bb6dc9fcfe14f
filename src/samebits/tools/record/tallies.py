"""Sums of digests, for events whose order is left to timing."""

from samebits.formats.trace.model import CLOCK, LOOSE
from samebits.tools.record.memory import hash_text
from samebits.tools.record.session import Session


class Tallies:
    def __init__(self) -> None:
        self._totals: dict[tuple[int, bool], tuple[int, int]] = {}

    def add(self, session: Session, forms: list[int], digests: list[int], in_task: bool) -> None:
        at = 0
        with session.lock:
            for form in forms:
                *_, inputs, outputs = session.forms[form]
                at += len(inputs)
                results = [digests[at + i] for i, row in enumerate(outputs) if row[2] not in (*LOOSE, CLOCK)]
                at += len(outputs)
                count, total = self._totals.get((form, in_task), (0, 0))
                self._totals[form, in_task] = count + 1, (total + hash_text(repr(results))) % 2**64

    def take(self) -> list[list[int]]:
        """The rows since the last call."""
        totals, self._totals = self._totals, {}
        return [[form, *total, in_task] for (form, in_task), total in totals.items()]
