"""What the hooks share. They stay installed for good, and do nothing while no recording is under way."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from samebits.tools.record import places
from samebits.tools.record.places import Place

if TYPE_CHECKING:
    from samebits.tools.record.recording import Recorder
    from samebits.tools.record.session import Session


class _Thread(threading.local):
    # Inside samebits' own work, or a call whose inner ops are no part of the run.
    muted = 0
    # Inside a DataLoader: its ops are not recorded, but its random draws are noted.
    loading = 0
    # The modules being run, innermost last.
    modules: tuple[str, ...] = ()


thread = _Thread()
session: "Session | None" = None
# None until torch is imported.
recorder: "Recorder | None" = None
# Whether the script has been told to end, since the steps that were asked for are done.
stopped = False
# Whether the compiler is tracing the caller. torch's own function takes its place once there is one.
is_compiling: Callable[[], bool] = bool

# Ends the recording, as "finished", "stopped" or "crashed".
finish: Callable[[str], object] = str

_MOST_NOTES_PER_PLACE = 64


@contextmanager
def unwatched() -> Iterator[None]:
    thread.muted += 1
    try:
        yield
    finally:
        thread.muted -= 1


def asker() -> Place | None:
    """The user's line behind a hooked call. None if the call is ours, or a library's own as it is imported."""
    return None if session is None or thread.muted else places.asker()


def active() -> "Recorder | None":
    """The recorder, unless this thread is doing something that is no event."""
    return None if is_compiling() or thread.muted or thread.loading else recorder


def pinned(kind: str, where: Place | str | None) -> bool:
    """Whether this run's experiment is to make a suspect harmless. It is known by its line, or else by a name."""
    if session is None or where is None or not session.plan.pins:
        return False
    pin = (kind, where, 0) if isinstance(where, str) else (kind, where.file, where.line)
    return (pin in session.plan.pins or (kind, "", 0) in session.plan.pins) and pin not in session.plan.spared


def wanted(kind: str, place: Place, subject: str, most: int = _MOST_NOTES_PER_PLACE) -> bool:
    """Whether to take one more such note. Each step whose ops are recorded has a new allowance."""
    if session is None:
        return False
    key = kind, place, subject
    count = session.noted[key] = session.noted.get(key, 0) + 1
    return count <= most


def note(kind: str, place: Place | None, subject: str = "", value: str = "", most: int = _MOST_NOTES_PER_PLACE) -> None:
    if session is not None and place is not None and wanted(kind, place, subject, most):
        session.note(kind, place, subject, value)
