"""Matches the values of two runs: those of the same op on matched inputs, and else those that are close."""

import itertools
import math
from collections.abc import Hashable

from samebits.formats.trace.measures import distance
from samebits.formats.trace.model import COMPILED
from samebits.tools.diff.size.candidates import Candidates, role_of
from samebits.tools.diff.size.graph import MERGE, PRODUCTS, SINGLE, SOURCE, Node, Op, Use
from samebits.tools.diff.size.judging import (
    CONSTANTS,
    DRAWS,
    GUARDS,
    UNMEASURED,
    Finding,
    Pair,
    blame,
    far_limit,
    finding_at,
)
from samebits.tools.diff.size.regions import is_opaque, region_of, unmatched_behind

# The error of values that differ, where the sketches show less.
LEAST = 1e-18
# These can bury a large change to a small term.
_SUMS = frozenset(("add", "sub", "addcmul", "addcdiv", "lerp", "cat"))
# Equal inputs may give results that are far apart here, where several elements are written to one place.
_RACES = ("put", "scatter", "index_copy", "unpool")
_NARROW = ("bool", "int8", "uint8", "int16", "uint16")
_MOST_STEADY = 100_000
INTEGERS = "integers differ that reach the script"


class Decided(Exception):
    """Nothing later can change the answer."""


