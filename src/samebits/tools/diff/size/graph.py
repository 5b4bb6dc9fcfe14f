"""One run as a graph of ops and values, in which views, copies and casts are edges."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from samebits.formats.trace.measures import Sketch
from samebits.formats.trace.model import Form, Value
from samebits.tools.diff.changes import shape_of

SINGLE, TF32, BFLOAT16 = 2.0**-23, 2.0**-10, 2.0**-8
# That of float64 is the precision of a sketch's own sums.
_PRECISIONS = {
    "float64": 1e-14,
    "float32": SINGLE,
    "bfloat16": BFLOAT16,
    "float16": TF32,
    "complex": SINGLE,
    "float": 0.1,
}
PRODUCTS = frozenset(("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"))
SOURCE, MERGE, RECEIVED = "a value from outside", "a write to a part", "what a collective wrote"


class Kind(NamedTuple):
    shape: tuple[int, ...]
    elements: int
    # 0 for integers.
    precision: float


@lru_cache(maxsize=4096)
def kind_of(text: str) -> Kind:
    shape = tuple(shape_of(Value(text, "", "", None, "")))
    precision = next((value for name, value in _PRECISIONS.items() if text.startswith(name)), 0.0)
    return Kind(shape, math.prod(shape), precision)


@dataclass(eq=False, slots=True)
class Node:
    """A value that an op wrote."""

    op: "Op"
    index: int
    value: Value
    digest: bytes
    kind: Kind
    sketch: Sketch | None = None
    # What it is an unchanged copy of, as after a product with 1.
    same: "Use | None" = None
    # Whether it replaced a value that was there before this step.
    updates: bool = False
    masked: bool = False
    overwritten: bool = False
    readers: list["Op"] = field(default_factory=list)
    # Once it is matched: a number that it shares with the other run's node, that node, and how far apart they are.
    match: int | None = None
    partner: "Node | None" = None
    error: float = 0.0
    # Stand-ins for views of it that were matched on their own.
    views: "dict[int, Node] | None" = None

    def use(self) -> "Use":
        return Use(self, 0, self.value, self.digest, 0.0)


class Use(NamedTuple):
    node: Node
    # 0 for all of the node's elements in their order, and else a hash of the views that lead here.
    view: int
    value: Value
    digest: bytes
    # The precision of the coarsest narrowing cast on the way, or 0.
    cast: float

    def resolved(self) -> "Use":
        """Past ops that changed nothing and have no match."""
        node, view, cast = self.node, self.view, self.cast
        while True:
            if node.views and view in node.views:
                node, view = node.views[view], 0
            elif node.match is None and (same := node.same) is not None:
                node, view, cast = same.node, through(same.view, view), max(cast, same.cast)
            else:
                return self if node is self.node else Use(node, view, self.value, self.digest, cast)


def through(first: int, second: int) -> int:
    return hash((first, second)) if first and second else first or second


@dataclass(eq=False, slots=True)
class Op:
    name: str
    form: Form
    step: int
    number: int
    inputs: list[Use]
    outputs: list[Node] = field(default_factory=list)
    constants: int = 0
    # A hash of its epsilons and limits, until the other run is seen to have them too.
    guard: int = 0
    generator: bytes | None = None
    precision: float = 0.0
    # Whether it is a part of an optimizer's update, and whether both runs are known to update by the same formula.
    updating: bool = False
    vouched: bool = False
    paired: bool = False
    # Whether it lies in a region that has been judged.
    settled: bool = False
    region: "Region | None" = None


class Region(NamedTuple):
    """A summary of the unmatched ops behind a value."""

    # A hash of its ops, their constants and their wiring, and one that leaves the constants out.
    formula: int
    outline: int
    # The matches that it reads, and the largest error among them.
    inputs: tuple[int, ...] = ()
    error: float = 0.0
    # That of its coarsest op or cast.
    precision: float = 0.0
    depth: int = 0
    guarded: tuple[Op, ...] = ()
    draws: bool = False
    outside: bool = False
    jumps: bool = False
    opaque: bool = False
    vouched: bool = True


class Result(NamedTuple):
    """An event that is no op: a batch, a loss, the gradients, the weights, or what the script reads or saves."""

    form: Form
    step: int
    number: int
    # No use for what isn't a tensor.
    values: list[tuple[Value, bytes, Use | None, Sketch | None]]
