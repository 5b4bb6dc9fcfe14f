"""Records calls in this process, and compares their traces."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from samebits.formats.trace.reading import Trace
from samebits.tools.diff import traces
from samebits.tools.diff.conclusion import conclude
from samebits.tools.diff.result import DiffResult
from samebits.tools.record.plan import Plan
from samebits.tools.record.start import recording


def compare_calls(calls: Sequence[Callable[[], object]]) -> DiffResult:
    """The first call against each of the others, up to the first that isn't identical."""
    with tempfile.TemporaryDirectory(prefix="samebits-") as folder:
        recorded = []
        for number, call in enumerate(calls):
            path = Path(folder, str(number))
            with recording(Plan(str(path), thorough=True, files=None)):
                call()
            recorded.append(Trace(path))
            if number and (result := conclude(traces.compare(recorded[0], recorded[-1]))).verdict != "identical":
                break
    return result
