"""Where a tensor came from that differs although every op before it matched."""

from samebits.formats.trace.model import Form, Value
from samebits.formats.trace.reading import Stream
from samebits.tools.diff.streams import Difference

Reading = tuple[Value, bytes]


def first_changed(difference: Difference) -> tuple[Reading, Reading] | None:
    """As each run read it."""
    if difference.events is None or difference.changes is None or not difference.changes.definite:
        return None
    changes, (a, b) = difference.changes, difference.events
    side, changed = ("inputs", changes.inputs) if changes.inputs else ("outputs", changes.outputs)
    pairs = zip(a.values(side), b.values(side), strict=False)
    return next(((x, y) for x, y in pairs if changed[0] in (x[0], y[0]) and x[1] != y[1]), None)


def made_in_one_run(difference: Difference, readings: tuple[Reading, Reading]) -> list[tuple[int, Form]]:
    """The forms that only one run had, and that made the value, each with its run."""
    extra = [(run, event) for gap in difference.gaps for run in (0, 1) for event in gap[run]]
    if difference.form.kind == "gradients" and difference.events:
        step = difference.events[0].step
        return [(run, event.form) for run, event in extra if event.form.kind == "loss" and event.step == step]
    sites = {value.site for value, _ in readings} - {None}
    return [(run, event.form) for run, event in extra if any(value.site in sites for value in event.form.outputs)]


def written_unseen(difference: Difference, readings: tuple[Reading, Reading]) -> bool:
    """Whether its bytes changed with no op, as opposed to its being another tensor or another part of one."""
    if any(value.origin in ("allocated", "pointer") for value, _ in readings):
        return True
    step = difference.step or 0
    return _changed_since(difference.a, *readings[0], step) or _changed_since(difference.b, *readings[1], step)


def _changed_since(stream: Stream, value: Value, digest: bytes, step: int) -> bool:
    makers = {form for form in stream.forms if form.kind == "op" and value in form.outputs}
    if value.origin != "op" or value.site is None or not makers:
        return False
    for event in stream:
        if event.step > step:
            break
        if event.form in makers and (value, digest) in event.values("outputs"):
            return False
    return True
