"""Walks two streams side by side, and finds its footing again where one ran ops that the other didn't."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from samebits.compare.changes import changes_of
from samebits.trace.model import Event
from samebits.trace.reading import Stream

# Events held while looking for a common point. It bounds the memory that a comparison takes.
_MOST_AHEAD = 100_000


class Gap(NamedTuple):
    """Events that only one run has, at one point."""

    a: list[Event]
    b: list[Event]


class _Side:
    def __init__(self, events: Iterator[Event]) -> None:
        self.events = events
        self.ahead: deque[Event] = deque()

    def take(self) -> Event | None:
        return self.ahead.popleft() if self.ahead else next(self.events, None)

    def give_back(self, events: list[Event]) -> None:
        self.ahead.extendleft(reversed(events))

    def take_in_step(self, step: int) -> Event | None:
        event = self.take()
        if event is not None and event.step != step:
            self.ahead.appendleft(event)
            return None
        return event

    def left_in_step(self, step: int) -> int:
        """Reads ahead to the step's end, or to the limit."""
        ahead = self.ahead
        while len(ahead) < _MOST_AHEAD and (not ahead or ahead[-1].step == step):
            if (event := next(self.events, None)) is None:
                break
            ahead.append(event)
        return len(ahead) - bool(ahead and ahead[-1].step != step)


def events_of(stream: Stream, other: Stream, skipped: int, other_skipped: int, steps: int) -> Iterator[Event]:
    """Those of `steps` steps, less the ops of steps in which the other run recorded none."""
    step, with_ops = -1, False
    for event in stream.events_from(skipped):
        if event.step != step:
            step = event.step
            if step >= steps:
                return
            with_ops = other.has_ops(step + other_skipped)
        if with_ops or not event.form.needs_ops:
            yield event


def align(first: Iterator[Event], second: Iterator[Event]) -> Iterator[tuple[Event, Event] | Gap]:
    left, right = _Side(first), _Side(second)
    parted = False
    while True:
        a, b = left.take(), right.take()
        paired = False
        if a is not None and b is not None and a.step == b.step:
            paired = a.form.key == b.form.key
            same = a.digests == b.digests and a.form.signature == b.form.signature
            if same or (paired and (parted or not changes_of(a, b).firm)):
                yield a, b
                continue
        heads = [event for event in (a, b) if event is not None]
        if not heads:
            return
        left.give_back([a] if a else [])
        right.give_back([b] if b else [])
        step = min(event.step for event in heads)
        if not parted and (extra := _surplus(left, right, step)) is not None:
            yield extra
        elif paired:
            parted = True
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
    for count, event in enumerate(islice(longer.ahead, 1, abs(ours - theirs) + 1), 1):
        if event.form.key == wanted.form.key and not changes_of(event, wanted).firm:
            extra = [longer.ahead.popleft() for _ in range(count)]
            return Gap(extra, []) if longer is left else Gap([], extra)
    return None


def _until_common(left: _Side, right: _Side, step: int) -> Gap:
    """Take events of a step from both sides in turn, up to the nearest point of the program that both reach."""
    sides = left, right
    gap = Gap([], [])
    seen: tuple[dict[str, int], dict[str, int]] = {}, {}
    for _ in range(_MOST_AHEAD):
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
