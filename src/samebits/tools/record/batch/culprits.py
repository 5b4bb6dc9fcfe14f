"""Walks back from a result that changed with the batch to the op where the change began."""

import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

from samebits.tools.record import schemas
from samebits.tools.record.batch import slices
from samebits.tools.record.batch.findings import Reason
from samebits.tools.record.batch.graph import Graph, Op, Where
from samebits.tools.record.batch.rows import Change

# Runs the call on some rows and gives its graph, which keeps the results at a place.
Rerun = Callable[[list[int], Where], Graph]


class Culprit(NamedTuple):
    reason: Reason
    op: Op | None = None
    confirmed: bool = False

    @property
    def rank(self) -> tuple[int, bool, int]:
        """Of several, the lowest is named. A draw that is tied to its place can look like mixing, so it is first."""
        order = ("draws", "mixing", "rounding", "unknown")
        return order.index(self.reason), not self.confirmed, self.op.time if self.op else sys.maxsize


class Comparison:
    """The graph of a changed batch, held against the whole batch's."""

    def __init__(self, ours: Graph, whole: Graph, change: Change, count: int) -> None:
        self._ours, self._whole, self._change, self._count = ours, whole, change, count
        self._known: dict[Op, bool | None] = {}

    def _twin(self, op: Op) -> Op | None:
        alike = [other for other in self._whole.at[op.where] if other.schema is op.schema]
        return alike[min(op.number, len(alike)) - 1] if alike else None

    def _matches(self, op: Op) -> bool | None:
        """Whether the whole batch computed the same values at that line. None if nothing there can be compared."""
        if op not in self._known:
            others = [*filter(None, [self._twin(op)]), *self._whole.at[op.where]]
            found = [self._occurs(result, others) for result in op.results]
            self._known[op] = False if False in found else True if found and all(found) else None
        return self._known[op]

    def _occurs(self, result: slices.Hashes, others: list[Op]) -> bool | None:
        found = None
        for theirs in (each for other in others for each in other.results):
            if verdict := slices.occurs(result, theirs, self._change, self._count):
                return True
            found = found if verdict is None else False
        return found

    def culprit(self, last: list[Op], rerun: Rerun) -> Culprit:
        """`last` wrote the result that changed. Without them, any op may have led to it."""
        for draw in [op for op in _behind(last or self._ours.ops, lambda _: True) if op.draws]:
            # A draw that all rows share is the same in any batch.
            if (twin := self._twin(draw)) and [x.shape for x in draw.results] != [x.shape for x in twin.results]:
                return Culprit("draws", draw, bool(last))
        differing = [op for op in self._suspects(last) if self._matches(op) is False]
        if not differing or differing[0].schema.role == schemas.ENTERS:
            # The result went through NumPy or a list.
            last, differing = [], [op for op in self._ours.ops if self._matches(op) is False]
        # Indices into the batch differ with no harm, as those of an expert's tokens do.
        op = next((op for op in differing if op.is_floating), differing[0] if differing and last else None)
        if op is None or op.schema.role == schemas.ENTERS:
            return Culprit("unknown")
        before = [each for each in self._suspects(op.parents) if each.schema.role != schemas.VIEW]
        unseen = [each for each in before if each.is_floating and not each.schema.moves]
        reason = self._reason(op, rerun)
        confirmed = not unseen and reason != "unknown" and (bool(last) or reason == "rounding")
        return Culprit(reason if confirmed or reason == "rounding" else "unknown", op, confirmed)

    def _suspects(self, last: list[Op]) -> list[Op]:
        return _behind(last, lambda op: not self._matches(op))

    def _reason(self, op: Op, rerun: Rerun) -> Reason:
        twin = self._twin(op)
        if op.draws:
            return "draws"
        if op.normalises_batch or (twin is not None and twin.normalises_batch):
            return "mixing"
        if twin is not None and self._sums_batch_away(op, twin):
            return "mixing"
        at = self._ours.at[op.where].index(op)
        again = rerun(self._change.rows, op.where).at[op.where][at : at + 1]
        theirs = [x for other in rerun(list(range(self._count)), op.where).at[op.where] for x in other.values]
        if not again or len(again[0].values) != len(op.results):
            return "unknown"
        changed = [self._occurs(result, self._whole.at[op.where]) for result in op.results].index(False)
        if any(slices.is_rounding(again[0].values[changed], x, self._change, self._count) for x in theirs):
            return "rounding"
        return "unknown" if twin is None else "mixing"

    def _sums_batch_away(self, op: Op, twin: Op) -> bool:
        """As a mean over the batch does, which may change by as little as rounding would."""
        pairs = zip(op.input_shapes, twin.input_shapes, strict=False)
        rows, count = len(self._change.rows), self._count
        shrank = any(x * count == y * rows and x != y for a, b in pairs for x, y in zip(a, b, strict=False))
        return shrank and [x.shape for x in op.results] == [x.shape for x in twin.results] and not op.schema.written


def _behind(last: Iterable[Op], follow: Callable[[Op], bool]) -> list[Op]:
    """In the order in which they ran."""
    seen, waiting = set(), list(last)
    while waiting:
        if (op := waiting.pop()) not in seen and follow(op):
            seen.add(op)
            waiting += op.parents
    return sorted(seen, key=lambda op: op.time)
