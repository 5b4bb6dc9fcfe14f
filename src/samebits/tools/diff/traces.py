"""Compares all the streams and files of two traces, and reaches a verdict."""

from collections import Counter
from dataclasses import dataclass, field

from samebits.formats.trace.model import COMPILED, Form
from samebits.formats.trace.reading import Stream, Trace
from samebits.formats.trace.redacting import relative
from samebits.tools._text import counted, listed
from samebits.tools.diff import files, streams, tallies
from samebits.tools.diff.changes import Changes
from samebits.tools.diff.files import FileChanges, Files
from samebits.tools.diff.pairs import Pair, resumed
from samebits.tools.diff.result import Compared, Verdict
from samebits.tools.diff.streams import Difference, Outcome

_BUCKETS = "DDP has other buckets"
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
    files: FileChanges = field(default_factory=FileChanges)
    # Whether values reached the script in one run only, as when it logs by the clock.
    extra_reads: bool = False
    # Each run's files, if they were looked at.
    written: tuple[Files, Files] | None = None
    # Whether the second run was to end at its first step that differs.
    ends_early: bool = False

    @property
    def verdict(self) -> Verdict:
        return "different" if self.difference else "inconclusive" if self.doubt else "identical"

    @property
    def known_difference(self) -> Difference:
        """For callers that have seen that there is one."""
        assert self.difference is not None
        return self.difference

    def noted(self, kind: str) -> tuple[bool, bool]:
        first, second = (any(note.kind == kind for note in trace.notes) for trace in (self.a, self.b))
        return first, second

    def same_outline(self) -> bool:
        """Whether the batches, losses, gradients and weights match."""
        outcomes = [streams.compare(pair._replace(outline=True, results=False), True) for pair in self.pairs]
        return all(outcome.difference is None for outcome in outcomes)

    def differ_in(self, path: str, changes: FileChanges, outcomes: list[Outcome]) -> None:
        form = Form("file", path, "step", "", changes.site, (), ())
        first, second = ((trace.ordered or trace.streams)[0] for trace in (self.a, self.b))
        gaps = [gap for outcome in outcomes for gap in outcome.gaps]
        self.files = changes
        self.difference = Difference(first, second, form, None, Changes([], [], [], [], []), gaps=gaps)


def compare(
    a: Trace,
    b: Trace,
    *,
    find_resume: bool = False,
    written: tuple[Files, Files] | None = None,
    with_files: bool = False,
    on_top: bool = False,
) -> Comparison:
    """`written` replaces the traces' own lists of files. With `on_top`, the second run began on the first's files."""
    ours, theirs = _by_process(a), _by_process(b)
    pairs = [(resumed if find_resume else Pair)(ours[key], theirs[key]) for key in ours if key in theirs]
    no_sandbox = written is None
    if written is None and a.files is not None and b.files is not None:
        written = a.files, b.files
    with_files |= written is not None and any(written)
    outcomes = [streams.compare(pair, with_files) for pair in pairs]
    found = Comparison(a, b, pairs, written=written)
    if any(each.difference for each in outcomes) and (why := _why_ops_may_differ(found, on_top)):
        outlines = [streams.compare(pair._replace(outline=True), with_files) for pair in pairs]
        if all(each.difference is None and each.values for each in outlines):
            outcomes = outlines
            found.notes.append(f"The ops differ, since {why}. The results don't.")
        elif why == _BUCKETS and any(each.difference for each in outlines):
            # The ops first differ where DDP lays its buckets out, which changes no value yet.
            outcomes = outlines
    differences = [outcome.difference for outcome in outcomes if outcome.difference is not None]
    tallied = tallies.Tallied()
    if differences:
        first = found.difference = min(differences, key=_execution_order)
        if others := sorted({each.a.rank for each in differences} - {first.a.rank}):
            found.notes.append(_spread_note(first, differences, others))
    else:
        tallied = tallies.compare(a, b, any(pair.a.steps or _has_results(pair.a) for pair in pairs))
        found.difference = tallied.difference
    found.extra_reads = any(outcome.extra_reads for outcome in outcomes)
    found.compared = Compared(
        ranks=len({pair.a.rank for pair in pairs}) or bool(tallied.values),
        steps=max((outcome.steps for outcome in outcomes), default=0),
        ops=sum(outcome.ops for outcome in outcomes) + tallied.ops,
        values=sum(outcome.values for outcome in outcomes) + tallied.values,
    )
    is_resumed = any(any(pair.skipped) for pair in pairs)
    alike = all(pair.a.end == pair.b.end and pair.steps[0] == pair.steps[1] for pair in pairs)
    if found.difference is None and written is not None and alike and a.streams and b.streams:
        changes = files.compare(*written, on_top=on_top, resumed=is_resumed, no_sandbox=no_sandbox)
        found.notes += changes.notes
        if len(changes.paths) > 1:
            found.notes.append(f"More files differ: {listed(changes.paths[1:])}.")
        if changes.path is not None:
            found.differ_in(changes.path, changes, outcomes)
    for pair in pairs[:1]:
        for name, skipped in zip(("second", "first"), pair.skipped, strict=True):
            if skipped:
                found.notes.append(
                    f"The {name} run resumes after {counted(skipped, 'step')}, and is compared from there, "
                    "less what libraries compute outside the model."
                )
    if found.difference is None:
        found.doubt = _doubt(found, ours.keys() ^ theirs.keys(), outcomes, tallied.doubt)
        found.notes += tallied.notes + _caveats(pairs, outcomes)
    return found


