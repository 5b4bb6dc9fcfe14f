"""A region is the ops behind a value, back to values that are matched. It is known by a summary of fixed size."""

from collections.abc import Iterator

from samebits.formats.trace.model import COMPILED
from samebits.tools.diff.size.graph import MERGE, SOURCE, Op, Region, Use, kind_of

_MOST_INPUTS = 32
# A larger region is summed up once, though a value in it may yet be matched. That keeps the work linear.
_MOST_AFRESH = 256
_KNOWN = ("aten.", "prims.", "samebits.", "torchvision.")
LIMITS = frozenset(("clamp", "clamp_min", "clamp_max", "hardtanh", "nan_to_num"))
# One element that falls on the other side of a threshold changes these ops' results by far more than rounding.
_JUMPS = ("threshold_backward", "hard", "relu_backward", "max_", "sgn", "sign", "round", "floor", "where", COMPILED)


def is_opaque(op: Op) -> bool:
    """Whether the same name may stand for other code in the other run."""
    return not (op.name in (SOURCE, MERGE) or op.form.name.startswith(_KNOWN) or (op.name == COMPILED and op.constants))


def is_same(x: Use, y: Use) -> bool:
    """Whether two runs' values are equal, or differ by what has been accounted for."""
    alike = x.value[:2] == y.value[:2]
    if alike and x.digest == y.digest:
        return True
    x, y = x.resolved(), y.resolved()
    if x.node.match is None or x.node.match != y.node.match or x.view != y.view:
        return False
    # Equal values can't have unequal views.
    if alike and not (x.node.error or x.cast or y.cast):
        return False
    return kind_of(x.value.type).shape == kind_of(y.value.type).shape


def open_inputs(a: Op, b: Op) -> list[tuple[Use, Use]] | None:
    """The pairs of inputs that are not the same. None unless the two are one op, whatever its constants."""
    if a.name != b.name or len(a.inputs) != len(b.inputs) or len(a.outputs) != len(b.outputs):
        return None
    found = [(x, y) for x, y in zip(a.inputs, b.inputs, strict=True) if not is_same(x, y)]
    if len(found) == len(a.inputs) == 2 and a.name in ("add", "mul") and not (a.constants or b.constants):
        swapped = [(x, y) for x, y in zip(a.inputs, reversed(b.inputs), strict=True) if not is_same(x, y)]
        return min(found, swapped, key=len)
    return found


def _inner(use: Use) -> Use:
    """Unlike `resolved`, it keeps ops that changed nothing: they may do so in the next step."""
    stand_in = use.node.views and use.node.views.get(use.view)
    return use._replace(node=stand_in, view=0) if stand_in else use


def unmatched_behind(op: Op) -> Iterator[Op]:
    return (node.op for use in op.inputs if (node := _inner(use).node).match is None)


def region_of(use: Use, keep: bool = False) -> Region:
    """With `keep` the summaries are stored, for ops behind which nothing more will be matched."""
    use = _inner(use)
    found: dict[Op, Region] = {}
    waiting = [use.node.op] if use.node.match is None else []
    while waiting:
        op = waiting[-1]
        if op.region is not None or op in found:
            waiting.pop()
        elif missing := [each for each in unmatched_behind(op) if each.region is None and each not in found]:
            waiting += missing
        else:
            found[op] = _summary(op, found)
    if keep or len(found) > _MOST_AFRESH:
        for op, region in found.items():
            op.region = region
    return _seen_through(use, found)


def _seen_through(use: Use, found: dict[Op, Region]) -> Region:
    node = use.node
    if node.match is not None:
        return Region(use.view, use.view, (node.match,), node.error, use.cast)
    region = node.op.region or found[node.op]
    if not (use.view or use.cast or node.index):
        return region
    formula, outline = hash((region.formula, node.index, use.view)), hash((region.outline, node.index, use.view))
    return region._replace(formula=formula, outline=outline, precision=max(region.precision, use.cast))


def _summary(op: Op, found: dict[Op, Region]) -> Region:
    parts = [_seen_through(_inner(use), found) for use in op.inputs]
    # A limit or a clip that starts to bite is another formula.
    scales = op.name == "mul" and any(use.node.kind.elements == 1 for use in op.inputs)
    idle = (scales or op.name in LIMITS) and any(node.same for node in op.outputs)
    constants = op.outputs[0].digest if op.name == SOURCE else op.constants
    guarded = [each for part in parts for each in part.guarded if each.guard] + [op] * bool(op.guard and not idle)
    return Region(
        hash((op.name, constants, idle, *(part.formula for part in parts))),
        hash((op.name, *(part.outline for part in parts))),
        tuple(dict.fromkeys(match for part in parts for match in part.inputs))[:_MOST_INPUTS],
        max([0.0, *(part.error for part in parts)]),
        max([op.precision, *(part.precision for part in parts)]),
        max([0, *(part.depth for part in parts)]) + (64 if op.name == COMPILED else 1),
        tuple(dict.fromkeys(guarded))[-_MOST_INPUTS:],
        op.generator is not None or any(part.draws for part in parts),
        op.name == SOURCE or any(part.outside for part in parts),
        (op.form.phase == "backward" and any(word in op.name for word in _JUMPS)) or any(part.jumps for part in parts),
        op.name == COMPILED or any(part.opaque for part in parts),
        op.vouched and all(part.vouched for part in parts),
    )
