"""The streams that one process wrote in two runs, and which of their events can be compared."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from typing import NamedTuple

from samebits.formats.trace.model import MARKS, SAVES, Event, Form
from samebits.formats.trace.reading import Stream
from samebits.tools.diff.alignment import MOST_AHEAD, Gap, align

_NO_LIMIT = 2**63


class Pair(NamedTuple):
    a: Stream
    b: Stream
    # Steps of a run that lie before the other's first, as when that one resumed from a checkpoint.
    skipped: tuple[int, int] = (0, 0)
    # Whether to leave the ops out, and compare only batches, losses, gradients, weights and results.
    outline: bool = False
    # Whether to compare what the script reads and saves.
    results: bool = True

    @property
    def steps(self) -> tuple[int, int]:
        return self.a.steps - self.skipped[0], self.b.steps - self.skipped[1]

    @property
    def whole(self) -> bool:
        return self.a.end == self.b.end == "finished"

    def has_ops(self, step: int) -> bool:
        return not self.outline and self.a.has_ops(step + self.skipped[0]) and self.b.has_ops(step + self.skipped[1])

    def aligned(self) -> Iterator[tuple[Event, Event] | Gap]:
        wanted = cache(self._wanted)
        first, second = (self._events(*side, wanted) for side in zip((self.a, self.b), self.skipped, strict=True))
        return align(*_past_setting_up(first, second)) if any(self.skipped) else align(first, second)

    def _events(self, stream: Stream, skipped: int, wanted: Callable[[Form, bool], bool]) -> Iterator[Event]:
        # A stream that ends early holds only a part of its last step.
        steps = _NO_LIMIT if self.whole else min(self.steps) + 1
        step, with_ops = -1, False
        for event in stream.events_from(skipped):
            if event.step != step:
                step = event.step
                if step >= steps:
                    return
                with_ops = self.has_ops(step)
            if wanted(event.form, with_ops):
                yield event

    def _wanted(self, form: Form, with_ops: bool) -> bool:
        if form.kind == "result" and not self.results and form.name not in MARKS:
            return False
        if any(self.skipped) and _is_bookkeeping(form):
            return False
        if (self.a.version == 1) != (self.b.version == 1) and form.name in (*SAVES, "Tensor.item"):
            return False
        # Version 1 has the values that leave torch only where it has ops.
        if form.name.startswith("Tensor.") and 1 in (self.a.version, self.b.version):
            return with_ops
        return with_ops or form.phase == "step"


def _is_bookkeeping(form: Form) -> bool:
    """A library's own work outside the model, such as the running loss that a trainer starts anew on resuming."""
    outside = form.kind in ("op", "result") and not form.module and form.phase != "backward" and form.name not in MARKS
    return outside and form.site is not None and form.site.via is not None


def _past_setting_up(first: Iterator[Event], second: Iterator[Event]) -> tuple[Iterator[Event], Iterator[Event]]:
    """Begin where both runs start their first forward pass. Until then one sets up, and the other logs and saves."""
    heads: list[deque[Event]] = []
    for events in (first, second):
        heads.append(deque(maxlen=MOST_AHEAD))
        for event in events:
            if event.form.kind != "start":
                heads[-1].append(event)
            if event.form.kind in ("loss", "gradients", "weights") or event.step:
                break
    shared = 1
    for count, (a, b) in enumerate(zip(*map(reversed, heads), strict=False), 1):
        if a.form.key != b.form.key:
            break
        shared = count
        if a.form.kind == "batch":
            break
    return chain(list(heads[0])[-shared:], first), chain(list(heads[1])[-shared:], second)


def resumed(a: Stream, b: Stream) -> Pair:
    """If one run starts from the weights that the other had after some step, compare them from there."""
    for whole, later in ((a, b), (b, a)):
        start = next((event for event in later if event.form.kind == "start" or event.step), None)
        if start is None or start.form.kind != "start":
            continue
        for event in whole:
            if event.digests == start.digests and event.form.kind == "start":
                break
            if event.digests == start.digests and event.form.kind == "weights" and event.step + 1 < whole.steps:
                return Pair(a, b, (event.step + 1, 0) if whole is a else (0, event.step + 1))
    return Pair(a, b)
