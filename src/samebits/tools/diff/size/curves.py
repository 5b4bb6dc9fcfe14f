"""How far apart the losses, gradients and weights are in each step, and the modules' results in one."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from typing import NamedTuple

from samebits.formats.trace.measures import Sketch, distance, losses_in
from samebits.formats.trace.model import Form, Value
from samebits.formats.trace.reading import Measured, Stream
from samebits.tools.diff.pairs import Pair
from samebits.tools.diff.size.graph import kind_of

KINDS = "start", "loss", "gradients", "weights"


class Point(NamedTuple):
    # As the first run counts.
    step: int
    # Each run's mean.
    losses: tuple[float | None, float | None]
    # The relative error by kind of event, over all its tensors, where that is known.
    errors: dict[str, float]
    forms: dict[str, Form]


def by_label(ours: Sequence[Value], theirs: Sequence[Value]) -> list[tuple[int, int]]:
    """The positions of two events' values that belong together: by name, or in their order if they were renamed."""
    names = [{value.label: at for at, value in enumerate(values)} for values in (ours, theirs)]
    named = len(names[0]) == len(ours) and len(names[1]) == len(theirs)
    if len(ours) == len(theirs) and not (named and names[0].keys() == names[1].keys()):
        found = [(at, at) for at in range(len(ours))]
    else:
        found = [(at, names[1][name]) for name, at in names[0].items() if named and name in names[1]]
    return [(i, j) for i, j in found if kind_of(ours[i].type).elements == kind_of(theirs[j].type).elements]


def _error(ours: list[Measured], theirs: list[Measured]) -> float | None:
    if len(ours) != len(theirs):
        return None
    apart, norms, equal = [], [], True
    for a, b in zip(ours, theirs, strict=True):
        equal &= a.event.digests == b.event.digests
        for i, j in by_label(a.event.form.outputs, b.event.form.outputs):
            x, y = a.measures[i].sketch, b.measures[j].sketch
            if x is not None and y is not None and (error := distance(x, y)) is not None:
                if math.isinf(error):
                    return error
                norms.append(max(x.norm, y.norm))
                apart.append(error * norms[-1])
    return 0.0 if equal else math.hypot(*apart) / (math.hypot(*norms) or 1) if norms else None


def _by_step(stream: Stream, first: int, skipped: int) -> Iterator[tuple[int, dict[str, list[Measured]]]]:
    for step, events in groupby(stream.measured(first + skipped, KINDS), key=lambda each: each.event.step):
        kinds: dict[str, list[Measured]] = defaultdict(list)
        for each in events:
            kinds[each.event.form.kind].append(each)
        yield step - skipped, kinds


def points(pair: Pair, first: int = 0) -> Iterator[Point]:
    """For the steps that both runs have, from `first` as the pair counts."""
    others = _by_step(pair.b, first, pair.skipped[1])
    other = next(others, None)
    for step, ours in _by_step(pair.a, first, pair.skipped[0]):
        while other is not None and other[0] < step:
            other = next(others, None)
        if other is None or other[0] != step:
            continue
        theirs = other[1]
        errors = {
            kind: error for kind in KINDS if ours[kind] and (error := _error(ours[kind], theirs[kind])) is not None
        }
        x, y = ([loss for each in side["loss"] for loss in losses_in(each.measures)] for side in (ours, theirs))
        losses = sum(x) / len(x) if x else None, sum(y) / len(y) if y else None
        yield Point(step + pair.skipped[0], losses, errors, {kind: theirs[kind][0].event.form for kind in errors})


def by_module(pair: Pair, step: int) -> list[tuple[str, str, float]]:
    """Each module's phase, path and error, in the first run's order. Its result is among the last values it wrote."""
    sides = []
    for stream, skipped in zip((pair.a, pair.b), pair.skipped, strict=True):
        last: dict[tuple[str, str], deque[tuple[int, Sketch]]] = {}
        wanted = step + skipped
        for event, measures, *_ in takewhile(lambda each, at=wanted: each.event.step == at, stream.measured(wanted)):  # type: ignore[misc]
            form = event.form
            for value, measure in zip(form.outputs[:1], measures[len(form.inputs) :], strict=False):
                if form.kind == "op" and form.module and measure.sketch is not None:
                    key = "backward" if form.phase == "backward" else "forward", form.module.partition(".")[2]
                    last[key] = last.pop(key, deque(maxlen=3))
                    last[key].append((kind_of(value.type).elements, measure.sketch))
        sides.append(last)
    found = []
    for key, ours in sides[0].items():
        tried = (distance(x, y) for n, x in reversed(ours) for m, y in reversed(sides[1].get(key, ())) if n == m)
        if (error := next((each for each in tried if each is not None), None)) is not None:
            found.append((*key, error))
    return found
