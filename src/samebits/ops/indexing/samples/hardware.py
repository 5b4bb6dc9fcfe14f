"""Samples of scatters, embeddings and folds across hardware."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from samebits.ops._core.calls import Call, backward, forward
from samebits.ops._core.draws import BF16, F32, Draw
from samebits.ops._core.samples import Sample, by_row, small
from samebits.ops.indexing.samples.batches import bags, graphs, segments


def _trained(draw: Draw, fn: Callable[..., Tensor], *args: Tensor, leaves: int = 1, dtype: torch.dtype = F32) -> Call:
    upstream = draw.upstream(dtype=dtype)
    return backward(fn, *args, leaves=leaves, upstream=upstream, with_result=True, signed_zeros=False)


def _picked(draw: Draw) -> Call:
    return _trained(draw, lambda x, index: x[index], draw.values(6, 5), draw.index(40, size=6))


def _written(draw: Draw) -> Call:
    return forward(Tensor.scatter, draw.values(3, 4), 1, draw.index(3, 9, size=4), draw.values(3, 9))


def _embedding(draw: Draw, /, tokens: int, dtype: torch.dtype = F32, **options: Any) -> Call:
    table, index = draw.values(4, 5, dtype=dtype), draw.index(tokens, size=4)
    return _trained(draw, lambda table, index: F.embedding(index, table, **options), table, index, dtype=dtype)


def _bag(draw: Draw, mode: str) -> Call:
    def bag(table: Tensor, index: Tensor, offsets: Tensor) -> Tensor:
        return F.embedding_bag(index, table, offsets, mode=mode, padding_idx=1)

    offsets = torch.tensor([0, 5, 5, 12], device=draw.device)
    return _trained(draw, bag, draw.values(6, 5), draw.index(20, size=6), offsets)


def _segment_means(draw: Draw) -> Call:
    lengths = torch.tensor([3, 1, 7], device=draw.device)
    return _trained(draw, lambda x: torch.segment_reduce(x, "mean", lengths=lengths), draw.values(11, 5))


def _windows(draw: Draw, fn: Callable[[Tensor], Tensor], dtype: torch.dtype = F32) -> Call:
    return _trained(draw, fn, draw.values(2, 2, 7, 9, dtype=dtype), dtype=dtype)


HARDWARE: dict[str, list[Sample]] = {
    "scatter": [
        small("chain: gradient of indexing", _picked),
        small("writes that meet", _written),
        by_row("chain: graphs", graphs, "scatter_add", 6, 100, 2),
    ],
    "embedding": [
        small("segment: chunks", _embedding, 700, padding_idx=1),
        small("segment: by frequency bf16", _embedding, 30, BF16, scale_grad_by_freq=True),
    ],
    "embedding_bag": [small("chain: mean", _bag, "mean"), by_row("chain: weighted", bags)],
    "segment_reduce": [small("chain: means", _segment_means), by_row("chain: line", segments)],
    "fold": [
        small("by_tap: images bf16", _windows, lambda x: F.unfold(x, (3, 2), (1, 2), 1, (2, 1)), BF16),
        small("by_tap: one axis", _windows, lambda x: x.unfold(3, 5, 2)),
    ],
}
