"""What the hooks in `watch` share. They stay installed for good, and do nothing while `session` is None.

A note is something that the script did which may explain a difference, such as listing a folder. An intervention
removes one such source of variation during an experiment of `samebits check`, as by sorting that listing.
"""

from samebits.tools.record import places, state
from samebits.tools.record.places import Place
from samebits.tools.record.session import Session

_MOST_NOTES_PER_PLACE = 64

session: Session | None = None


def users_line() -> Place | None:
    """The user's line behind a hooked call. None if the call is ours, or a library's own as it is imported."""
    return None if session is None or state.thread.muted else places.here(stop_at_import=True)


def intervenes(kind: str, where: Place | str | None) -> bool:
    """Whether this run applies an intervention of this kind at a line, or to the generator of that name."""
    if session is None or where is None or not session.plan.interventions:
        return False
    plan = session.plan
    this = (kind, where, 0) if isinstance(where, str) else (kind, where.file, where.line)
    return (this in plan.interventions or (kind, "", 0) in plan.interventions) and this not in plan.withheld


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
