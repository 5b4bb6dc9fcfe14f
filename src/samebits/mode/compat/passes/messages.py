"""Fuses a gather of rows with the scatter that sums them.

Inductor fuses the two only with atomics. Under PyTorch's flag it writes out a message for every edge instead. This pass
runs before the graph is partitioned, so the messages aren't saved for the backward pass either. It knows these forms:

    sum of f(x[senders])              f is pointwise, and is applied to the rows of x instead
    sum of weights * f(x[senders])    with a weight for each edge, or for each edge and head
    sum of where(g(y[receivers]), 0, either of those)    the backward of relu and clamp; it masks the sums instead
"""

import math
import operator
from collections.abc import Hashable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_true, statically_known_true, sym_eq
from torch.fx.node import map_arg

from samebits.ops._core.dtypes import FLOATS, INDEX_TYPES
from samebits.ops._core.paths import WIDE
from samebits.runtime import level
from samebits.runtime.passes import insert

aten, prims = torch.ops.aten, torch.ops.prims
_CONVERT = prims.convert_element_type.default
_RESHAPES = (aten.view.default, aten.reshape.default, aten.unsqueeze.default)
# These arrive as `index` and `index_put`, but refuse negative indices. By name, since a node holds a copy of the op.
_NEVER_WRAP = ("aten.index_select.default", "aten.index_add.default", "aten.index_add_.default")


class _Index(NamedTuple):
    """A row for each edge."""

    node: Node
    rows: Any
    wrap: bool  # negative indices count from the end

    def key(self) -> Hashable:
        return _expression(self.node), str(self.rows), self.wrap


class _Messages(NamedTuple):
    gathered: Node  # a pointwise function of rows that `senders` picks
    senders: _Index
    weights: Node | None = None


def fuse_message_passing(graph: Graph) -> bool:
    groups: dict[Hashable, list[Node]] = {}
    kept = _from_mutated_inputs(graph)
    return sum(_fuse(node, groups) for node in list(graph.nodes) if node not in kept) > 0


