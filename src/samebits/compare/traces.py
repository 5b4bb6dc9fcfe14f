"""Compares all the streams of two traces, and reaches a verdict."""

from dataclasses import dataclass, field

from samebits.compare import streams
from samebits.compare.changes import Changes
from samebits.compare.result import Compared, Verdict
from samebits.compare.streams import Difference, Outcome, Pair
from samebits.compare.text import counted, short_path
from samebits.trace.model import Form
from samebits.trace.reading import Stream, Trace

_ENDINGS = {None: "is cut short", "crashed": "ends in an error"}


@dataclass
class Comparison:
    a: Trace
    b: Trace
    pairs: list[Pair]
    difference: Difference | None = None
    # Why equal digests don't settle it.
    doubt: str | None = None
    compared: Compared = field(default_factory=Compared)
    notes: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        return "different" if self.difference else "inconclusive" if self.doubt else "identical"


def compare(a: Trace, b: Trace, *, find_resume: bool = False) -> Comparison:
    ours, theirs = _by_process(a), _by_process(b)
    pairs = [(streams.resumed if find_resume else Pair)(ours[key], theirs[key]) for key in ours if key in theirs]
    outcomes = [streams.compare(pair) for pair in pairs]
    found = Comparison(a, b, pairs)
    found.compared = Compared(
        ranks=len({pair.a.rank for pair in pairs}),
        steps=max((outcome.steps for outcome in outcomes), default=0),
        ops=sum(outcome.ops for outcome in outcomes),
        values=sum(outcome.values for outcome in outcomes),
    )
    differences = [outcome.difference for outcome in outcomes if outcome.difference is not None]
    if differences:
        first = found.difference = min(differences, key=_execution_order)
        if others := sorted({each.a.rank for each in differences} - {first.a.rank}):
            found.notes.append(_spread_note(first, differences, others))
    else:
        _compare_tallies(found)
    for pair in pairs[:1]:
        for name, skipped in zip(("second", "first"), pair.skipped, strict=True):
            if skipped:
                found.notes.append(
                    f"The {name} run resumes after {counted(skipped, 'step')}, and is compared from there."
                )
    if found.difference is None:
        found.doubt = _doubt(found, ours.keys() ^ theirs.keys()) or found.doubt
        found.notes += _caveats(pairs, outcomes)
    return found


def _by_process(trace: Trace) -> dict[tuple[int, int], Stream]:
    """By rank, and then by order of starting."""
    counts: dict[int, int] = {}
    keyed = {}
    for stream in trace.ordered:
        counts[stream.rank] = counts.get(stream.rank, 0) + 1
        keyed[stream.rank, counts[stream.rank]] = stream
    return keyed


def _execution_order(found: Difference) -> tuple[object, ...]:
    # A parent sets its ranks up before their first step, and reads their results after their last.
    waits = found.a.steps == 0 and found.form.kind == "result"
    return found.form.kind == "received", waits, found.step, found.position, found.a.rank


def _spread_note(first: Difference, differences: list[Difference], others: list[int]) -> str:
    ranks = f"rank{'s' if len(others) > 1 else ''} {', '.join(map(str, others[:16]))}{', ...' * (len(others) > 16)}"
    rest = [each for each in differences if each.a.rank != first.a.rank]
    if first.form.kind != "received" and all(each.form.kind == "received" for each in rest):
        return f"It began on rank {first.a.rank}, and reached {ranks} through {rest[0].form.name}."
    return f"It was seen first on rank {first.a.rank}, and also on {ranks}."


def _tallies(trace: Trace) -> dict[str, tuple[Stream, Form, int, int]]:
    totals: dict[str, tuple[Stream, Form, int, int]] = {}
    for stream in trace.streams:
        for form, count, total in stream.tallies:
            key = f"{stream.rank}\0{form.key}"
            before = totals.get(key, (stream, form, 0, 0))
            totals[key] = *before[:2], before[2] + count, (before[3] + total) % 2**64
    return totals


