"""Runs attention's backward pass through cuDNN, a tile at a time.

The GPU waits for this code, so all that depends on layouts alone is planned once, on meta tensors. A pass then
allocates, and launches from addresses.

The first tile to reach a part of a gradient writes it, and a second is added to that, which rounds as a float32 sum
would. Where there are more, all are added to a float32 total. Either way the order is that of `in_lanes`.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.ops._core.reference.order import accumulator
from samebits.ops.attention import tiles as tiling
from samebits.runtime import cudnn, dispatch, flags, streams

Allocate = Callable[[], Tensor]
# Makes an empty gradient for an input, with the strides that the op promises.
Like = Callable[[Tensor], Tensor]

# Places in `cudnn.Operands`.
_LOGSUMEXP, _GRADIENTS, _BIAS = 5, (6, 7, 8), 9


class _Part(NamedTuple):
    """A view of the operand at a place."""

    at: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def of(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.stride, whole.storage_offset() + self.offset)


class _Call(NamedTuple):
    lane: int
    graph: cudnn.Graph
    in_place: list[tuple[int, int]]  # a place, and an offset in bytes
    copied: list[_Part]
    added: list[tuple[_Part, Allocate]]


class _Plan(NamedTuple):
    repacked: list[int]
    results: list[Allocate]
    totalled: list[int]
    relaid: list[tuple[int, Allocate]]  # results whose strides cuDNN can't write
    workspaces: list[Allocate]  # one for each lane
    calls: list[_Call]


def heads_inside(x: Tensor) -> Tensor:
    samples, heads, length, width = x.shape
    return x.new_empty(samples, length, heads, width).transpose(1, 2)


def gradients(
    given: Sequence[Tensor], like: Like, options: cudnn.Options, bias: Tensor | None = None,
    seed: Tensor | None = None, offset: Tensor | None = None,
) -> tuple[Tensor, ...] | None:  # fmt: skip
    """Those of the query, key and value. None if cuDNN declines.

    `given` is query, key, value, output, its gradient, and a [batch, heads, queries or more] logsumexp. `seed` and
    `offset` are dropout's. cuDNN numbers its draws within a call, so a pass with dropout can't be cut.
    """
    tensors, device = [*given, None, None, None, bias, seed, offset], given[0].device
    if device.type == "cuda" and device.index != dispatch.current_device():
        with torch.cuda.device(device):
            return gradients(given, like, options, bias, seed, offset)
    layouts = [x if x is None else (x.shape, x.stride(), x.dtype, x.data_ptr() % tiling.ALIGNMENT) for x in tensors]
    plan = _plan(tuple(layouts), like, options, device, tiling.WORKSPACE_BYTES, flags.fills_memory())
    return plan and _run(plan, tensors)


def _run(plan: _Plan, tensors: list[Any]) -> tuple[Tensor, ...]:
    for at in plan.repacked:
        tensors[at] = tiling.packed(tensors[at])
    tensors[_GRADIENTS[0] : _BIAS] = [allocate() for allocate in plan.results]
    totals = {at: torch.zeros_like(tensors[at], dtype=accumulator(tensors[at].dtype)) for at in plan.totalled}
    starts, workspaces = [0 if x is None else x.data_ptr() for x in tensors], [new() for new in plan.workspaces]
    with streams.forked(tensors[0].device, len(workspaces)) as switch_to:
        for call in plan.calls:
            switch_to(call.lane)
            addresses, own = {at + 1: starts[at] + offset for at, offset in call.in_place}, {}
            for part in call.copied:
                own[part.at] = tiling.packed(part.of(tensors[part.at]))
            for part, allocate in call.added:
                own[part.at] = allocate()
            for at in own:
                addresses[at + 1] = own[at].data_ptr()
            call.graph.launch(addresses, workspaces[call.lane].data_ptr())
            for part, _ in call.added:
                part.of(totals.get(part.at, tensors[part.at])).add_(own[part.at])
    for at, total in totals.items():
        tensors[at].copy_(total)
    for at, allocate in plan.relaid:
        tensors[at] = allocate().copy_(tensors[at])
    return tuple(tensors[_GRADIENTS[0] : _BIAS])


@functools.lru_cache(256)
def _plan(
    layouts: tuple[Any, ...], like: Like, options: cudnn.Options, device: torch.device, limit: int, fills: bool
) -> _Plan | None:
    """A layout is a shape, strides, a dtype and how far the address is from aligned."""

    def allocator(x: Tensor) -> Allocate:
        return dispatch.allocator(x, device, fills)

    wholes = [x and torch.empty_strided(*x[:2], dtype=x[2], device="meta") for x in layouts]
    lanes, tiles = zip(*tiling.in_lanes(wholes[0].shape, wholes[1].shape, options.causal), strict=True)
    if options.dropout and len(tiles) > 1:
        return None
    wanted = {at: like(x) for at, x in zip(_GRADIENTS, wholes, strict=False)}
    for at, x in wanted.items():
        wholes[at] = x if tiling.is_readable(x) else _packed(x)
    unreadable = [at for at in range(_LOGSUMEXP) if not tiling.is_readable(wholes[at])]
    repacked = [at for at, x in enumerate(layouts) if at in unreadable or (x and x[3])]
    for at in repacked:
        wholes[at] = _packed(wholes[at])

    views = [_views(wholes, tile) for tile in tiles]
    shares = Counter((at, found[at].storage_offset()) for found in views for at in _GRADIENTS)
    totalled = sorted({at for (at, _), count in shares.items() if count > 2})
    calls, written, workspace_bytes = [], set(), [1] * (max(lanes) + 1)
    for lane, tile, found in zip(lanes, tiles, views, strict=True):
        in_place, copied, added = [], [], []
        for at, x in found.items():
            part = _Part(at, x.shape, x.stride(), int(x.storage_offset()))
            if at in totalled or (at, part.offset) in written:
                found[at] = _packed(x)
                added.append((part, allocator(found[at])))
            # Before 9.26, cuDNN ignores the logsumexp's strides.
            elif part.offset * x.itemsize % tiling.ALIGNMENT or (at == _LOGSUMEXP and not x.is_contiguous()):
                found[at] = _packed(x)
                copied.append(part)
            else:
                in_place.append((at, part.offset * x.itemsize))
            if at in _GRADIENTS:
                written.add((at, part.offset))
        on_diagonal = options._replace(causal=options.causal and tile.keys == tile.queries)
        graph = cudnn.graph_for(_operands(found), on_diagonal, device.index)
        if graph is None or graph.workspace_bytes > limit // len(workspace_bytes) + _linear_bytes(found[0], found[2]):
            return None
        calls.append(_Call(lane, graph, in_place, copied, added))
        workspace_bytes[lane] = max(workspace_bytes[lane], graph.workspace_bytes)
    results = [allocator(wholes[at]) for at in _GRADIENTS]
    relaid = [(at, allocator(x)) for at, x in wanted.items() if x is not wholes[at]]
    workspaces = [allocator(torch.empty(size, dtype=torch.uint8, device="meta")) for size in workspace_bytes]
    return _Plan(repacked, results, totalled, relaid, workspaces, calls)


def _packed(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _views(wholes: Sequence[Any], tile: tiling.Tile) -> dict[int, Tensor]:
    """A tile's part of each operand that is there, by place."""
    rows, columns = (tile.samples, tile.heads, tile.queries), (tile.samples, tile.key_heads, tile.keys)
    cuts = (rows, columns, columns, rows, rows, rows, rows, columns, columns)
    found = {at: wholes[at][cut] for at, cut in enumerate(cuts)}
    for at, x in enumerate(wholes[_BIAS:], _BIAS):
        if x is not None:
            found[at] = tiling.bias_for(x, tile) if at == _BIAS else x.view(1, 1, 1, 1)
    return found


def _operands(found: dict[int, Tensor]) -> cudnn.Operands:
    x = cudnn.Operands(**{cudnn.Operands._fields[at]: view for at, view in found.items()})
    samples, heads, queries, _ = x.query.shape
    bias = None if x.bias is None else x.bias.expand(samples, -1, queries, x.key.shape[2])
    return x._replace(logsumexp=x.logsumexp.new_empty(samples, heads, queries, 1), bias=bias)


def _linear_bytes(query: Tensor, value: Tensor) -> int:
    """Room for the part of the workspace that isn't quadratic: at most a float32 copy of each head's gradients."""
    samples, heads, queries, width = query.shape
    return 2**20 + 4 * samples * heads * (queries + value.shape[2] + 2 * tiling.BLOCK) * (width + value.shape[3])
