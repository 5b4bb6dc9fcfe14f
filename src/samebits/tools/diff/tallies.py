"""Compares what ran in other threads and in helper processes, where only the set of results is fixed."""

from dataclasses import dataclass, field

from samebits.formats.trace.model import Tally
from samebits.formats.trace.reading import Stream, Trace
from samebits.tools.diff.changes import Changes
from samebits.tools.diff.streams import Difference

_Totals = dict[str, tuple[Stream, Tally]]


@dataclass
class Tallied:
    difference: Difference | None = None
    doubt: str | None = None
    notes: list[str] = field(default_factory=list)
    ops: int = 0
    values: int = 0


def _totals(trace: Trace, pooled: bool) -> _Totals:
    totals: _Totals = {}
    for stream in trace.streams:
        for tally in stream.tallies:
            if pooled == (stream.helper or tally.in_task):
                key = f"{stream.rank}\0{tally.form.key}"
                first, before = totals.get(key, (stream, tally._replace(events=0, total=0)))
                total = (before.total + tally.total) % 2**64
                totals[key] = first, before._replace(events=before.events + tally.events, total=total)
    return totals


def compare(a: Trace, b: Trace, has_results: bool) -> Tallied:
    """`has_results` is whether the main thread shows an outcome of its own."""
    found, streams = Tallied(), a.streams + b.streams
    stopped = any(stream.end == "stopped" for stream in streams)
    for pooled, who in ((True, "a pool's workers or helper processes"), (False, "other threads")):
        ours, theirs = _totals(a, pooled), _totals(b, pooled)
        matched = [key for key in ours if key in theirs and ours[key][1].events == theirs[key][1].events]
        lost = pooled and any(stream.helper and stream.busy for stream in streams)
        uneven = lost or not len(matched) == len(ours) == len(theirs)
        changed = [key for key in matched if ours[key][1].total != theirs[key][1].total]
        # A thread that ran ahead by another amount may have done other work in as many ops.
        if changed and not (uneven or stopped):
            (stream, tally), other = ours[changed[0]], theirs[changed[0]][0]
            changes = Changes([], list(tally.form.outputs), [], [], [])
            found.difference = Difference(stream, other, tally.form, None, changes, with_ops=False)
            return found
        for tally in (ours[key][1] for key in matched if key not in changed):
            found.ops += tally.events * (tally.form.kind == "op")
            found.values += tally.events * len(tally.form.outputs)
        if uneven or changed:
            doubt = f"{who} ran different numbers of ops, or were ended at work"
            trains = any(tally.form.kind == "weights" for _, tally in (*ours.values(), *theirs.values()))
            if trains or not has_results or ((pooled or changed) and not stopped):
                found.doubt = doubt
            else:
                found.notes.append(f"Not compared, except where the main thread read their results: {doubt}.")
    if any(note.kind == "unrecorded" for note in a.notes + b.notes):
        found.doubt = "processes that `samebits.record` can't reach did a part of the work; use `samebits record`"
    return found
