"""How far a run got, as its report says it: planned by the launcher, started in a Python, or in the mode."""

from contextlib import suppress
from pathlib import Path

from samebits.errors import FormatError
from samebits.formats import documents, report
from samebits.formats.report import Report
from samebits.mode.settings import rank_from_environment

_NOT_STARTED = "No Python process has started under the launcher, so nothing has run under the mode."


def not_started(foreseen: Report) -> Report:
    """The launcher's own report, which claims nothing that only the command can make true."""
    return foreseen | {"launcher": False, "deterministic": False, "mode_entered": False, "warnings": [_NOT_STARTED]}


def note_start(run_dir: str) -> None:
    """This Python has the launcher's hooks. The mode waits for it to import torch."""
    path = Path(run_dir, report.file_name(rank_from_environment()))
    # Another rank has no report yet.
    with suppress(OSError, FormatError), documents.locked(path.parent):
        # With no schema, since this Python may lack msgspec.
        found = report.FORMAT.read(path, dict)
        if found.get("mode_entered") is False and not found.get("launcher"):
            report.write(path, found | {"launcher": True, "warnings": []})
