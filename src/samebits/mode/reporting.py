"""The report of one scope of the mode: written on entry, after each finding, and on leaving."""

import os
import threading
from datetime import UTC, datetime
from pathlib import Path

from samebits.errors import FormatError, SettingError
from samebits.formats import documents, report
from samebits.formats.report import Report
from samebits.mode import environment, findings, machine
from samebits.mode.compat import autotuning
from samebits.mode.rng import streams
from samebits.mode.settings import Settings, current_rank
from samebits.runtime import level, usage
from samebits.version import NUMERICS_VERSION, __version__


def describe(settings: Settings, script: str | None = None) -> Report:
    """A report on this process as it is now, with no findings yet."""
    across = (settings.across if settings.deterministic else None) or "runs"
    return {
        **report.FORMAT.header(),
        "samebits_version": __version__,
        "numerics_version": NUMERICS_VERSION,
        "timestamp_utc": datetime.now(UTC).isoformat(timespec="microseconds"),
        "seed": settings.seed,
        "deterministic": settings.deterministic,
        "across": across,
        "warn_only": settings.warn_only,
        "fill_memory": settings.fill_memory,
        "launcher": streams.process is not None,
        "reductions": environment.reductions or settings.reductions,
        "mode_entered": True,
        "seeded_packages": list(streams.own_packages),
        "rank": current_rank(),
        "hash_seed": environment.hash_seed(),
        **machine.software(),
        **machine.gpus(),
        **machine.commit(script),
        **machine.changeable(),
        "at_start": machine.changeable() | {"across": across},
        **autotuning.current.described(),
        **{field: [] for field in report.FINDINGS},
        **machine.packages(),
    }


def write_first(path: Path, first: Report) -> None:
    """Fail before the work starts, and not after it, if the report can't be written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with documents.locked(path.parent):
            if report.is_foreign(path):
                raise SettingError(f"{str(path)!r} exists and is no report. Move it, or choose another run directory.")
            report.write(path, first)
    except OSError as error:
        raise SettingError(
            f"Can't write the report in {str(path.parent)!r}: {error.strerror}. Choose a writable run directory."
        ) from error


def _awaits_mode(path: Path) -> bool:
    """Whether the first process to enter the mode has yet to describe the run."""
    try:
        return not report.read(path)["mode_entered"]
    except FormatError:
        return False


class Reporter:
    """Keeps a report up to date. Its owner describes the run; other processes of the run only add their findings."""

    def __init__(self, settings: Settings, owner: bool = True) -> None:
        assert settings.run_dir is not None
        self._path = Path(settings.run_dir).absolute() / report.file_name(current_rank())
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._ran_before = usage.ran()
        self._chooser = autotuning.current
        self._found: dict[str, set[str]] = {field: set() for field in report.FINDINGS}
        self._own = describe(settings) if owner or _awaits_mode(self._path) else None
        if self._own is not None:
            write_first(self._path, self._own)
        findings.listeners.append(self._note)

    def flush(self) -> None:
        """Write if kernels have run that the report doesn't list yet."""
        if not self._kernels() <= self._found["kernels"]:
            self._write()

    def close(self) -> None:
        findings.listeners.remove(self._note)
        if self._own is not None and self._pid == os.getpid():
            self._write()
        else:
            self.flush()

    def _kernels(self) -> set[str]:
        return {name for name, calls in usage.ran().items() if calls > self._ran_before.get(name, 0)}

    def _note(self, field: str, entry: str) -> None:
        if entry not in self._found[field]:
            self._found[field].add(entry)
            self._write()

    def _write(self) -> None:
        if self._pid != os.getpid():
            self._pid, self._own, self._lock = os.getpid(), None, threading.RLock()
        self._found["kernels"] |= self._kernels()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock, documents.locked(self._path.parent):
                report.write(self._path, self._merged())
        except (OSError, FormatError) as error:
            # Raising would cost the user the run's results, or hide the error that ended it.
            findings.warn(f"The report {self._path} is out of date, since it could not be written: {error}")

    def _merged(self) -> Report:
        try:
            merged = report.read(self._path)
        except FormatError:
            if self._own is None:
                raise
            merged = self._own
        # Another timestamp means that a later process took the report over, as rank 0 does from torchrun.
        if self._own is not None and merged["timestamp_utc"] == self._own["timestamp_utc"]:
            merged = merged | machine.gpus() | machine.changeable() | {"across": level.across() or merged["across"]}
            if self._chooser.save and self._chooser.path is not None:
                # Any process of the run may have added to the table.
                merged |= autotuning.Chooser(str(self._chooser.path), save=True).described()
        return merged | {field: sorted({*merged[field], *found}) for field, found in self._found.items()}