class Matcher:
    def __init__(self) -> None:
        # The first of each kind.
        self.findings: dict[str, Finding] = {}
        self.coarsest = 0.0
        # Whether the script has read a number that differs, from which it may compute constants.
        self.read_differences = False
        self._steady: set[Hashable] = set()
        self._numbers = itertools.count()
        # Pairs of formulas that were shown to differ by rounding, and the first run's values midway through them.
        # `_ends` has the first run's formulas, each with the last ops of the second's.
        self._rules: set[Hashable] = set()
        self._ends: dict[int, set[str]] = {}
        self._midway: set[Hashable] = set()
        self._roles: dict[Hashable, Hashable] = {}

    def note(self, finding: Finding) -> None:
        if finding.why == DRAWS:
            self.findings["unknown"] = finding
        doubted = self.findings.get("unknown")
        if finding.kind == "real" and doubted and _place(doubted) == _place(finding):
            # The same line in an earlier layer, where its error was smaller.
            finding = finding._replace(form=doubted.form, error=doubted.error, expected=None)
        self.findings.setdefault(finding.kind, finding)
        if finding.kind == "real" or finding.why == DRAWS:
            raise Decided

    def _may_be_computed(self, op: Op) -> bool:
        """Whether its constants may come from a number that the script read, and so differ by rounding."""
        return self.read_differences and (op.form.key, op.constants) not in self._steady

    def link(self, a: Node, b: Node, error: float) -> None:
        a.match = b.match = next(self._numbers)
        a.error = b.error = error
        a.partner = b

    def take(self, op: Op, candidates: Candidates) -> None:
        """The first run's next op."""
        if op.name == SOURCE:
            return
        twin = None if is_opaque(op) else candidates.twin(op)
        if twin is not None and self._drew_alike(op, twin):
            self._follow(op, twin)
            return
        for node in op.outputs:
            if node.use().resolved().node.match is None and node.value.type != "number":
                region_of(node.use(), keep=True)
                self._look_for(node, candidates)

    def _drew_alike(self, a: Op, b: Op) -> bool:
        if a.generator is None and b.generator is None:
            return True
        pairs = [Pair(x.use(), y.use()) for x, y in zip(a.outputs, b.outputs, strict=True)]
        if all(pair.exact for pair in pairs):
            return True
        if a.generator != b.generator or any(pair.a.value.order != pair.b.value.order for pair in pairs):
            return False
        # One state may still give other numbers in another dtype.
        limit = far_limit(max(a.precision, b.precision), _incoming(a, b))
        retyped = any(pair.a.value.type != pair.b.value.type for pair in pairs)
        return all((retyped or _incoming(a, b) > 0) if pair.error is None else pair.error <= limit for pair in pairs)

    def _follow(self, a: Op, b: Op) -> None:
        """The same op on the same inputs passes their difference on, however much it amplifies it."""
        a.paired = b.paired = True
        if a.constants and a.form.module and len(self._steady) < _MOST_STEADY:
            self._steady.update(((a.form.key, a.constants), (b.form.key, b.constants)))
        incoming, precision = None, max(a.precision, b.precision)
        for x, y in zip(a.outputs, b.outputs, strict=True):
            if x.digest == y.digest and x.value[:2] == y.value[:2]:
                self.link(x, y, 0.0)
                continue
            incoming = _incoming(a, b) if incoming is None else incoming
            error = distance(x.sketch, y.sketch)
            if x.value.type == "number":
                self.read_differences = True
                if a.name != "_local_scalar_dense" or not all(use.node.kind.precision for use in a.inputs):
                    self.note(finding_at(b, "unknown", INTEGERS))
            elif _may_wrap(x, y):
                self.note(finding_at(b, "unknown", "integers have other types, one of which may be too narrow"))
            elif a.name == MERGE or (x.value.order != y.value.order and not x.kind.precision):
                error = incoming
            elif not x.kind.precision and x.value.type == y.value.type:
                if not incoming:
                    self.note(finding_at(b, "real", "equal inputs give other integers"))
                # An index that falls another way changes all that it selects.
                error = 1.0
            else:
                self._check(b, x, error, incoming, precision)
                self._rounded(b, error, precision)
            self.link(x, y, max(incoming, precision, LEAST) if error is None else min(max(error, LEAST), 2))

    def _check(self, op: Op, node: Node, error: float | None, incoming: float, precision: float) -> None:
        if error is None:
            if not incoming and any(word in op.name for word in _RACES) and "add" not in op.name:
                self.note(finding_at(op, "unknown", UNMEASURED))
            return
        noise = precision + incoming
        if math.isinf(error):
            self.note(finding_at(op, "unknown", "only one run has a NaN or an infinity"))
        elif not incoming and error > 64 * precision and node.sketch is not None:
            # A sum that cancels keeps the rounding of its terms.
            terms = max((use.node.sketch.norm for use in op.inputs if use.node.sketch), default=0.0)
            if error * node.sketch.norm > 16 * precision * terms:
                real = error > max(far_limit(precision, 0), 1e-3)
                why = "equal inputs give results that are further apart than rounding usually makes them"
                self.note(finding_at(op, "real" if real else "unknown", why, error, precision))
        elif (op.name in PRODUCTS and error > 1000 * noise) or (
            op.form.phase == "forward" and node.kind.elements > 1 and error > max(0.05, 30 * noise)
        ):
            self.note(finding_at(op, "unknown", "the same op makes far more of the error that came in", error))

    def _rounded(self, op: Op, error: float | None, precision: float) -> None:
        self.coarsest = max(self.coarsest, precision)
        if not (op.inputs or error):
            return
        first = self.findings.setdefault("rounding", finding_at(op, "rounding", "", error))
        if error and not first.error:
            self.findings["rounding"] = first._replace(error=error)

    def _look_for(self, node: Node, candidates: Candidates) -> None:
        formula, role = region_of(node.use()).formula, role_of(node)
        if (formula, role) in self._midway:
            return
        pairs = [Pair(node.use(), other.use()) for other in candidates.near(node, self._roles.get(role))]
        pairs.sort(key=lambda pair: (3 if pair.error is None else pair.error, pair.b.node.op.number))
        ends = [pair for pair in pairs if pair.b.node.op.name in self._ends.get(formula, ())]
        for pair in sorted(ends, key=lambda pair: role_of(pair.b.node) != self._roles.get(role)):
            if pair.rule in self._rules and not pair.far:
                self.close(pair)
                return
        best = next(filter(_may_be_one, pairs[:4]), None)
        if best is None:
            # Such as statistics that the other run never had. Later, a larger error could match them by chance.
            if node.op.settled and formula not in self._ends:
                self._midway.add((formula, role))
            return
        # Few numbers may be equal by chance, and would not be in the next step.
        if node.sketch is None and node.kind.precision and node.kind.elements < 64:
            return
        # Of equal ones, the first with all the inputs: a weight of 1 changes nothing now, and will later.
        best = max((pair for pair in pairs[:8] if (pair.exact, pair.error) == (best.exact, best.error)), key=_shared)
        if not _is_early(best):
            self.close(best)

    def close(self, pair: Pair, final: bool = False) -> None:
        """Judge a pair, and match it whatever comes of that, so that a later change can still be placed."""
        known = pair.rule in self._rules
        doubt = pair.doubt(known)
        inner = pair.inputs(strict=True)
        measured = any(each.error is not None or not all(region.depth for region in each.regions) for each in inner)
        apart = [each for each in inner if not each.within_rounding]
        buried = (measured and apart and pair.op.name in _SUMS) or any(each.alike for each in apart)
        if doubt is None and buried and not pair.regions[0].vouched:
            doubt = "an input of this op differs by more than its result shows"
        if doubt is not None and not pair.exact:
            self.note(blame(pair, doubt, final, self._may_be_computed))
        elif pair.exact and _is_latent(pair):
            self.note(finding_at(pair.op, "unknown", f"{doubt}, which changed nothing here", 0.0))
        elif not pair.exact:
            self._rounded(pair.op, pair.error, pair.precision)
        if doubt is None and not known and _proves(pair):
            self._learn(pair)
        error = 0.0 if pair.exact else max(pair.incoming, pair.precision) if pair.error is None else pair.error
        error = error if pair.exact else min(max(error, LEAST), 2)
        if doubt is None and len(inner) == 1 and not measured and pair.op.name in ("mul", "div"):
            # As with a loss that is logged before it is scaled.
            self._learn(inner[0])
            self.join(inner[0].a, inner[0].b, error)
        self._settle(pair)
        self.join(pair.a, pair.b, error)

    def join(self, a: Use, b: Use, error: float) -> None:
        nodes = []
        for use in (a, b):
            node = use.node
            if use.view or node.match is not None:
                node = Node(node.op, node.index, use.value, use.digest, node.kind, readers=node.readers)
                use.node.views = {**(use.node.views or {}), use.view: node}
            nodes.append(node)
        self.link(nodes[0], nodes[1], error)

    def _learn(self, pair: Pair) -> None:
        self._rules.add(pair.rule)
        self._ends.setdefault(pair.regions[0].formula, set()).add(pair.b.node.op.name)
        self._midway.discard((pair.regions[0].formula, role_of(pair.a.node)))

    def _settle(self, pair: Pair) -> None:
        self._roles[role_of(pair.a.node)] = role_of(pair.b.node)
        x, y = pair.regions
        region_of(pair.b, keep=True)
        # One number says little of what lies behind it. The gradients will.
        if pair.a.node.kind.elements == 1:
            return
        shared = {op.guard for op in x.guarded} & {op.guard for op in y.guarded}
        for op in x.guarded + y.guarded:
            op.guard *= op.guard not in shared and not (x.opaque or y.opaque)
        # Nor does a side result, such as an attention's log-sum-exp, while the main one has no match.
        if any(use.node.index and use.node.op.outputs[0].match is None for use in (pair.a, pair.b)) and not (
            x.opaque or y.opaque or x.vouched
        ):
            return
        learnt = pair.rule in self._rules
        for use in (pair.a, pair.b):
            waiting = [use.node.op] if use.node.match is None else []
            while waiting:
                op = waiting.pop()
                if op.settled:
                    continue
                op.settled = True
                waiting += unmatched_behind(op)
                if learnt and use is pair.a and op is not use.node.op:
                    midway = (node for node in op.outputs if node.match is None)
                    self._midway.update((region_of(node.use()).formula, role_of(node)) for node in midway)


