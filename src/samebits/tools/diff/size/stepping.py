"""Takes two streams through the matcher step by step, and holds it to account for every result."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator
from contextlib import suppress
from itertools import groupby, islice, zip_longest

from samebits.formats.trace.measures import distance
from samebits.formats.trace.model import COMPILED
from samebits.formats.trace.reading import Measured, Stream
from samebits.tools.diff import pairs
from samebits.tools.diff.size.building import Graph
from samebits.tools.diff.size.candidates import Candidates
from samebits.tools.diff.size.curves import by_label
from samebits.tools.diff.size.graph import MERGE, RECEIVED, SOURCE, Node, Op, Result
from samebits.tools.diff.size.judging import DATA, LONE, Finding, Pair, finding_at
from samebits.tools.diff.size.matching import INTEGERS, LEAST, Decided, Matcher
from samebits.tools.diff.size.regions import LIMITS, is_same, region_of

_MORE_OFTEN = "one run does this more often"
# Of one step. It bounds the memory.
MOST_EVENTS = 200_000
_READS = ("Tensor.tolist", "Tensor.numpy", "Tensor.__repr__")


def _steps(stream: Stream, first: int) -> Iterator[list[Measured]]:
    for _, events in groupby(stream.measured(first), key=lambda each: each.event.step):
        yield list(islice(events, MOST_EVENTS + 1))


def matched(pair: pairs.Pair, first: int) -> Matcher:
    """From step `first`, as the pair counts."""
    matcher, graphs, streams = Matcher(), (Graph(), Graph()), (pair.a, pair.b)
    steps = (_steps(stream, first + skipped) for stream, skipped in zip(streams, pair.skipped, strict=True))
    with suppress(Decided):
        for step, both in enumerate(zip_longest(*steps), first):
            shown = step + pair.skipped[0]
            if None in both:
                if pair.whole:
                    matcher.note(Finding("unknown", "only one run goes on", shown))
                break
            if not pair.has_ops(step):
                matcher.note(Finding("unknown", f"no ops were recorded from step {shown}, so a change may hide there"))
                break
            if max(map(len, both)) > MOST_EVENTS:
                why = f"a step has over {MOST_EVENTS:,} ops; `samebits.mark_step()` divides it"
                matcher.note(Finding("unknown", why, shown))
                break
            if step == min(pair.steps) and not pair.whole:
                break
            a, b = (
                graph.build(events, stream.settings_at(events[0].event.step))
                for graph, events, stream in zip(graphs, both, streams, strict=True)
            )
            ours, theirs = both[0][-1], both[1][-1]
            _Step(matcher, a, b, ours.optimizer == theirs.optimizer != 0 and _in_one_order(a, b)).run()
            if ours.collectives != theirs.collectives:
                matcher.note(Finding("unknown", f"the collectives of step {shown} have other reductions or roots"))
    return matcher


def _in_one_order(a: list[Op | Result], b: list[Op | Result]) -> bool:
    """Whether the optimizers list the same weights in the same places. Else one may be in another group."""
    ours, theirs = (
        [
            [each[0] for each in item.values]
            for item in items
            if isinstance(item, Result) and item.form.kind == "weights"
        ]
        for items in (a, b)
    )
    return all(i == j for x, y in zip(ours, theirs, strict=False) for i, j in by_label(x, y))


def _group(result: Result) -> Hashable:
    form = result.form
    return form.kind, form.name if form.kind == "result" or form.name == "autograd.grad" else ""


class _Step:
    def __init__(self, matcher: Matcher, a: list[Op | Result], b: list[Op | Result], same_optimizer: bool) -> None:
        self.matcher, self.items = matcher, a
        self.ops = [[item for item in items if isinstance(item, Op)] for items in (a, b)]
        self.results: list[dict[Hashable, deque[Result]]] = [defaultdict(deque), defaultdict(deque)]
        self.digests: list[set[bytes]] = []
        for items, ops, results in zip((a, b), self.ops, self.results, strict=True):
            for op in ops:
                if op.updating and same_optimizer:
                    op.constants, op.guard, op.vouched = 0, 0, True
            for item in items:
                if isinstance(item, Result):
                    results[_group(item)].append(item)
            self.digests.append({x.digest for op in ops for values in (op.inputs, op.outputs) for x in values})
        # The largest error in what this rank has given to a collective in this step.
        self.sent = 0.0
        self.trains = ("weights", "") in self.results[0]

    def run(self) -> None:
        idle = self._idle_limits()
        self._match_sources()
        self._drop_uneven()
        candidates = Candidates([op for op in self.ops[1] if op.name != SOURCE])
        for item in self.items:
            if isinstance(item, Op):
                self.matcher.take(item, candidates)
            elif (ours := self.results[0][_group(item)]) and ours[0] is item:
                self._compare(ours.popleft(), self.results[1][_group(item)].popleft())
        self._compare_numbers()
        self._count_reads()
        self._compare_unread()
        for op in idle[:1]:
            self.matcher.note(finding_at(op, "unknown", "only one run has this limit, which nothing has reached yet"))
        self._forget()

    def _idle_limits(self) -> list[Op]:
        found = []
        for ops, others in zip(self.ops, reversed(self.ops), strict=True):
            if not any(op.name == COMPILED for op in others):
                known = {0, *(op.guard for op in others)}
                limits = (op for op in ops if op.name in LIMITS and op.guard not in known)
                found += [op for op in limits if all(node.same and node.kind.precision for node in op.outputs)]
        return found

    def _match_sources(self) -> None:
        theirs: dict[bytes, deque[Node]] = defaultdict(deque)
        for op in self.ops[1]:
            if op.name == SOURCE:
                theirs[op.outputs[0].digest].append(op.outputs[0])
        for op in self.ops[0]:
            if op.name == SOURCE and (waiting := theirs[op.outputs[0].digest]):
                self.matcher.link(op.outputs[0], waiting.popleft(), 0.0)
        # The first weights have digests that don't depend on their order in memory.
        for a, b in zip(*(results.get(("start", ""), ()) for results in self.results), strict=False):
            for i, j in by_label([each[0] for each in a.values], [each[0] for each in b.values]):
                (_, digest, x, _), (_, other, y, _) = a.values[i], b.values[j]
                if x and y and digest == other and x.node.op.name == y.node.op.name == SOURCE and x.node.match is None:
                    self.matcher.join(x, y, 0.0 if x.view == y.view else LEAST)
        # One run may read a value through other views, or have made it with ops.
        for ops, others in zip(self.ops, reversed(self.digests), strict=True):
            for op in ops:
                if op.name == SOURCE and (node := op.outputs[0]).match is None and node.digest in others:
                    self.matcher.link(node, Node(op, 0, node.value, node.digest, node.kind), 0.0)
                    node.partner = None

    def _drop_uneven(self) -> None:
        """Results of a kind are paired in their order, if both runs have as many."""
        ours, theirs = self.results
        for group in list({**ours, **theirs}):
            if len(ours[group]) == len(theirs[group]):
                continue
            if (ours[group] or theirs[group])[0].form.name in _READS:
                # One run may log more.
                for results, others in zip(self.results, reversed(self.digests), strict=True):
                    kept = (each for each in results[group] if any(value[1] not in others for value in each.values))
                    results[group] = deque(kept)
                if len(ours[group]) == len(theirs[group]):
                    continue
            lone = max(ours[group], theirs[group], key=len)[-1]
            if lone.form.kind != "loss" and (lone.form.name not in _READS or (ours[group] and theirs[group])):
                self.matcher.note(Finding("unknown", _MORE_OFTEN, lone.step, lone.form))
            ours[group].clear()

    def _compare(self, a: Result, b: Result) -> None:
        matcher, kind = self.matcher, a.form.kind

        def doubt(why: str) -> None:
            matcher.note(Finding("unknown", why, b.step, b.form))

        found = by_label([each[0] for each in a.values], [each[0] for each in b.values])
        largest = max((sketch.norm for *_, sketch in a.values if sketch), default=0.0)
        for i, j in found:
            (value, digest, x, first), (other, other_digest, y, second) = a.values[i], b.values[j]
            exact = digest == other_digest and value[:2] == other[:2]
            if kind == "collective" and not exact:
                self.sent = max(self.sent, distance(first, second) or 0.0, x.resolved().node.error if x else 0.0)
            if kind == "received" and x and y and x.node.op.name == y.node.op.name == RECEIVED:
                # The parts that have not been read yet may differ, though this one doesn't.
                matcher.link(x.node, y.node, x.node.kind.precision and max(self.sent, x.node.kind.precision))
            if x is None or y is None:
                if not exact:
                    doubt("numbers or text differ that are no tensor's, and so can't be measured")
            elif kind == "received" and not exact and x.node.kind.precision:
                # What went in is judged on each rank.
                error = distance(first, second) or x.node.kind.precision
                if error > max(0.05, 30 * (self.sent + x.node.kind.precision)):
                    doubt("a collective's result differs by far more than what this rank gave it")
                if x.node.op.name != RECEIVED or y.node.op.name != RECEIVED:
                    matcher.join(x, y, error)
            elif exact:
                if x.resolved().node.match is None and y.resolved().node.match is None:
                    matcher.close(Pair(x, y, (first, second)))
            elif kind == "batch":
                doubt(DATA)
            elif not x.node.kind.precision:
                doubt(INTEGERS)
            elif is_same(x, y):
                matcher.read_differences |= a.form.name in _READS
                if distance(first, second) == float("inf"):
                    doubt("only one run has a NaN or an infinity")
            else:
                pair = Pair(x, y, (first, second) if first and second else None)
                if kind == "gradients" and _is_noise(pair, largest):
                    matcher.join(x, y, 1.0)
                else:
                    matcher.close(pair, final=True)
        if not len(found) == len(a.values) == len(b.values):
            doubt(f"the runs' {'results' if kind == 'result' else kind} are not the same tensors")

    def _compare_numbers(self) -> None:
        """Those that the script read from values with no match. A read in one run only is logging."""
        ours, theirs = (
            [op for op in ops if _reads_number(op) and not op.paired and op.outputs[0].digest not in others]
            for ops, others in zip(self.ops, reversed(self.digests), strict=True)
        )
        for a, b in zip(ours, theirs, strict=False):
            self.matcher.read_differences = True
            x, y = a.inputs[0], b.inputs[0]
            if a.name != "_local_scalar_dense" or a.name != b.name or not x.node.kind.precision:
                self.matcher.note(finding_at(b, "unknown", INTEGERS))
            elif not is_same(x, y):
                self.matcher.close(Pair(x, y), final=True)

    def _count_reads(self) -> None:
        """A line that reads numbers in both runs, but more in one, is a loop of another length and no added log."""
        reads = [[op for op in ops if _reads_number(op) and op.form.site] for ops in self.ops]
        ours, theirs = (Counter(op.form.site and op.form.site.text for op in ops) for ops in reads)
        for op in reads[1]:
            if ours[text := op.form.site and op.form.site.text] not in (0, theirs[text]):
                self.matcher.note(finding_at(op, "unknown", _MORE_OFTEN))
                return

    def _compare_unread(self) -> None:
        """Values that nothing read may be the program's answer, and those updated in place are its state."""
        sides: list[dict[int, list[Node]]] = []
        for ops, others in zip(self.ops, reversed(self.digests), strict=True):
            sides.append(defaultdict(list))
            for op in ops:
                for node in _unread(op):
                    if node.digest not in others:
                        sides[-1][node.kind.elements].append(node)
        for size in list({**sides[0], **sides[1]}):
            ours, theirs = sides[0][size], sides[1][size]
            for x, y in zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ():
                pair = Pair(x.use(), y.use())
                if x.op.name == y.op.name or not self.trains or not pair.far:
                    self.matcher.close(pair, final=True)
                else:
                    self.matcher.note(finding_at(y.op, "unknown", "values differ that nothing reads", pair.error))
            for node in ours + theirs if len(ours) != len(theirs) else ():
                if node.updates or not self.trains:
                    self.matcher.note(finding_at(node.op, "unknown", LONE))

    def _forget(self) -> None:
        """Cut the links to earlier values, so that memory doesn't grow with the steps."""
        for ops, others in zip(self.ops, reversed(self.digests), strict=True):
            for op in ops:
                for node in op.outputs:
                    if node.match is None and node.same is None and node.digest in others and not op.settled:
                        self.matcher.link(node, Node(op, 0, node.value, node.digest, node.kind), 0.0)
                        node.partner = None
                    elif node.match is None:
                        region_of(node.use(), keep=True)
        for op in self.ops[0] + self.ops[1]:
            for use in op.inputs:
                use.node.readers.clear()
            op.inputs = []
            for node in op.outputs:
                node.readers.clear()
                node.same = node.same.resolved() if node.same and node.match is None else None


def _reads_number(op: Op) -> bool:
    return bool(op.inputs and op.outputs) and op.outputs[0].value.type == "number" and not op.vouched


def _unread(op: Op) -> list[Node]:
    if op.paired or not op.outputs or op.name in (SOURCE, MERGE) or (op.vouched and op.outputs[0].kind.elements > 1):
        return []
    used = any(node.readers or node.match is not None or node.views for node in op.outputs)
    return [
        node
        for node in op.outputs
        if (not used or (node.updates and not (op.vouched and op.settled)))
        and not (node.overwritten or node.views or node.value.type == "number")
        and node.use().resolved().node.match is None
    ]


def _is_noise(pair: Pair, largest: float) -> bool:
    """Whether a bias's gradient is nothing but rounding in both runs, as that of an attention's keys always is."""
    first, second = pair.sketches
    if first is None or second is None or len(pair.a.value.type.split(",")) > 1:
        return False
    return max(first.norm, second.norm) < 16 * min(pair.precision, 2.0**-20) * largest and pair.objection() is None
