"""Adds digests of the files that a process wrote to its stream."""

import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from samebits.formats.trace.caches import is_cache
from samebits.tools.record import state
from samebits.tools.record.session import Session
from samebits.tools.record.watch import files

_FILES_PER_FRAME = 64
_NUMBER = re.compile(rb"(^|[,;\t])\s*[-+.\d]+\s*([,;\t]|$)")


def record(session: Session) -> None:
    """Add the files that were written since the last call."""
    files.flush()
    written, session.written = session.written, {}
    # Workers add to a shared file in turns that timing decides.
    paths = frozenset(path for path, how in written.items() if not (is_cache(path) or (session.helper and how.appends)))
    rows: list[list[Any]] = []
    for path, shown in session.arguments.paths(paths).items():
        with state.unwatched(), suppress(OSError):
            # A database or an HDF5 file may have been opened only to read.
            if os.path.isfile(path) and os.stat(path).st_ctime >= session.evidence.window()[0]:
                summary = _summary(session, path, written[path].start, paths)
                rows.append([shown, session.site(written[path].place), summary, written[path].read_back])
    # A stream with no list of files is one whose recording didn't look at them.
    for first in range(0, len(rows) + bool(session.events), _FILES_PER_FRAME):
        session.write({"files": rows[first : first + _FILES_PER_FRAME]})


def _summary(session: Session, path: str, start: int, paths: frozenset[str]) -> dict[str, Any]:
    """Of what this run wrote, without what earlier runs left in the file."""
    # Every process of a command imports this module as it starts, and many write no file.
    from samebits.formats.results.summary import summarise

    if not start:
        return summarise(Path(path), session.evidence, paths).to_json()
    with open(path, "rb") as file, tempfile.NamedTemporaryFile() as own:
        header = file.readline(start)
        file.seek(start)
        # The first run wrote the table's header.
        if path.endswith((".csv", ".tsv")) and not _NUMBER.search(header) and not file.peek().startswith(header):
            own.write(header)
        shutil.copyfileobj(file, own)
        own.flush()
        return summarise(Path(own.name), session.evidence, paths, path=path).to_json()
