"""Adds digests of the files that a process wrote to its stream."""

import os
from pathlib import Path

from samebits.recorder.session import Session
from samebits.recorder.watch import files
from samebits.results.summary import summarise
from samebits.trace.caches import is_cache

_FILES_PER_FRAME = 64


def record(session: Session) -> None:
    files.flush()
    paths = frozenset(path for path in session.written if os.path.isfile(path) and not is_cache(path))
    shown = session.arguments.paths(paths)
    rows = [
        [shown[path], session.site(session.written[path]), summarise(Path(path), session.evidence, paths).to_json()]
        for path in shown
    ]
    # A stream with no list of files is one whose recording didn't look at them.
    for first in range(0, len(rows) + bool(session.events), _FILES_PER_FRAME):
        session.write({"files": rows[first : first + _FILES_PER_FRAME]})
