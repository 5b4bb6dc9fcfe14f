"""Finds the first difference between the streams that one rank wrote in two runs."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from samebits.compare.alignment import Gap, align, events_of
from samebits.compare.changes import Changes, changes_of
from samebits.trace.model import LOOSE, UNCOMPARED, Event, Form, Site
from samebits.trace.reading import Stream

_NO_LIMIT = 2**63


@dataclass
class Difference:
    a: Stream
    b: Stream
    # The first run's, unless only the second has one.
    form: Form
    # As the first run counts. None for what ran in no fixed order.
    step: int | None
    # None if the runs did different things, and not one thing with different values.
    changes: Changes | None
    events: tuple[Event, Event] | None = None
    # For ordering within a step, and across ranks.
    position: tuple[int, int] = (0, 0)
    with_ops: bool = True
    # How many events of this name and line came earlier in the step.
    number: int = 0
    batches: int = 0
    # The latest stretches that only one run had.
    gaps: list[Gap] = field(default_factory=list)
    # Raw kernels that wrote different bytes into fresh buffers from equal inputs, with their numbers.
    raw_kernels: list[tuple[Event, int]] = field(default_factory=list)


@dataclass
class Outcome:
    difference: Difference | None = None
    steps: int = 0
    ops: int = 0
    values: int = 0
    # The last step whose ops were compared, if later ones have none.
    ops_until: int | None = None
    extra: int = 0
    extra_site: Site | None = None
    loose: int = 0
    unreadable: set[str] = field(default_factory=set)


class Pair(NamedTuple):
    a: Stream
    b: Stream
    # Steps of a run that lie before the other's first, as when that one resumed from a checkpoint.
    skipped: tuple[int, int] = (0, 0)

    @property
    def steps(self) -> tuple[int, int]:
        return self.a.steps - self.skipped[0], self.b.steps - self.skipped[1]

    def aligned(self) -> Iterator[tuple[Event, Event] | Gap]:
        whole = self.a.end == self.b.end == "finished"
        # A stream that ends early holds only a part of its last step.
        steps = _NO_LIMIT if whole else min(self.steps) + 1
        first, second = self.skipped
        return align(events_of(self.a, self.b, first, second, steps), events_of(self.b, self.a, second, first, steps))


class _Walk:
    def __init__(self, pair: Pair) -> None:
        self.pair, self.outcome = pair, Outcome()
        self.step = -1
        self.counts: dict[Form, int] = {}
        self.totals: dict[Form, int] = {}
        self.gaps: list[Gap] = []
        self.raw_kernels: list[tuple[Event, int]] = []
        # The last gap, if nothing has matched since.
        self.open_gap: Difference | None = None
        self.last_write: Difference | None = None
        # Batches and results that only one run had after the last step, by their point of the program.
        self.last_readings: dict[str, Difference] = {}

    def begin_step(self, step: int) -> None:
        for form, count in self.counts.items():
            self.totals[form] = self.totals.get(form, 0) + count
        self.step, self.counts = step, {}

    def number_of(self, form: Form) -> int:
        place = form.site and form.site[:2]
        return sum(n for f, n in self.counts.items() if f.name == form.name and (f.site and f.site[:2]) == place)

    def difference(self, event: Event, changes: Changes | None = None, other: Event | None = None) -> Difference:
        a, b, skipped = self.pair
        collectives = sum(count for form, count in self.counts.items() if form.kind == "collective")
        return Difference(
            a,
            b,
            event.form,
            event.step + skipped[0],
            changes,
            None if other is None else (event, other),
            (collectives, sum(self.counts.values())),
            a.has_ops(event.step + skipped[0]) and b.has_ops(event.step + skipped[1]),
            self.number_of(event.form),
            sum(n for counts in (self.totals, self.counts) for form, n in counts.items() if form.kind == "batch"),
            list(self.gaps),
            list(self.raw_kernels),
        )

    def run(self) -> Difference | None:
        for item in self.pair.aligned():
            if isinstance(item, Gap):
                if self.take_gap(item):
                    return self.open_gap
                continue
            a, b = item
            if a.step != self.step:
                self.begin_step(a.step)
            form = a.form
            if a.digests != b.digests or form.signature != b.form.signature:
                changes = changes_of(a, b)
                if changes.firm:
                    return self.difference(a) if _forks(a, b) else self.difference(a, changes, b)
                self.take_loose(a, changes)
            self.counts[form] = self.counts.get(form, 0) + 1
            self.open_gap = None
        # No later weights vouch for these. A line that both runs reached read more in one, as a longer evaluation does.
        shared = {form.key for form in self.counts}
        if uneven := [found for key, found in self.last_readings.items() if key in shared]:
            return uneven[0]
        # With no steps there are no weights to show that the last ops changed nothing.
        return self.last_write if self.pair.a.steps or self.cut_short else self.open_gap

    @property
    def cut_short(self) -> bool:
        return not self.pair.a.end == self.pair.b.end == "finished"

    def take_loose(self, event: Event, changes: Changes) -> None:
        self.outcome.loose += bool(changes.loose_outputs) and event.form.kind != "op"
        if changes.loose_outputs and event.form.name.startswith("triton."):
            self.raw_kernels = [*self.raw_kernels[-7:], (event, self.number_of(event.form))]

    def take_gap(self, gap: Gap) -> bool:
        """Returns whether it is a difference in itself."""
        event = (gap.a or gap.b)[0]
        if event.step != self.step:
            self.begin_step(event.step)
        if self.cut_short and event.step >= min(self.pair.steps):
            return False
        # A resumed run builds its model anew.
        setting_up = any(self.pair.skipped) and not event.step
        if not setting_up:
            self.outcome.extra += len(gap.a) + len(gap.b)
            self.outcome.extra_site = self.outcome.extra_site or event.form.site
            self.gaps = [*self.gaps[-7:], Gap(gap.a[:256], gap.b[:256])]
        self.open_gap = self.difference(event)
        if event.step == min(self.pair.steps) and not setting_up:
            weights = {value.type for form in self.totals if form.kind == "weights" for value in form.outputs}
            for each in gap.a + gap.b:
                # What may be a last change to the weights, which no digest of them follows.
                if "_." in each.form.name and weights & {value.type for value in each.form.outputs}:
                    self.last_write = self.last_write or self.open_gap
                if reads_values(each.form):
                    self.last_readings.setdefault(each.form.key, self.open_gap)
        trains = any(each.form.kind == "weights" for each in gap.a + gap.b)
        return trains or event.step > min(self.pair.steps) or bool(gap.a and gap.b and not setting_up)


def reads_values(form: Form) -> bool:
    """Whether values pass to the script itself."""
    return form.kind in ("batch", "result") or form.name == "aten._local_scalar_dense.default"


def _forks(a: Event, b: Event) -> bool:
    """Whether two events stand on two lines under one statement, as the arms of a branch do."""
    x, y = a.form.site, b.form.site
    return x is not None and y is not None and x.text != y.text and x.branch is not None and x.branch == y.branch


def compare(pair: Pair) -> Outcome:
    walk = _Walk(pair)
    outcome = walk.outcome
    outcome.difference = walk.run()
    walk.begin_step(walk.step)
    found = outcome.difference
    outcome.steps = min(pair.steps) if found is None else (found.step or 0) - pair.skipped[0]
    for form, count in walk.totals.items():
        values = [value for value in form.inputs + form.outputs if value.type != "rows"]
        outcome.ops += count * (form.kind in ("op", "collective"))
        outcome.values += count * sum(value.origin not in UNCOMPARED + LOOSE for value in values)
        outcome.unreadable.update(value.type for value in values if value.origin == "unreadable")
    ends = [
        step - skip for side, skip in zip(pair[:2], pair.skipped, strict=True) for step, on in side.with_ops if not on
    ]
    outcome.ops_until = min(ends, default=None)
    return outcome


def resumed(a: Stream, b: Stream) -> Pair:
    """If one run loaded the weights that the other had after some step, compare them from there."""
    for whole, later in ((a, b), (b, a)):
        start = next((event for event in later if event.form.kind == "start" or event.step), None)
        loads = any(note.kind == "load_state_dict" and note.step == 0 for note in later.notes)
        if start is None or start.form.kind != "start" or not loads:
            continue
        for event in whole:
            if event.digests == start.digests and event.form.kind == "start":
                break
            if event.digests == start.digests and event.form.kind == "weights" and event.step + 1 < whole.steps:
                return Pair(a, b, (event.step + 1, 0) if whole is a else (0, event.step + 1))
    return Pair(a, b)
