"""Restates the frames of older versions in today's terms."""

from typing import Any

from samebits.formats.trace import redacting


def from_version_1(facts: dict[str, Any], events: int) -> dict[str, Any]:
    """`events` came in earlier frames."""
    sites = [
        [file, line, *redacting.excerpt([text], 0), via, first, redacting.excerpt(context, line - first), branch]
        for file, line, text, via, first, context, branch in facts.get("sites", ())
    ]
    # It has no digest of what it took for a time.
    values = [
        [kind, order, "unreadable" if origin == "clock" else origin, site, label]
        for kind, order, origin, site, label in facts.get("values", ())
    ]
    notes = [[*_note(*note), events] for note in facts.get("notes", ())]
    tallies = [[*row, False] for row in facts.get("tallies", ())]
    busy = "end" not in facts and bool(facts.get("forms"))
    return facts | {"busy": busy} | {"sites": sites, "values": values, "notes": notes, "tallies": tallies}


def _note(kind: str, site: int, step: int, time: float, subject: str, value: str) -> tuple[Any, ...]:
    if kind == "unseeded" and subject.endswith(" global"):
        # It has no digest of the state, so the time stands for one that is new in each run.
        kind, subject, value = "global", subject.removesuffix(" global"), f"{time} drew"
    return kind, site, step, time, subject, value