def _from_mutated_inputs(graph: Graph) -> set[Node]:
    """Fusing changes what is saved for the backward pass, and the partitioner would save such an input's new values."""
    if not any(map(_is_backward, graph.nodes)):
        return set()
    found = {node.all_input_nodes[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _fuse(node: Node, groups: dict[Hashable, list[Node]]) -> bool:
    if (scatter := _as_scatter(node)) is None:
        return False
    start, receivers, terms = scatter
    out, terms, fresh = _value(node), _unexpanded(terms), _is_zero(start)
    shape = (_shape(receivers.node)[0], *out.shape[1:])
    if not ((out.is_cuda or level.all_on_cpu) and out.dtype in FLOATS and out.is_contiguous()):
        return False
    if statically_known_true(math.prod(shape[1:]) < WIDE) or not _same(_shape(terms), shape):
        return False
    if (_value(terms).dtype, _value(terms).device, _value(receivers.node).device) != (out.dtype, *[out.device] * 2):
        return False

    mask, messages = None, _as_messages(terms)
    if messages is None and fresh and (kept := _masked_by(terms, receivers)) is not None:
        mask, terms, messages = terms, kept, _as_messages(kept)
    if messages is None:
        return False

    # Work on whole tensors must cost less than the messages would. With dynamic shapes this adds a guard.
    dtype = _value(terms).dtype
    as_they_are = _as_gather(messages.gathered) is not None and _value(messages.gathered).dtype == dtype
    # Rows that the forward pass picked would have their whole table saved, which may be huge, or change meanwhile.
    saves_table = _is_backward(node) and not _is_backward(messages.gathered)
    whole = [] if as_they_are and not saves_table else [messages.senders.rows]
    whole += [] if fresh and mask is None and dtype == out.dtype else [receivers.rows]
    if not all(guard_or_true(rows <= 2 * shape[0]) for rows in whole):
        return False

    add = partial(insert, node)

    def cast(tensor: Any, to: torch.dtype) -> Any:
        return tensor if tensor is None or _value(tensor).dtype == to else add(_CONVERT, tensor, to)

    if receivers.key() not in groups:
        rows = receivers.rows
        if not isinstance(rows, int):
            rows = start.args[0][0] if start.target is aten.full.default else add(aten.sym_size.int, start, 0)
        both = add(torch.ops.samebits.group_edges.default, receivers.node, rows, receivers.wrap)
        groups[receivers.key()] = [add(operator.getitem, both, part) for part in range(2)]
    total = add(
        torch.ops.samebits.sum_messages.default,
        cast(_before_gathering(messages.gathered, node), dtype), messages.senders.node, messages.senders.wrap,
        cast(messages.weights, dtype), receivers.node, *groups[receivers.key()], None if fresh else start,
    )  # fmt: skip
    total = cast(total, out.dtype)
    if mask is not None:
        condition, *branches = mask.args
        zero = add(aten.full.default, [], 0, dtype=out.dtype, device=out.device)
        branches = [zero if _is_zero(branch) else total for branch in branches]
        total = add(aten.where.self, _before_gathering(condition, node), *branches)
        if not _value(total).is_contiguous():
            total = add(aten.clone.default, total, memory_format=torch.contiguous_format)
    node.replace_all_uses_with(total)
    node.graph.erase_node(node)
    return True


def _as_scatter(node: Any) -> tuple[Any, _Index, Node] | None:
    """The old values, the receivers and the terms of a sum into whole rows."""
    target, args = node.target, node.args
    if target is aten.index_put.default and args[3:] == (True,):
        start, terms, index = args[0], args[2], _listed(args[1])
    elif target is aten.index_add.default and node.kwargs.get("alpha", 1) == 1:
        start, terms, index = args[0], args[3], _listed([args[2]]) if _is_first(args[1], node) else None
    elif target is aten.scatter_add.default or (target is aten.scatter_reduce.two and args[4] == "sum"):
        if not (node.kwargs.get("include_self", True) or _is_zero(args[0])):
            return None
        start, terms, index = args[0], args[3], _repeated(args[2], args[0]) if _is_first(args[1], node) else None
    else:
        return None
    return None if index is None else (start, _Index(index, _shape(start)[0], _wraps(node)), terms)


def _as_gather(node: Any) -> tuple[Node, _Index] | None:
    target, args = node.target, node.args
    if target is aten.index.Tensor:
        index = _listed(args[1])
    elif target is aten.index_select.default and _is_first(args[1], node):
        index = _listed([args[2]])
    elif target is aten.gather.default and _is_first(args[1], node):
        index = _repeated(args[2], args[0])
    else:
        return None
    if index is None or _value(index).device != _value(node).device:
        return None
    return args[0], _Index(index, _shape(args[0])[0], _wraps(node))


def _wraps(node: Node) -> bool:
    by_indices = node.target in (aten.index.Tensor, aten.index_put.default)
    return by_indices and str(node.meta.get("original_aten")) not in _NEVER_WRAP


def _is_first(dim: int, node: Node) -> bool:
    return bool(_shape(node)) and dim in (0, -len(_shape(node)))


def _listed(indices: list[Node | None]) -> Node | None:
    """The one vector in a list of indices."""
    index = indices[0] if len(indices) == 1 else None
    return index if index is not None and _value(index).dim() == 1 and _value(index).dtype in INDEX_TYPES else None


def _repeated(index: Any, indexed: Node) -> Node | None:
    """The column that an index repeats across whole rows."""
    edges, *row = _shape(index) or (1,)
    if not row or not _same(row, _shape(indexed)[1:]):
        return None
    while index.target in (aten.expand.default, aten.repeat.default):
        index = index.args[0]
    if not _same(_shape(index), (edges, *[1] * len(row))):
        return None
    while index.target in _RESHAPES and _same(_shape(index.args[0])[:1], (edges,)):
        index = index.args[0]
    return index  # type: ignore[no-any-return]


def _as_messages(terms: Any) -> _Messages | None:
    shape = _shape(terms)
    if (senders := _senders_of(terms)) is not None:
        return _Messages(terms, senders)
    if terms.target is not aten.mul.Tensor or not all(isinstance(arg, Node) for arg in terms.args):
        return None
    if _value(terms).itemsize < 4:
        return None  # The fused sum would not round each product to half precision, and so would change bits.
    for gathered, weights in (terms.args, terms.args[::-1]):
        senders, weights = _senders_of(gathered), _unexpanded(weights, fully=True)
        forms = [(*shape[:kept], *[1] * (len(shape) - kept)) for kept in range(1, len(shape))]
        if senders and _same(_shape(gathered), shape) and any(_same(_shape(weights), form) for form in forms):
            return _Messages(gathered, senders, weights)
    return None


def _masked_by(terms: Any, receivers: _Index) -> Node | None:
    """The terms that a `where` keeps, if it zeroes the others by a condition on their receiver alone."""
    if terms.target is not aten.where.self:
        return None
    condition, *branches = terms.args
    index, kept = _senders_of(condition), [_unexpanded(branch) for branch in branches if not _is_zero(branch)]
    if index is None or index.key() != receivers.key() or len(kept) != 1:
        return None
    alike = len(_shape(condition)) == len(_shape(terms)) and _same(_shape(kept[0]), _shape(terms))
    return kept[0] if alike and _value(kept[0]).dtype == _value(terms).dtype else None


def _senders_of(top: Node) -> _Index | None:
    """The index, if this is a pointwise function of rows that one index picks, and of what all edges share."""
    rank, found, pending, seen = len(_shape(top)), {}, [top], set()
    while pending:
        node = _unexpanded(pending.pop())
        if node in seen or _is_shared(node, rank):
            continue
        seen.add(node)
        if len(_shape(node)) != rank:
            return None
        if (gather := _as_gather(node)) is not None:
            found[gather[1].key()] = gather[1]
        elif _is_pointwise(node) and not _must_round(node):
            pending += node.all_input_nodes
        else:
            return None
    return next(iter(found.values())) if len(found) == 1 else None


def _before_gathering(top: Any, before: Node) -> Node:
    """Apply what `_senders_of` accepted to all rows, rather than to the gathered ones."""

    @cache
    def moved(node: Any) -> Node:
        node = _unexpanded(node)
        if _is_shared(node, len(_shape(top))):
            return node  # type: ignore[no-any-return]
        if (gather := _as_gather(node)) is not None:
            return gather[0]
        return insert(before, node.target, *map_arg(node.args, moved), **map_arg(node.kwargs, moved))

    return moved(top)


def _is_pointwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return node.target is _CONVERT or (torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags)


def _must_round(node: Node) -> bool:
    """Whether `emulate_precision_casts` asks for this result in half precision, where Inductor would keep float32."""
    return bool(node.meta.get("low_precision_pointwise_barrier"))


def _is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def _is_shared(node: Node, rank: int) -> bool:
    """Whether it is broadcast over the edges."""
    return len(_shape(node)) < rank or _same(_shape(node)[:1], (1,))


def _is_zero(node: Any) -> bool:
    """Whether it is filled with +0."""
    fill = {aten.full.default: 1, aten.scalar_tensor.default: 0}.get(node.target)
    return fill is not None and str(node.args[fill]) in ("0", "0.0")


def _unexpanded(node: Any, fully: bool = False) -> Any:
    """Skips an `expand` that changes nothing, or with `fully`, any."""
    while node.target is aten.expand.default and (fully or _same(_shape(node), _shape(node.args[0]))):
        node = node.args[0]
    return node


def _expression(node: Node) -> Hashable:
    """Equal for equal views: each layer takes `edge_index[0]` anew."""
    if node.target in (aten.select.int, aten.slice.Tensor):
        return node.target, _expression(node.all_input_nodes[0]), node.args[1:]
    return node


def _value(node: Node) -> Any:
    return node.meta.get("val")


def _shape(node: Node) -> tuple[Any, ...]:
    return tuple(getattr(_value(node), "shape", ()))


def _same(one: Any, other: Any) -> bool:
    return len(one) == len(other) and statically_known_true(sym_eq(tuple(one), tuple(other)))
