"""Runs a command with an audit in each of its Python processes, and joins their findings."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from operator import attrgetter
from pathlib import Path

from samebits.errors import SettingError
from samebits.launcher import handover
from samebits.launcher.command import Command
from samebits.tools.precision.advice import conclude
from samebits.tools.precision.measurements import Row
from samebits.tools.precision.result import PrecisionAudit

_LOST = "A process was killed or called os._exit, so its findings are lost."
_IDENTITY = attrgetter("file", "line", "module", "kind", "phase", "role", "allowed_by", "capable", "emulated")


def audit_command(
    command: Command, every: int | None, stop_after: int | None, quiet: bool
) -> tuple[PrecisionAudit, int]:
    """The audit and the command's exit status. With `quiet`, what the command prints goes to stderr."""
    handover.require_bootable("samebits precision", "Here, use samebits.audit_precision().")
    with tempfile.TemporaryDirectory(prefix="samebits-") as folder:
        plan = json.dumps({"folder": folder, "every": every, "stop_after": stop_after})
        environ = {**os.environ, handover.AUDIT: plan, "PYTHONPATH": handover.python_path(os.environ)}
        if stop_after is None:
            status = _run(command, environ, quiet)
        else:
            from samebits.tools._sandbox import foreground

            status = foreground.run(command.argv, environ, folder, quiet)
        return _joined(sorted(Path(folder).glob("*.json"))), status


def _run(command: Command, environ: dict[str, str], quiet: bool) -> int:
    """The whole script, whose files are its results."""
    try:
        child = subprocess.Popen(command.argv, env=environ, stdout=sys.stderr if quiet else None)
    except OSError as error:
        raise SettingError(f"Can't start {command.argv[0]!r}: {error.strerror}.") from None
    # Ctrl-C reaches the script too, and what was measured until then is still shown.
    handlers = {signal.SIGINT: signal.SIG_IGN, signal.SIGTERM: lambda *_: child.terminate()}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}  # type: ignore[arg-type]
    try:
        return child.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _joined(files: list[Path]) -> PrecisionAudit:
    """Ranks run side by side, so a line keeps its worst rank's row and times are not added."""
    audit = PrecisionAudit()
    rows: dict[tuple[object, ...], Row] = {}
    for file in files:
        try:
            found = json.loads(file.read_text())
        except ValueError:
            audit.notes += [] if _LOST in audit.notes else [_LOST]
            continue
        audit.device = audit.device or found["device"]
        audit.notes += [note for note in found["notes"] if note not in audit.notes]
        for row in (Row(**fields) for fields in found["rows"]):
            key = _IDENTITY(row)
            rows[key] = max(rows.get(key, row), row, key=lambda each: each.error_tf32)
    conclude(audit, [row for row in rows.values() if row.emulated == (audit.device is None)])
    return audit
