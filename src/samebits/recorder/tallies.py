"""Sums of digests, for events whose order is left to timing."""

from samebits.recorder.memory import hash_text
from samebits.recorder.session import Session
from samebits.trace.model import LOOSE


class Tallies:
    def __init__(self) -> None:
        self._totals: dict[int, tuple[int, int]] = {}

    def add(self, session: Session, forms: list[int], digests: list[int]) -> None:
        at = 0
        with session.lock:
            for form in forms:
                *_, inputs, outputs = session.forms[form]
                at += len(inputs)
                results = [digests[at + i] for i, row in enumerate(outputs) if row[2] not in LOOSE]
                at += len(outputs)
                count, total = self._totals.get(form, (0, 0))
                self._totals[form] = count + 1, (total + hash_text(repr(results))) % 2**64

    def rows(self) -> list[list[int]]:
        return [[form, *total] for form, total in self._totals.items()]
