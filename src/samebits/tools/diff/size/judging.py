"""Judges two values that the runs reached by different ops, and finds the op where they part."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Literal, NamedTuple

from samebits.formats.trace.measures import Sketch, distance
from samebits.formats.trace.model import Form
from samebits.tools.diff.size.graph import MERGE, SINGLE, SOURCE, Op, Region, Use
from samebits.tools.diff.size.regions import is_same, open_inputs, region_of

# Past this much incoming error, in units of the precision, a rewrite's own error can't be seen.
_SHARP = 256
# These give one result for inputs that differ, as by a shift, a scale, an order or a masked part.
_ABSORBING = (
    *("softmax", "norm", "logsumexp", "attention", "max", "min", "sum", "mean", "var", "std", "where", "mask"),
    *("tri", "index", "gather", "scatter", "loss", "relu", "clamp", "abs", "pow", "sort", "topk", "exp"),
)
DRAWS = "the runs drew other random numbers"
DATA = "values from outside torch differ"
CONSTANTS = "the same ops have other constants"
GUARDS = "the runs have other epsilons or limits"
LONE = "only one run has this op"
UNMEASURED = "values differ that have too few distinct elements to be measured"


class Finding(NamedTuple):
    kind: Literal["rounding", "real", "unknown"]
    why: str
    step: int | None = None
    form: Form | None = None
    error: float | None = None
    # The error that came in, or the precision if that is more.
    expected: float | None = None


def finding_at(op: Op, kind: Literal["rounding", "real", "unknown"], why: str, *errors: float | None) -> Finding:
    return Finding(kind, why, op.step, op.form, *errors)


def far_limit(precision: float, incoming: float, jumps: bool = False) -> float:
    """An error above this is more than rounding makes of the error that came in."""
    limit = min(32 * (8 * precision + incoming), max(16 * (precision + incoming), 0.02))
    return max(limit, 0.3) if jumps else limit


class Pair:
    """A value from each run."""

    def __init__(self, a: Use, b: Use, sketches: tuple[Sketch | None, Sketch | None] | None = None) -> None:
        self.a, self.b = a, b
        self.sketches = sketches or (None if a.view else a.node.sketch, None if b.view else b.node.sketch)
        self.exact = a.digest == b.digest and a.value[:2] == b.value[:2]
        self.error = 0.0 if self.exact else distance(*self.sketches)

    @cached_property
    def regions(self) -> tuple[Region, Region]:
        return region_of(self.a), region_of(self.b)

    @property
    def incoming(self) -> float:
        return max(self.regions[0].error, self.regions[1].error)

    @property
    def precision(self) -> float:
        return max(self.regions[0].precision, self.regions[1].precision, self.a.node.kind.precision)

    @property
    def rule(self) -> tuple[int, int, tuple[int, ...]]:
        """The two formulas, and which inputs they share."""
        x, y = self.regions
        if x.opaque or y.opaque:
            # A compiled graph reads so much that which of it has a match varies by chance.
            return x.formula, y.formula, ()
        return x.formula, y.formula, tuple(x.inputs.index(each) if each in x.inputs else -1 for each in y.inputs)

    @property
    def op(self) -> Op:
        """The one to name: the second run's, whose code is likelier to be at hand."""
        nodes = [node for node in (self.b.node, self.a.node) if node.match is None]
        return (nodes or [self.b.node])[0].op

    @property
    def jumps(self) -> bool:
        rough = self.precision > SINGLE and self.op.form.phase == "backward"
        return rough or (self.incoming > 0 and (self.regions[0].jumps or self.regions[1].jumps))

    @property
    def limit(self) -> float:
        return far_limit(self.precision, self.incoming, self.jumps)

    @property
    def far(self) -> bool:
        return self.error is not None and self.error > self.limit

    @property
    def alike(self) -> bool:
        """Whether they are one value with an error, as opposed to two steps of different ways to a result."""
        return self.error is not None and self.error < 0.02

    @property
    def within_rounding(self) -> bool:
        close = self.error is not None and self.error <= 16 * self.precision + 4 * self.incoming
        return close and self.objection() is None

    def guards(self) -> tuple[set[int], set[int]]:
        """Those of each run that the other lacks. A norm's mean, say, owes nothing to the epsilon of the same op."""
        x, y = ({op.guard for op in region.guarded} - {0} for region in self.regions)
        spare = [{use.node.op.guard} if use.node.index else set() for use in (self.a, self.b)]
        return x - y - spare[0], y - x - spare[1]

    def objection(self) -> str | None:
        """What the ops themselves say against rounding, however close the values."""
        x, y = self.regions
        if x.draws or y.draws:
            return DRAWS
        if x.outside and y.outside:
            return DATA
        if x.opaque or y.opaque:
            return None
        if any(self.guards()):
            return GUARDS
        if not (x.depth and y.depth):
            return LONE if x.depth or y.depth else "the same op reads other values"
        return CONSTANTS if x.outline == y.outline and x.formula != y.formula else None

    def doubt(self, known: bool) -> str | None:
        """Why this isn't shown to be rounding. A `known` rule was shown to be, while little error came in."""
        error, incoming, precision = self.error, self.incoming, self.precision
        x, y = self.regions
        if (objection := self.objection()) is not None:
            return objection
        if known or (x.vouched and y.vouched):
            grew = error is not None and error > 16 * (4 * precision + incoming) and (self.far or not self.jumps)
            return "the error grows by more than these ops made it grow before" if grew else None
        first, second = self.sketches
        if self.exact:
            return None
        if error is None or first is None or second is None:
            # The compiler derives these from a forward pass that has been judged.
            return None if (x.opaque or y.opaque) and self.op.form.phase == "backward" else UNMEASURED
        if self._is_recast():
            return "the same op reads other values" if error > 4 * (precision + incoming) else None
        if precision > SINGLE:
            return "the runs have other ops, in a precision too low to tell a small change from rounding"
        if incoming > _SHARP * precision:
            # A large error in a tiny input, such as a bias that is all rounding, may leave the result close even so.
            if error > 32 * precision:
                return "the runs have other ops, and a change could hide under the error that came in"
            incoming = 0.0
        if first.sampled:
            return "the runs have other ops, and only a sample of their results was measured"
        allowed = min(12 + max(x.depth, y.depth), 128) * precision + 4 * incoming
        # Rounding has no direction, so it moves a norm far less than it moves the elements.
        shift = abs(first.norm - second.norm) / (max(first.norm, second.norm) or 1)
        if error > allowed or shift > allowed / 2:
            return "the error is more than rounding usually makes, and too small to be called real"
        return None

    def _is_recast(self) -> bool:
        """Whether it is one op on views of the same values, which a cast in one run has laid out anew."""
        a, b = self.a.node.op, self.b.node.op
        found = [(x.resolved(), y.resolved()) for x, y in open_inputs(a, b) or ()]
        same = (x.node.match is not None and x.node.match == y.node.match and x.cast != y.cast for x, y in found)
        return bool(found) and a.constants == b.constants and all(same)

    def inputs(self, strict: bool) -> list["Pair"]:
        """Where both runs end in the same op, the inputs that differ. If `strict`, only if it must pass them on."""
        x, y = self.a.resolved(), self.b.resolved()
        a, b = x.node.op, y.node.op
        if x.node.match is not None or y.node.match is not None or (x.view, x.node.index) != (y.view, y.node.index):
            return []
        found = open_inputs(a, b) if a.constants == b.constants else None
        pairs = [Pair(u.resolved(), v.resolved()) for u, v in found or ()]
        if strict and (len(pairs) > 1 or any(word in a.name for word in _ABSORBING)):
            return pairs if all(each.alike for each in pairs) else []
        if any(each.a.node.match is not None and each.b.node.match is not None for each in pairs):
            return []
        return [each for each in pairs if strict or not (each.a.node.op.settled or each.b.node.op.settled)]


