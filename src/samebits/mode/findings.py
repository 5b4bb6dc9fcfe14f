"""What happened under the mode that its reports must list: ops that may vary, and samebits' own warnings."""

import sys
import warnings
from collections.abc import Callable
from types import FrameType

from samebits.errors import SamebitsWarning

# Each is called with a report field's name and a new entry for it.
listeners: list[Callable[[str, str], None]] = []
_said: set[str] = set()


def note(field: str, entry: str) -> None:
    for listener in tuple(listeners):
        listener(field, entry)


def warn_once(message: str) -> None:
    """List a message in every open report, and show it the first time in this process."""
    note("warnings", message)
    if message not in _said:
        _said.add(message)
        warn(message)


def warn(message: str) -> None:
    """Warn at the user's line, however deep in samebits or torch the cause came up."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in ("samebits", "torch"):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, SamebitsWarning, stacklevel=level if frame is not None else 2)
