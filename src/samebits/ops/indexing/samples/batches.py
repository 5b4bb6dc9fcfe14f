"""Samples of scatters and bags across batches. A row is a graph, whose edges lie among those of the others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from samebits.ops._core.calls import Axis, Call, forward
from samebits.ops._core.draws import BF16, F32, Draw
from samebits.ops._core.samples import Sample, about, any_shape, by_row, small, typical, upto

_NODES = 5
# Each takes the rows to update, a 1-D index, that index expanded, and the terms.
_SCATTERS: dict[str, Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]] = {
    "index_add": lambda out, index, _, src: out.index_add(0, index, src, alpha=0.75),
    "index_reduce": lambda out, index, _, src: out.index_reduce(0, index, src, "mean"),
    "index_put": lambda out, index, _, src: out.index_put((index,), src, accumulate=True),
    "scatter": lambda out, _, index, src: out.scatter(0, index, 0.1, reduce="add"),
    "scatter_add": lambda out, _, index, src: out.scatter_add(0, index, src),
    "scatter_reduce": lambda out, _, index, src: out.scatter_reduce(0, index, src, "sum", include_self=False),
}


def graphs(draw: Draw, op: str, batch: int, edges: int, width: int, dtype: torch.dtype = F32) -> Call:
    def scatter(old: Tensor, receivers: Tensor, messages: Tensor) -> Tensor:
        index = (receivers + _NODES * torch.arange(len(old), device=old.device)[:, None]).T.flatten()
        src = messages.transpose(0, 1).flatten(0, 1)
        return _SCATTERS[op](old.flatten(0, 1), index, index[:, None].expand(src.shape), src).view(old.shape)

    old, messages = (draw.values(batch, count, width, dtype=dtype) for count in (_NODES, edges))
    padded = None if op in ("index_reduce", "scatter") else Axis((None, 1, 1), None)
    return forward(
        scatter, old, draw.index(batch, edges, size=_NODES), messages, rows=Axis((0, 0, 0), 0), padded=padded
    )


def bags(draw: Draw) -> Call:
    def pooled(table: Tensor, index: Tensor, scales: Tensor) -> Tensor:
        return F.embedding_bag(index, table, mode="sum", per_sample_weights=scales)

    operands = draw.values(37, 50).T, draw.index(6, 40, size=50), draw.values(6, 40)
    return forward(pooled, *operands, rows=Axis((None, 0, 0), 0), padded=Axis((None, 1, 1), None))


def segments(draw: Draw) -> Call:
    def sums(x: Tensor) -> Any:
        return torch.segment_reduce(x.flatten(), "sum", lengths=torch.full((len(x),), x.size(1), device=x.device))

    return forward(sums, draw.values(6, 300), rows=Axis((0,), 0), padded=Axis((1,), None))


BATCHES: dict[str, list[Sample]] = {
    op: [small("chain: few edges", graphs, op, 2, 20, 3), by_row("chain: graphs", graphs, op, 6, 1200, 2)]
    for op in _SCATTERS
}
BATCHES["scatter_add"] += [
    typical("chain: hubs", graphs, "scatter_add", 1, 2000, 8, BF16),
    any_shape("graphs", graphs, "scatter_add", upto(3), upto(2000), about(8)),
]
BATCHES["embedding_bag"] = [small("weighted", bags), by_row("weighted", bags)]
BATCHES["segment_reduce"] = [small("as_column: line", segments), by_row("as_column: line", segments)]
