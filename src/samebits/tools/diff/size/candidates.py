"""Finds the second run's ops and values that may stand for one of the first's, each in bounded time."""

from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from itertools import islice

from samebits.tools.diff.size.graph import Node, Op
from samebits.tools.diff.size.regions import open_inputs

_MOST = 8


def role_of(node: Node) -> Hashable:
    """The same for one value of the program in every step."""
    return node.op.form.key, node.index


def _call(op: Op) -> Hashable:
    return op.name, op.constants, *(use.digest for use in op.inputs), *(node.kind.shape for node in op.outputs)


class Candidates:
    """Of one step."""

    def __init__(self, ops: list[Op]) -> None:
        self._calls: dict[Hashable, deque[Op]] = defaultdict(deque)
        self._digests: dict[bytes, deque[Node]] = defaultdict(deque)
        self._roles: dict[Hashable, deque[Node]] = defaultdict(deque)
        by_size: dict[int, list[tuple[float, Node]]] = defaultdict(list)
        for op in ops:
            self._calls[_call(op)].append(op)
            for node in op.outputs:
                self._digests[node.digest].append(node)
                self._roles[role_of(node), node.kind.elements].append(node)
                if node.sketch is not None and abs(total := sum(node.sketch.sums)) < float("inf"):
                    by_size[node.kind.elements].append((total, node))
        self._sorted = {size: sorted(nodes, key=lambda each: each[0]) for size, nodes in by_size.items()}

    def twin(self, op: Op) -> Op | None:
        """The same op, with the same constants, on the same inputs."""
        waiting = self._calls.get(_call(op), deque())
        while waiting and waiting[0].paired:
            waiting.popleft()
        partners = [partner for use in op.inputs if (partner := use.resolved().node.partner) is not None]
        readers = min((partner.readers for partner in partners), key=len, default=[])
        for other in (*islice(waiting, _MOST), *readers[: 8 * _MOST]):
            if not other.paired and other.constants == op.constants and open_inputs(op, other) == []:
                kinds = [(x.kind, y.kind) for x, y in zip(op.outputs, other.outputs, strict=True)]
                if all(x.shape == y.shape and bool(x.precision) == bool(y.precision) for x, y in kinds):
                    return other
        return None

    def near(self, node: Node, role: Hashable) -> list[Node]:
        """Unmatched values that are equal, are close, or have the `role` that this one's partner had before."""
        found = [*_unmatched(self._digests.get(node.digest)), *_unmatched(self._roles.get((role, node.kind.elements)))]
        if node.sketch is not None and (nodes := self._sorted.get(node.kind.elements)):
            at = bisect(nodes, sum(node.sketch.sums), key=lambda each: each[0])
            found += [other for _, other in nodes[max(at - _MOST, 0) : at + _MOST] if other.match is None]
        return [other for other in dict.fromkeys(found) if other.kind.elements == node.kind.elements]


def _unmatched(nodes: deque[Node] | None) -> Iterator[Node]:
    while nodes and (nodes[0].match is not None or (nodes[0].op.settled and len(nodes[0].op.outputs) == 1)):
        nodes.popleft()
    return (node for node in islice(nodes or (), _MOST) if node.match is None)
