"""Where a call comes from: its line, its module, and who allowed TF32 for it."""

import functools
import os
import sys
from types import FrameType
from typing import NamedTuple

from samebits.formats.trace.redacting import relative
from samebits.mode.precision import stack as precision_stack
from samebits.runtime import tf32
from samebits.runtime.graphs import BACKWARD_CALL, MODULE_CALL
from samebits.tools.precision.measuring import thread
from samebits.tools.record import places
from samebits.tools.record.places import Place
from samebits.tools.record.watch.modules import Names

_OVERRIDE = "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"


class Origin(NamedTuple):
    place: Place | None
    module: str
    # Whether the innermost module has weights.
    in_network: bool


def origin(names: Names) -> Origin:
    """Reads the running modules off the stack. Hooks would switch fast paths off, and so change results."""
    running = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not BACKWARD_CALL:
        if frame.f_code is MODULE_CALL:
            # Its first argument, by position.
            running.append(frame.f_locals[MODULE_CALL.co_varnames[0]])
        frame = frame.f_back
    path = ""
    for module in reversed(running):
        path = names.path(module, (path,) if path else ())
    return Origin(places.here(), path, bool(running) and next(running[0].parameters(), None) is not None)


# For each kind, the lines that switched TF32 on, each with the number of `precision` blocks around it.
_switched_on: dict[str, list[tuple[int, Place]]] = {kind: [] for kind in tf32.KINDS}
_was_on: dict[str, bool] = {}


@functools.cache
def watch_switches() -> None:
    _was_on.update((kind, tf32.allowed(kind)) for kind in tf32.KINDS)
    tf32.after_each_change(_note_change)


def _note_change() -> None:
    if thread.inside:
        return
    depth = precision_stack.depth()
    for kind, lines in _switched_on.items():
        on = tf32.allowed(kind)
        # A line inside a block that has ended, or one that a later line has overruled, explains nothing.
        lines[:] = [
            line for line in lines if line[0] < depth or (line[0] == depth and (on or precision_stack.restoring))
        ]
        if on and not _was_on[kind] and not precision_stack.restoring and (place := places.here()) is not None:
            lines.append((depth, place))
        _was_on[kind] = on


def allowed_by(kind: str) -> str:
    if _switched_on[kind]:
        place = _switched_on[kind][-1][1]
        return f"{relative(place.file)}:{place.line}" + (f" (through {place.via})" if place.via else "")
    if kind != "matmul":
        return "PyTorch's default"
    return f"{_OVERRIDE}=1" if os.environ.get(_OVERRIDE) == "1" else "code that ran before the audit began"
