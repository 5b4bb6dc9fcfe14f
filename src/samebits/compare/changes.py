"""Which values of one event differ between two runs."""

import math
import re
from typing import NamedTuple

from samebits.trace.model import LOOSE, UNCOMPARED, Event, Value


class Changes(NamedTuple):
    """The values of an event that differ."""

    inputs: list[Value]
    outputs: list[Value]
    # Those that may hold unwritten bytes, which count only once a result differs too.
    loose_inputs: list[Value]
    loose_outputs: list[Value]
    # How the types differ, if they do.
    retyped: str | None = None
    # Whether the same rows came in another order.
    reordered: bool = False

    @property
    def firm(self) -> bool:
        return bool(self.inputs or self.outputs)


def _largest(event: Event) -> bytes:
    """The digest of the output whose rows were hashed."""
    outputs = event.values("outputs")
    sizes = [math.prod(map(int, re.findall(r"\d+", value.type.partition("[")[2]))) for value, _ in outputs]
    return outputs[sizes.index(max(sizes))][1] if outputs else b""


def changes_of(a: Event, b: Event) -> Changes:
    changes = Changes([], [], [], [])
    retyped, reordered = None, False
    for side, firm, loose in (("inputs", changes[0], changes[2]), ("outputs", changes[1], changes[3])):
        ours, theirs = a.values(side), b.values(side)
        rows = [[digest for value, digest in each if value.type == "rows"] for each in (ours, theirs)]
        reordered |= bool(rows[0]) and rows[0] == rows[1] and _largest(a) != _largest(b)
        ours, theirs = ([item for item in each if item[0].type != "rows"] for each in (ours, theirs))
        if len(ours) != len(theirs):
            retyped = retyped or f"{len(ours)} {side} against {len(theirs)}"
            firm += [value for value, _ in max(ours, theirs, key=len)[min(len(ours), len(theirs)) :]]
        for (x, x_digest), (y, y_digest) in zip(ours, theirs, strict=False):
            if x.origin in UNCOMPARED or y.origin in UNCOMPARED:
                continue
            if (x.type, x.order) != (y.type, y.order):
                shown = [value.type + (value.order and f" in memory order {value.order}") for value in (x, y)]
                retyped = retyped or " against ".join(shown)
                firm.append(x)
            elif x_digest != y_digest:
                (loose if x.origin in LOOSE or y.origin in LOOSE else firm).append(y if y.origin in LOOSE else x)
    return changes._replace(retyped=retyped, reordered=reordered)
