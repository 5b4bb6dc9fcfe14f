"""The recorder of the recording that is under way. Importing this needs no torch."""

from typing import TYPE_CHECKING, Protocol

from samebits.tools.record import state

if TYPE_CHECKING:
    from samebits.tools.record.recording import Recorder


class Observing(Protocol):
    """What the recorder tells `snapshots.boundary.Observer`."""

    def mark(self) -> None: ...

    def end(self, crashed: bool) -> None: ...


# None until torch is imported.
recorder: "Recorder | None" = None
# What takes snapshots or replays one, if either is asked for.
observer: Observing | None = None
# Whether the script has been told to end, since the steps that were asked for are done.
stopped = False


def active() -> "Recorder | None":
    """The recorder, unless what this thread is doing is left out of the trace."""
    return None if state.is_compiling() or state.thread.muted or state.thread.loading else recorder