def _place(finding: Finding) -> Hashable:
    return finding.step, finding.form and (finding.form.name, finding.form.phase, finding.form.site)


def _may_wrap(a: Node, b: Node) -> bool:
    types = {node.value.type.partition("[")[0] for node in (a, b)}
    return len(types) > 1 and types != {"bool", "uint8"} and not types.isdisjoint(_NARROW)


def _incoming(a: Op, b: Op) -> float:
    found = 0.0
    for x, y in zip(a.inputs, b.inputs, strict=True):
        if x.digest != y.digest:
            x, y = x.resolved(), y.resolved()
            found = max(found, x.node.error, x.cast, y.cast)
    return found


def _may_be_one(pair: Pair) -> bool:
    """Unrelated values may be close too, as all those near 1 are."""
    if pair.exact or pair.error is None or pair.error > 0.25:
        return pair.exact
    # Before the second run's region is summed up, which for an unrelated value may lie far ahead.
    x, op = region_of(pair.a), pair.b.node.op
    rough = max(x.precision, op.precision, *(use.cast for use in op.inputs), pair.a.node.kind.precision)
    if not (x.opaque or op.name == COMPILED) and pair.error > far_limit(rough, x.error):
        return False
    y = pair.regions[1]
    if x.opaque or y.opaque:
        return pair.error <= far_limit(pair.precision, min(pair.incoming, 1e-3))
    related = _shared(pair) or not (x.inputs and y.inputs)
    return bool(related) and pair.error <= far_limit(pair.precision, min(x.error, y.error))


def _shared(pair: Pair) -> int:
    return len({*pair.regions[0].inputs} & {*pair.regions[1].inputs})


def _is_latent(pair: Pair) -> bool:
    """Whether equal results come from one op with other constants, which other data may yet show."""
    x, y = pair.regions
    if not pair.a.node.kind.precision or not (x.inputs and y.inputs):
        return False
    objection = pair.objection()
    return (objection == CONSTANTS and x.depth == 1) or (objection == GUARDS and all(pair.guards()))


def _proves(pair: Pair) -> bool:
    """Whether its closeness says something of its formulas. Two tensors of zeros don't."""
    if not pair.exact:
        return True
    x, y = pair.regions
    # In a low precision, an input that one run ignores could go unseen once it is no longer zero.
    return None not in pair.sketches and (pair.precision <= SINGLE or {*x.inputs} == {*y.inputs})


def _is_early(pair: Pair) -> bool:
    """Whether the first run has yet to take in an input of the second's, as a norm does its weight and bias."""
    x, y = pair.regions
    if {*y.inputs} <= {*x.inputs} and not pair.guards()[1]:
        return False
    nodes = [pair.a.node]
    for _ in range(4):
        later = (out for node in nodes for op in node.readers[:8] for out in op.outputs[:1])
        nodes = [out for out in later if out.kind.elements == pair.a.node.kind.elements][:16]
        for node in nodes:
            error = Pair(node.use(), pair.b).error
            if error is not None and error <= (pair.error or 0) * (1 if y.opaque else 2):
                return True
    return False
