"""`samebits.diff`."""

import os
from dataclasses import replace
from pathlib import Path

from samebits.errors import FormatError
from samebits.formats import report
from samebits.formats.trace.frames import SUFFIX
from samebits.formats.trace.reading import Trace, is_stream, stream_files
from samebits.tools._text import counted
from samebits.tools.diff import environments, traces
from samebits.tools.diff.conclusion import conclude
from samebits.tools.diff.result import DiffResult
from samebits.tools.diff.size.sizing import with_size

Where = str | os.PathLike[str]


def diff(a: Where, b: Where, /) -> DiffResult:
    """Compare two traces, or two reports. It needs no torch and no GPU.

    A cause is the likeliest one, and is never marked confirmed: that takes the experiments of `samebits check`.

    Raises:
        SamebitsError: If either is missing, damaged, foreign or too new, or if one is a trace and one a report.
    """
    return compare_files(a, b)[0]


def compare_files(a: Where, b: Where) -> tuple[DiffResult, traces.Comparison | None]:
    first, second = _open(Path(a)), _open(Path(b))
    if os.path.samefile(a, b):
        raise FormatError(f"{os.fspath(a)} and {os.fspath(b)} are one and the same. Give those of two runs.")
    if isinstance(first, Trace) and isinstance(second, Trace):
        found = traces.compare(first, second, find_resume=True)
        return with_size(_of_traces(found), found), found
    if isinstance(first, dict) and isinstance(second, dict):
        return _of_reports(first, second), None
    trace, other = (a, b) if isinstance(first, Trace) else (b, a)
    raise FormatError(f"{os.fspath(trace)} is a trace and {os.fspath(other)} is a report. Give two of a kind.")


def _of_traces(found: traces.Comparison) -> DiffResult:
    result = conclude(found)
    if result.verdict == "identical" and any(found.noted("program")):
        note = "The script ran other programs. Only `samebits check` compares the files that those write."
        return replace(result, notes=(*result.notes, note))
    may_be_times = all(found.noted("timed")) and not found.files.kinds & {"array", "file"}
    unexplained = found.files.path is not None and result.cause is not None and result.cause.kind == "data"
    if unexplained and (may_be_times or found.files.unreadable):
        summary = f"{result.summary}, and may be times; all else matches"
        notes = (*result.notes, "`samebits check` can tell, by replaying the clock.")
        return replace(result, verdict="inconclusive", summary=summary, causes=(), first_difference=None, notes=notes)
    return result


def _open(path: Path) -> Trace | report.Report:
    if path.is_dir():
        if stream_files(path):
            return Trace(path)
        if not (path / report.file_name()).exists():
            for inner in [inner for inner in sorted(path.iterdir()) if inner.is_dir() and stream_files(inner)][-1:]:
                raise FormatError(f"{path} holds no trace of its own. Give one of those in it, such as {inner}.")
            raise FormatError(
                f"{path} holds no trace and no report. If `samebits record` wrote it, the script ran no PyTorch op."
            )
    elif path.suffix != ".json" and (path.suffix == SUFFIX or not path.exists() or is_stream(path)):
        return Trace(path)
    try:
        return report.read(path)
    except FormatError:
        if path.is_dir() or path.suffix == ".json":
            raise
        raise FormatError(f"{path} is not a samebits trace or report. Write one with `samebits record -o`.") from None


def _of_reports(a: report.Report, b: report.Report) -> DiffResult:
    ours, theirs = environments.flattened(a), environments.flattened(b)
    changed = environments.differing(ours, theirs)
    notes = ["Reports hold no results. To compare those, use `samebits record` or `samebits check`."]
    if a["hash_seed"] is None or b["hash_seed"] is None:
        notes.append("A hash seed was random, so sets of strings may have been in another order.")
    if varying := sorted({*a["nondeterministic_ops"], *b["nondeterministic_ops"]}):
        notes.append(f"Ops that may vary were let through: {', '.join(varying)}.")
    if changed:
        summary = f"the set-ups differ in {counted(len(changed), 'setting')}"
        return DiffResult(verdict="different", summary=summary, environment=changed, notes=tuple(notes))
    return DiffResult(verdict="identical", summary=f"the set-ups match in {len(ours)} settings", notes=tuple(notes))