class Origin(NamedTuple):
    pair: Pair
    # The measured pairs on the way to it: the nearest, and the farthest.
    nearest: Pair | None
    last: Pair | None


def _origin(root: Pair, strict: bool) -> Origin:
    """Walk back through the ops that both runs share, to the earliest pair that they don't."""
    ends, seen, waiting = [], set(), [Origin(root, None, None)]
    while waiting:
        pair, nearest, last = waiting.pop()
        if (pair.a.node, pair.b.node) in seen:
            continue
        seen.add((pair.a.node, pair.b.node))
        if pair.error is not None:
            nearest, last = pair, last or pair
        inputs = pair.inputs(strict)
        waiting += [Origin(each, nearest, last) for each in inputs]
        if not inputs:
            ends.append(Origin(pair, nearest, last))
    return min(ends, key=lambda end: end.pair.b.node.op.number)


def _shown_by_ops(pair: Pair, computed: Callable[[Op], bool]) -> str | None:
    """A change that needs no measuring. Constants that may be `computed` from a rounded value don't show one."""
    x, y = pair.a.resolved(), pair.b.resolved()
    a, b = x.node.op, y.node.op
    if x.node.match is None and y.node.match is None:
        if a.constants != b.constants and a.generator == b.generator and open_inputs(a, b) == []:
            # Other constants may spell the same thing, as a default that is written out does.
            shows = (
                pair.incoming == 0 if pair.error is None else pair.error > 16 * SINGLE + 4 * min(pair.incoming, 1e-5)
            )
            sure = a.guard != b.guard or (a.updating and b.updating) or (shows and not (computed(a) and computed(b)))
            if sure and a.name != MERGE and a.form.name.startswith("aten.") and x.node.index == y.node.index:
                return "the same op has other constants"
        near = pair.error is not None and not pair.far
        return GUARDS if near and all(pair.guards()) else None
    for lone, other in ((x, y), (y, x)):
        op = lone.node.op
        changes = lone.node.match is None and not lone.view and any(is_same(use, other) for use in op.inputs)
        if changes and op.generator is None and (pair.precision <= SINGLE or op.updating):
            return LONE
    return None


