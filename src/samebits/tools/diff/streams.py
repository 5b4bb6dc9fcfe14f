"""Finds the first difference between the streams that one rank wrote in two runs."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field

from samebits.formats.trace.model import CLOCK, LINK, LOOSE, MARKS, REST, ROWS, SAVES, UNCOMPARED, Event, Form, Site
from samebits.formats.trace.reading import Stream
from samebits.tools.diff.alignment import Gap
from samebits.tools.diff.changes import Changes, changes_of
from samebits.tools.diff.pairs import Pair
from samebits.tools.diff.suspect import line_of


@dataclass
class Difference:
    a: Stream
    b: Stream
    # The first run's, unless only the second has one.
    form: Form
    # As the first run counts. None for a file, and for what ran in no fixed order.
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
    # How many events of each stream came before it.
    reach: tuple[int, int] | None = None

    @property
    def when(self) -> tuple[float, tuple[int, int]]:
        return math.inf if self.step is None else self.step, self.position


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
    # Whether values reached the script in one run only.
    extra_reads: bool = False
    gaps: list[Gap] = field(default_factory=list)
    loose: int = 0
    # The lines at which values were set aside as times.
    times: dict[Site | None, None] = field(default_factory=dict)
    unreadable: set[str] = field(default_factory=set)
    # What the script asked to have compared, and can't be.
    refused: set[str] = field(default_factory=set)


class _Walk:
    def __init__(self, pair: Pair, with_files: bool) -> None:
        self.pair, self.outcome = pair, Outcome()
        # If files aren't compared, a save that only one run made has to count here.
        self.results = (*MARKS, LINK) if with_files else (*MARKS, LINK, *SAVES)
        self.step = -1
        self.counts: dict[Form, int] = {}
        self.totals: Counter[Form] = Counter()
        self.events = self.collectives = self.batches = 0
        self.weights: set[str] = set()
        self.reach = 0, 0
        self.gaps: deque[Gap] = deque(maxlen=8)
        self.raw_kernels: deque[tuple[Event, int]] = deque(maxlen=8)
        # The last gap, if nothing has matched since.
        self.open_gap: Difference | None = None
        self.last_write: Difference | None = None
        # A checkpoint's text that differs, such as a path. It is reported only if no number differs later.
        self.saved_text: Difference | None = None
        # Batches and results that only one run had after the last step, by their point of the program.
        self.last_readings: dict[str, Difference] = {}
        # Saves and digests that only one run had, by their point of the program and their run.
        self.lone_results: dict[str, dict[int, Difference]] = {}

    def begin_step(self, step: int) -> None:
        self.totals.update(self.counts)
        self.weights.update(value.type for form in self.counts if form.kind == "weights" for value in form.outputs)
        self.step, self.counts, self.events, self.collectives = step, {}, 0, 0

    def number_of(self, form: Form) -> int:
        place = line_of(form.site)
        return sum(n for other, n in self.counts.items() if other.name == form.name and line_of(other.site) == place)

    def difference(self, event: Event, changes: Changes | None = None, other: Event | None = None) -> Difference:
        a, b, skipped = self.pair[:3]
        return Difference(
            a,
            b,
            event.form,
            event.step + skipped[0],
            changes,
            None if other is None else (event, other),
            (self.collectives, self.events),
            self.pair.has_ops(event.step),
            0 if changes is None else self.number_of(event.form),
            self.batches,
            list(self.gaps),
            list(self.raw_kernels),
            self.reach,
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
            form, self.reach = a.form, (a.number, b.number)
            if (a.digests != b.digests or form.signature != b.form.signature) and (found := self.take_changed(a, b)):
                return found
            self.counts[form] = self.counts.get(form, 0) + 1
            self.events += 1
            if form.kind != "op":
                self.collectives += form.kind == "collective"
                self.batches += form.kind == "batch"
                if form.name in (*SAVES, LINK):
                    self.lone_results.pop(form.key, None)
            self.open_gap = None
        return self.at_the_end() or self.saved_text

    def at_the_end(self) -> Difference | None:
        # Each run gave a result at a point where the other didn't, as with a best checkpoint from another step.
        lone = [min(runs.values(), key=lambda each: each.when) for runs in self.lone_results.values() if len(runs) > 1]
        # After the last step no weights are compared, so it counts if a line read more values in one run.
        shared = {form.key for form in self.counts}
        if uneven := lone + [found for key, found in self.last_readings.items() if key in shared]:
            return uneven[0]
        # With no steps there are no weights to show that the last ops changed nothing.
        return self.last_write if self.pair.a.steps or not self.pair.whole else self.open_gap

    def take_changed(self, a: Event, b: Event) -> Difference | None:
        changes, form = changes_of(a, b), a.form
        if changes.definite and _are_two_arms(a, b):
            self.gaps.append(Gap([a], [b]))
            return self.difference(a)
        if changes.definite:
            if form.name not in SAVES or any(value.type not in ("text", "structure") for value in changes.outputs):
                return self.difference(a, changes, b)
            self.saved_text = self.saved_text or self.difference(a, changes, b)
        self.outcome.times.update((value.site or form.site, None) for value in changes.times[:1])
        self.outcome.loose += bool(changes.loose_outputs) and form.kind != "op"
        if changes.loose_outputs and form.name.startswith("triton."):
            self.raw_kernels.append((a, self.number_of(form)))
        return None

    def take_gap(self, gap: Gap) -> bool:
        """Returns whether it is a difference in itself."""
        event, outcome, last = (gap.a or gap.b)[0], self.outcome, min(self.pair.steps)
        if event.step != self.step:
            self.begin_step(event.step)
        if not self.pair.whole and event.step >= last:
            return False
        ours, theirs = (events[0].number if events else at + 1 for events, at in zip(gap, self.reach, strict=True))
        self.reach = ours, theirs
        # A resumed run builds its optimizer's state anew.
        setting_up = any(self.pair.skipped) and not event.step
        if not setting_up:
            outcome.extra += len(gap.a) + len(gap.b)
            outcome.extra_site = outcome.extra_site or event.form.site
            self.gaps.append(Gap(gap.a[:256], gap.b[:256]))
        self.open_gap = self.difference(event)
        for run, events in enumerate(() if setting_up else gap):
            for form in (each.form for each in events):
                if form.name in self.results:
                    self.lone_results.setdefault(form.key, {}).setdefault(run, self.open_gap)
                outcome.extra_reads |= _reads_values(form)
                if event.step == last and _reads_values(form):
                    self.last_readings.setdefault(form.key, self.open_gap)
                # What may be a last change to the weights, which no digest of them follows.
                if event.step == last and "_." in form.name and self.weights & {value.type for value in form.outputs}:
                    self.last_write = self.last_write or self.open_gap
        trains = any(each.form.kind == "weights" for each in gap.a + gap.b)
        return trains or event.step > last or bool(gap.a and gap.b and not setting_up and not _only_logs(gap))


def _reads_values(form: Form) -> bool:
    """Whether values pass to the script itself."""
    return form.kind in ("batch", "result") or form.name == "aten._local_scalar_dense.default"


def _only_logs(gap: Gap) -> bool:
    """Whether one run only read values where the other did something else."""
    only_reads = any(all(_reads_values(event.form) and event.form.kind != "batch" for event in side) for side in gap)
    return only_reads and all(event.form.name not in (*MARKS, *SAVES) for event in gap.a + gap.b)


def _are_two_arms(a: Event, b: Event) -> bool:
    """Whether two events stand on two lines under one statement, as the arms of a branch do."""
    x, y = a.form.site, b.form.site
    return x is not None and y is not None and x.text != y.text and x.branch is not None and x.branch == y.branch


def compare(pair: Pair, with_files: bool) -> Outcome:
    walk = _Walk(pair, with_files)
    outcome = walk.outcome
    outcome.difference = found = walk.run()
    outcome.gaps = list(walk.gaps)
    walk.begin_step(walk.step)
    outcome.steps = min(pair.steps) if found is None else (found.step or 0) - pair.skipped[0]
    for form, count in walk.totals.items():
        values = [value for value in form.inputs + form.outputs if value.type not in (ROWS, REST)]
        outcome.ops += count * (form.kind in ("op", "collective"))
        outcome.values += count * sum(value.origin not in (*UNCOMPARED, *LOOSE, CLOCK) for value in values)
        unreadable = outcome.refused if form.name in MARKS else outcome.unreadable
        unreadable.update(value.type for value in values if value.origin == "unreadable")
    sides = zip((pair.a, pair.b), pair.skipped, strict=True)
    ends = [step - skipped for stream, skipped in sides for step, on in stream.with_ops if not on]
    outcome.ops_until = 0 if pair.outline else min(ends, default=None)
    return outcome
