"""Walks two streams side by side, and aligns them again where one ran ops that the other didn't."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from samebits.formats.trace.model import Event
from samebits.tools.diff.changes import changes_of

# Events held while looking for a common point. It bounds the memory that a comparison takes.
MOST_AHEAD = 100_000


class Gap(NamedTuple):
    """Events that only one run has, at one point."""

    a: list[Event]
    b: list[Event]


def _identity(event: Event) -> tuple[str, bytes]:
    """The same for two events at one point of the program that have no definite difference."""
    form, digests = event.form, event.digests
    return form.key, digests if form.strict is None else b"".join(digests[8 * at : 8 * at + 8] for at in form.strict)


class _Side:
    def __init__(self, events: Iterator[Event]) -> None:
        self.events = events
        self.ahead: deque[Event] = deque()
        self.taken = 0
        # The places of the events ahead, as far as `_indexed`, so that no search passes over an event twice.
        self._places: dict[tuple[str, bytes], deque[int]] = {}
        self._indexed = 0

    def take(self) -> Event | None:
        event = self.ahead.popleft() if self.ahead else next(self.events, None)
        self.taken += event is not None
        return event

    def give_back(self, events: list[Event]) -> None:
        self.ahead.extendleft(reversed(events))
        self.taken -= len(events)

    def take_in_step(self, step: int) -> Event | None:
        event = self.take()
        if event is not None and event.step != step:
            self.give_back([event])
            return None
        return event

    def left_in_step(self, step: int) -> int:
        """Reads ahead to the step's end, or to the limit."""
        ahead = self.ahead
        while len(ahead) < MOST_AHEAD and (not ahead or ahead[-1].step == step):
            if (event := next(self.events, None)) is None:
                break
            ahead.append(event)
        return len(ahead) - bool(ahead and ahead[-1].step != step)

    def distance_to(self, wanted: Event) -> int | None:
        """How many events lie before the next one, after the first, that is like this one."""
        end = self.taken + len(self.ahead)
        if self._indexed <= self.taken or len(self._places) > 2 * MOST_AHEAD:
            self._places, self._indexed = {}, self.taken
        fresh = list(islice(reversed(self.ahead), end - self._indexed))
        for place, event in enumerate(reversed(fresh), self._indexed):
            self._places.setdefault(_identity(event), deque()).append(place)
        self._indexed = end
        places = self._places.get(_identity(wanted), deque())
        while places and places[0] <= self.taken:
            places.popleft()
        return places[0] - self.taken if places else None


def align(first: Iterator[Event], second: Iterator[Event]) -> Iterator[tuple[Event, Event] | Gap]:
    left, right = _Side(first), _Side(second)
    diverged = False
    while True:
        a, b = left.take(), right.take()
        paired = False
        if a is not None and b is not None and a.step == b.step:
            paired = a.form.key == b.form.key
            same = a.digests == b.digests and a.form.signature == b.form.signature
            if same or (paired and (diverged or not changes_of(a, b).definite)):
                yield a, b
                continue
        heads = [event for event in (a, b) if event is not None]
        if not heads:
            return
        left.give_back([a] if a else [])
        right.give_back([b] if b else [])
        step = min(event.step for event in heads)
        if not diverged and (extra := _surplus(left, right, step)) is not None:
            yield extra
        elif paired:
            diverged = True
        else:
            gap = _until_common(left, right, step)
            # The same ops from edited lines, or from the two arms of a branch.
            if [event.form.name for event in gap.a] == [event.form.name for event in gap.b]:
                yield from zip(*gap, strict=True)
            else:
                yield gap


def _surplus(left: _Side, right: _Side, step: int) -> Gap | None:
    """Extra events on the longer side that end at the very event which the other is at.

    An extra evaluation passes through the same lines as training does, so only the digests tell them apart.
    """
    ours, theirs = left.left_in_step(step), right.left_in_step(step)
    if not (ours and theirs):
        return None
    longer, wanted = (left, right.ahead[0]) if ours > theirs else (right, left.ahead[0])
    count = longer.distance_to(wanted)
    if count is None or count > abs(ours - theirs):
        return None
    extra = [event for _ in range(count) if (event := longer.take())]
    return Gap(extra, []) if longer is left else Gap([], extra)


def _until_common(left: _Side, right: _Side, step: int) -> Gap:
    """Take events of a step from both sides in turn, up to the nearest point of the program that both reach."""
    sides = left, right
    gap = Gap([], [])
    seen: tuple[dict[str, int], dict[str, int]] = {}, {}
    for _ in range(MOST_AHEAD):
        moved = False
        for this, that in ((0, 1), (1, 0)):
            if (event := sides[this].take_in_step(step)) is None:
                continue
            moved = True
            if (at := seen[that].get(event.form.key)) is not None:
                sides[this].give_back([event])
                sides[that].give_back(list(islice(gap[that], at, None)))
                del gap[that][at:]
                return gap
            seen[this].setdefault(event.form.key, len(gap[this]))
            gap[this].append(event)
        if not moved:
            break
    return gap