def _compare_tallies(found: Comparison) -> None:
    """What ran in other threads and in helper processes, where only the set of results is fixed."""
    ours, theirs = _tallies(found.a), _tallies(found.b)
    everything = found.a.streams + found.b.streams
    lost = any(stream.helper and stream.forms and stream.end != "finished" for stream in everything)
    lost |= any(stream.end == "stopped" for stream in everything)
    uneven = ours.keys() != theirs.keys() or any(ours[key][2] != theirs[key][2] for key in ours)
    if not lost:
        for key, (stream, form, count, total) in ours.items():
            # A thread that ran ahead by another amount may have done other work in as many ops.
            if uneven or key not in theirs:
                break
            if total != theirs[key][3]:
                changes = Changes([], list(form.outputs), [], [])
                found.difference = Difference(stream, theirs[key][0], form, None, changes, with_ops=False)
                return
            found.compared = Compared(
                ranks=found.compared.ranks or 1,
                steps=found.compared.steps,
                ops=found.compared.ops + count * (form.kind == "op"),
                values=found.compared.values + count * len(form.outputs),
            )
    if uneven or (lost and any(stream.forms and stream.helper for stream in everything)) or (lost and ours):
        doubt = "other threads or helper processes ran different numbers of ops, or were ended early"
        trains = any(form.kind == "weights" for _, form, _, _ in (*ours.values(), *theirs.values()))
        if trains or not (found.compared.steps or any(_has_results(pair.a) for pair in found.pairs)):
            found.doubt = doubt
        else:
            found.notes.append(f"Not compared, except where the main thread read their results: {doubt}.")


def _has_results(stream: Stream) -> bool:
    return any(form.kind == "result" or form.name == "aten._local_scalar_dense.default" for form in stream.forms)


def _doubt(found: Comparison, unpaired: set[tuple[int, int]]) -> str | None:
    for name, trace in (("first", found.a), ("second", found.b)):
        for stream in trace.ordered:
            if stream.end in _ENDINGS:
                rank = f" of rank {stream.rank}" if len(trace.ordered) > 1 else ""
                ending = f"{_ENDINGS[stream.end]} after {counted(stream.steps, 'step')}"
                return f"the {name} trace{rank} {ending}; all until then matches"
    if unpaired and found.pairs:
        sizes = " and ".join(str(len(trace.ordered)) for trace in (found.a, found.b))
        return f"the traces hold different processes ({sizes}); those in both match"
    if not found.compared.values:
        seen = any(stream.forms for stream in found.a.streams) and any(stream.forms for stream in found.b.streams)
        return "the runs have no value in common to compare" if seen else "no PyTorch op was seen"
    return None


def _caveats(pairs: list[Pair], outcomes: list[Outcome]) -> list[str]:
    notes = []
    if extra := sum(outcome.extra for outcome in outcomes):
        site = next((outcome.extra_site for outcome in outcomes if outcome.extra_site), None)
        where = f" (from {short_path(site.file)}:{site.line})" if site else ""
        notes.append(f"{counted(extra, 'op')} ran in one run only{where}, and changed nothing that was compared.")
    if any(outcome.ops_until is not None for outcome in outcomes):
        some = "Some steps were" if any(outcome.ops for outcome in outcomes) else "Steps were"
        notes.append(f"{some} compared by their batches, losses, gradients and weights only.")
    if any(stream.end == "stopped" for pair in pairs for stream in pair[:2]):
        notes.append(f"The script was stopped after {counted(max(each.steps for each in outcomes), 'step')}.")
    if any(outcome.loose for outcome in outcomes):
        notes.append("A buffer from `empty` differs. It may hold unwritten bytes, and no computed result differs.")
    if unreadable := sorted(set().union(*(outcome.unreadable for outcome in outcomes))):
        notes.append(f"Not compared, since they can't be read: {', '.join(unreadable[:8])}.")
    return notes