def blame(root: Pair, doubt: str, final: bool, computed: Callable[[Op], bool]) -> Finding:
    """What to make of a pair that isn't shown to be rounding. A `final` one can't be made up for by later ops."""
    strict = _origin(root, True)
    for origin in [_origin(root, False), strict] if final else [strict]:
        pair, nearest, last = origin
        why = _shown_by_ops(pair, computed)
        measured = nearest if nearest is not None and nearest.far else last if last is not None and last.far else None
        if why is None and any(region.draws for region in (measured or pair).regions):
            return _other_draws(measured or pair)
        # Values that differ midway are no change if the runs meet again.
        lasts = origin is strict or (last is not None and (last.error or 0) > (measured or pair).limit)
        if lasts and (why is not None or measured is not None):
            op, shown = pair.op, measured or nearest or pair
            if why is None and (earlier := _in_first_module(pair)) is not None:
                op, shown = earlier[0], earlier[1] or shown
            why = why or (DATA if op.name == SOURCE else "it adds error of its own")
            return finding_at(op, "real", why, shown.error, max(shown.incoming, shown.precision))
    error = root.error if root.error is None or math.isfinite(root.error) else None
    return finding_at(strict.pair.op, "unknown", doubt, error)


def _behind(use: Use) -> list[Op]:
    """The ops that lead to a value and have not been accounted for, in their order."""
    seen, waiting = set(), [use.node]
    while waiting:
        if (node := waiting.pop()).match is None and node.op not in seen and not node.op.settled:
            seen.add(node.op)
            waiting += [use.resolved().node for use in node.op.inputs]
    return sorted(seen, key=lambda op: op.number)


def _other_draws(pair: Pair) -> Finding:
    a, b = (next((op for op in _behind(use) if op.generator is not None), None) for use in (pair.a, pair.b))
    if a and b and (a.name, a.generator) == (b.name, b.generator) and a.constants != b.constants:
        return finding_at(b, "real", "the same draw has other constants", pair.error)
    return finding_at(b or a or pair.op, "unknown", DRAWS, pair.error)


def _in_first_module(pair: Pair) -> tuple[Op, Pair | None] | None:
    """Where a rewrite recurs in every layer, the walk back ends at the last. This is the first, with its error."""
    ours, theirs = _behind(pair.a), _behind(pair.b)
    # Masks and other constants may be built long before they are used.
    computed = (op for op in theirs if any(use.resolved().node.match is not None for use in op.inputs))
    first = next((op for op in computed if op.precision and any(node.sketch for node in op.outputs)), None)
    if first is None or _scope(first) == _scope(pair.op):
        return None
    same = (op for op in theirs if (op.form.name, op.form.site) == (pair.op.form.name, pair.op.form.site))
    ends = [[op for op in ops if _scope(op) == _scope(first)][-1:] for ops in (ours, theirs)]
    found = (Pair(a.outputs[0].use(), b.outputs[0].use()) for a in ends[0] for b in ends[1])
    shown = next((each for each in found if each.far and each.a.node.kind.elements == each.b.node.kind.elements), None)
    return next((op for op in same if _scope(op) == _scope(first)), first), shown


def _scope(op: Op) -> tuple[str, str]:
    return op.form.phase, op.form.module