def _why_ops_may_differ(found: Comparison, on_top: bool) -> str | None:
    """A reason why the runs may reach the same results through different ops."""
    if on_top:
        return "one run found the other's files"
    if len({is_compiled(trace) for trace in (found.a, found.b)}) > 1:
        return "one run was compiled"
    caps = [{note.value for note in trace.notes if note.kind == "buckets"} for trace in (found.a, found.b)]
    # DDP lays its buckets out anew after its first step.
    if all(caps) and (caps[0] != caps[1] or any(any(pair.skipped) for pair in found.pairs)):
        return _BUCKETS
    return None


def is_compiled(trace: Trace) -> bool:
    graphs = (form.name == COMPILED for stream in trace.streams for form in stream.forms)
    return any(note.kind == "compiled" for note in trace.notes) or any(graphs)


def _by_process(trace: Trace) -> dict[tuple[int, int], Stream]:
    """By rank, and then by order of starting."""
    counts: Counter[int] = Counter()
    keyed = {}
    for stream in trace.ordered:
        counts[stream.rank] += 1
        keyed[stream.rank, counts[stream.rank]] = stream
    return keyed


def _execution_order(found: Difference) -> tuple[object, ...]:
    # A parent sets its ranks up before their first step, and reads their results after their last.
    waits = found.a.steps == 0 and found.form.kind == "result"
    return found.form.kind == "received", waits, found.when, found.a.rank


def _spread_note(first: Difference, differences: list[Difference], others: list[int]) -> str:
    ranks = f"rank{'s' if len(others) > 1 else ''} {', '.join(map(str, others[:16]))}{', ...' * (len(others) > 16)}"
    rest = [each for each in differences if each.a.rank != first.a.rank]
    if first.form.kind != "received" and all(each.form.kind == "received" for each in rest):
        return f"It began on rank {first.a.rank}, and reached {ranks} through {rest[0].form.name}."
    return f"It was seen first on rank {first.a.rank}, and also on {ranks}."


def _has_results(stream: Stream) -> bool:
    return any(form.kind == "result" or form.name == "aten._local_scalar_dense.default" for form in stream.forms)


def _doubt(found: Comparison, unpaired: set[tuple[int, int]], outcomes: list[Outcome], other: str | None) -> str | None:
    for name, trace in (("first", found.a), ("second", found.b)):
        for stream in trace.ordered:
            if stream.end in _ENDINGS:
                rank = f" of rank {stream.rank}" if len(trace.ordered) > 1 else ""
                ending = f"{_ENDINGS[stream.end]} after {counted(stream.steps, 'step')}"
                return f"the {name} trace{rank} {ending}; all until then matches"
    if unpaired and found.pairs:
        sizes = " and ".join(str(len(trace.ordered)) for trace in (found.a, found.b))
        return f"the traces hold different processes ({sizes}); those in both match"
    if refused := sorted(set().union(*(outcome.refused for outcome in outcomes))):
        return f"`mark_step` was given what can't be read ({listed(refused)}); all else matches"
    if other is None and not found.compared.values:
        seen = any(stream.forms for stream in found.a.streams) and any(stream.forms for stream in found.b.streams)
        return "the runs have no value in common to compare" if seen else "no PyTorch op was seen"
    return other


def _caveats(pairs: list[Pair], outcomes: list[Outcome]) -> list[str]:
    notes = []
    if extra := sum(outcome.extra for outcome in outcomes):
        site = next((outcome.extra_site for outcome in outcomes if outcome.extra_site), None)
        where = f" (from {relative(site.file)}:{site.line})" if site else ""
        notes.append(f"{counted(extra, 'op')} ran in one run only{where}, and reached no result.")
    if any(outcome.ops_until is not None for outcome in outcomes):
        some = "Some steps were" if any(outcome.ops for outcome in outcomes) else "Steps were"
        old = any(stream.version == 1 for pair in pairs for stream in pair[:2])
        outline = f"{'' if old else 'results, '}batches, losses, gradients and weights"
        notes.append(f"{some} compared by their {outline} only.")
    if any(stream.end == "stopped" for pair in pairs for stream in pair[:2]):
        notes.append(f"The script was stopped after {counted(max(each.steps for each in outcomes), 'step')}.")
    if sites := [site for outcome in outcomes for site in outcome.times]:
        lines = dict.fromkeys(f"{relative(site.file)}:{site.line}" if site else "a library" for site in sites)
        notes.append(f"Set aside, since they hold readings of the clock or a run's name: values at {listed(lines)}.")
    if any(outcome.loose for outcome in outcomes):
        notes.append("A buffer from `empty` differs. It may hold unwritten bytes, and no computed result differs.")
    if unreadable := sorted(set().union(*(outcome.unreadable for outcome in outcomes))):
        notes.append(f"Not compared, since they can't be read: {listed(unreadable)}.")
    return notes
