"""Which values of one event differ between two runs."""

import math
import re
from typing import NamedTuple

from samebits.formats.trace.model import CLOCK, LOOSE, PLAIN, REST, ROWS, UNCOMPARED, Event, Value


class Changes(NamedTuple):
    """The values of an event that differ."""

    inputs: list[Value]
    outputs: list[Value]
    # Those that may hold unwritten bytes, which count only once a result differs too.
    loose_inputs: list[Value]
    loose_outputs: list[Value]
    # Those that differ by times or a run's name alone.
    times: list[Value]
    # How the types differ, if they do.
    retyped: str | None = None
    # Whether the same rows came in another order.
    reordered: bool = False

    @property
    def definite(self) -> bool:
        return bool(self.inputs or self.outputs)


class _Entry(NamedTuple):
    value: Value
    digest: bytes
    rest: bytes | None = None


def shape_of(value: Value) -> list[int]:
    return [int(size) for size in re.findall(r"\d{1,19}", value.type.partition("[")[2])]


def _largest(event: Event) -> bytes:
    """The digest of the output whose rows were hashed."""
    outputs = event.values("outputs")
    sizes = [math.prod(shape_of(value)) for value, _ in outputs]
    return outputs[sizes.index(max(sizes))][1] if outputs else b""


def _entries(event: Event, side: str, plain: bool) -> list[_Entry]:
    entries: list[_Entry] = []
    for value, digest in event.values(side):
        if value.type == REST and entries:
            entries[-1] = entries[-1]._replace(rest=digest)
        elif value.type != ROWS and (plain or value.type not in PLAIN):
            entries.append(_Entry(value, digest))
    return entries


def changes_of(a: Event, b: Event) -> Changes:
    changes = Changes([], [], [], [], [])
    retyped = None
    rows = [[digest for value, digest in event.values("inputs") if value.type == ROWS] for event in (a, b)]
    # A trace of version 1 holds a result's arrays alone.
    plain = all(any(value.type in PLAIN for value in event.form.outputs) for event in (a, b))
    for side, definite, loose in (("inputs", changes[0], changes[2]), ("outputs", changes[1], changes[3])):
        ours, theirs = _entries(a, side, plain), _entries(b, side, plain)
        if len(ours) != len(theirs):
            retyped = retyped or f"{len(ours)} {side} against {len(theirs)}"
            definite += [entry.value for entry in max(ours, theirs, key=len)[min(len(ours), len(theirs)) :]]
        # An output may differ as a time only if an input did, or if the event read the clock itself.
        excused = side == "inputs" or changes.times or not any(value.origin == CLOCK for value in a.form.inputs)
        for (x, x_digest, x_rest), (y, y_digest, y_rest) in zip(ours, theirs, strict=False):
            if x.origin in UNCOMPARED or y.origin in UNCOMPARED:
                continue
            if (x.type, x.order) != (y.type, y.order):
                shown = [value.type + (value.order and f" in memory order {value.order}") for value in (x, y)]
                retyped = retyped or " against ".join(shown)
                definite.append(x)
            elif x_digest == y_digest:
                continue
            elif excused and x.origin == y.origin == CLOCK and (x_rest == y_rest or None in (x_rest, y_rest)):
                changes.times.append(x)
            else:
                (loose if x.origin in LOOSE or y.origin in LOOSE else definite).append(y if y.origin in LOOSE else x)
    reordered = bool(rows[0]) and rows[0] == rows[1] and _largest(a) != _largest(b)
    return changes._replace(retyped=retyped, reordered=reordered)
