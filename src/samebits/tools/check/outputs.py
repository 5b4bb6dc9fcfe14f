"""Compares two runs of a check: their traces, the files that they wrote, and the numbers that they printed."""

import filecmp
import os
import tempfile
from collections import Counter

from samebits.formats.results.comparing import compare_fields
from samebits.formats.results.summary import masked, summarise, summarise_text
from samebits.formats.trace.model import Site, Written
from samebits.formats.trace.redacting import disguised
from samebits.tools._text import listed
from samebits.tools.check.runs import Run, tail
from samebits.tools.diff import traces
from samebits.tools.diff.files import FileChanges, Files
from samebits.tools.diff.traces import Comparison

PRINTED = "what the script printed"
_MOST_TEXT_BYTES = 16 << 20


def compare(a: Run, b: Run, printed: bool = False) -> Comparison:
    both = a.results.keys() & b.results.keys()
    same = {path for path in both if filecmp.cmp(a.results[path], b.results[path], shallow=False)}
    notes = []
    if shuffled := [path for path in sorted(_shared_logs(a) & (both - same)) if _same_lines(a, b, path)]:
        notes.append(f"Several processes added the same lines in another order: {_listed(a, shuffled)}.")
    if cached := [path for run in (a, b) for path in _library_caches(run) if path not in same]:
        notes.append(f"Libraries' caches differ, and count only where they are read: {_listed(a, cached)}.")
    skipped = {*same, *shuffled, *cached}
    written = _files(a, skipped), _files(b, skipped)
    found = traces.compare(
        a.trace, b.trace, written=written, with_files=bool(a.results), on_top=bool(b.condition.on_top_of)
    )
    found.notes += notes
    found.ends_early = True
    if printed and found.verdict == "identical" and not found.extra_reads and (keys := _printed_keys(a, b)):
        found.differ_in(PRINTED, FileChanges(PRINTED, keys=keys, kinds=frozenset(["number"]), in_place=True), [])
    return found


def _listed(run: Run, paths: list[str]) -> str:
    return listed(dict.fromkeys(map(run.arguments.path, paths)))


def _writers(run: Run) -> dict[str, Site | None]:
    return {note.subject: note.site for note in run.trace.notes if note.kind == "wrote"}


def _files(run: Run, skipped: set[str]) -> Files:
    everything, writers = frozenset(run.results), _writers(run)
    shown = run.arguments.paths(everything)
    return {
        shown[path]: Written(summarise(stored, run.evidence, everything, path=path), writers.get(disguised(path)))
        for path, stored in run.results.items()
        if path not in skipped
    }


def _library_caches(run: Run) -> list[str]:
    """What libraries left for themselves, under the user's cache or loose in the temporary folder."""
    cache = os.path.join(os.path.realpath(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")), "")
    temporary, writers = os.path.join(os.path.realpath(tempfile.gettempdir()), ""), _writers(run)

    def librarys(path: str) -> bool:
        site = writers.get(disguised(path))
        scratch = path.startswith(temporary) and path.removeprefix(temporary).partition("/")[0] in run.evidence.names
        return (path.startswith(cache) or scratch) and (site is None or site.via is not None)

    return [path for path in run.results if librarys(path) and not path.startswith(os.path.join(os.getcwd(), ""))]


def _shared_logs(run: Run) -> set[str]:
    wrote = ({note.subject for note in stream.notes if note.kind == "wrote"} for stream in run.trace.streams)
    writers = Counter(path for paths in wrote for path in paths)
    return {path for path in run.results if writers[disguised(path)] > 1}


def _same_lines(a: Run, b: Run, path: str) -> bool:
    """Whether ranks only took turns differently. Each line must hold a time, as a log's does and a table's doesn't."""
    sides = []
    for run in (a, b):
        if run.results[path].stat().st_size > _MOST_TEXT_BYTES:
            return False
        lines = tail(run.results[path], _MOST_TEXT_BYTES).splitlines()
        sides.append(sorted(masked(line, run.evidence) for line in lines))
        if set(sides[-1]) & set(lines):
            return False
    return sides[0] == sides[1]


def _printed_keys(a: Run, b: Run) -> frozenset[tuple[str, int]]:
    """Columns of numbers that both runs printed as often. Lines come and go with timing."""
    if len(a.trace.ordered) > 1 or filecmp.cmp(a.log, b.log, shallow=False):
        return frozenset()
    ours, theirs = (summarise_text(tail(run.log, _MOST_TEXT_BYTES), run.evidence, run.results) for run in (a, b))
    differing = compare_fields(ours, theirs)[0]
    return frozenset((PRINTED, x.key) for x, y in differing if x and y and x.kind == "number" and x.count == y.count)
