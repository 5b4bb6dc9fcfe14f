"""Samples of lookups and embeddings."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from samebits import ops
from samebits.ops._core.calls import Call, backward, bytes_of, either, forward
from samebits.ops._core.draws import BF16, F32, Draw
from samebits.ops._core.samples import Sample, about, any_shape, probed, racing, small, timed, typical, upto


def select(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index)


def _gather(table: Tensor, index: Tensor) -> Tensor:
    return table.gather(0, index.view(-1, *[1] * (table.dim() - 1)).expand(-1, *table.shape[1:]))


def _embed(table: Tensor, index: Tensor) -> Tensor:
    return F.embedding(index, table)


def _pick(draw: Draw, op: Callable[..., Tensor], more: int = 3, size: int = 25, width: int = 6) -> Call:
    """Fewer than 2**17 rows are left to PyTorch."""
    return forward(op, draw.values(2 * size, 2, width)[::2], draw.index(2**17 + more, size=size))


def _looking_up(op: Callable[..., Tensor], index: Tensor, table: Tensor, upstream: Tensor) -> Call:
    """Forward reads the rows in use and writes its result; backward reads `upstream` and writes a whole table."""
    least = len(index.unique()) * table[0].nbytes + 2 * bytes_of(index, upstream) + table.nbytes
    return backward(op, table, index, upstream=upstream, least_bytes=least)


def lookup(draw: Draw, op: Callable[..., Tensor], terms: int, size: int, width: int, skewed: bool = True) -> Call:
    terms, size = draw.scaled(terms), draw.scaled(size)
    index, upstream = draw.index(terms, size=size, skewed=skewed), draw.values(terms, width)
    return _looking_up(op, index, draw.values(size, width), upstream)


def _embedding(draw: Draw, tokens: int, size: int, by_frequency: bool, dtype: torch.dtype = F32) -> Call:
    index, upstream = draw.index(3, tokens, size=size), draw.values(3, tokens, 24, dtype=dtype)
    return forward(torch.ops.aten.embedding_dense_backward, upstream, index, size, 0, by_frequency)


def _padded_shard(draw: Draw) -> Call:
    """Row 20 has several chunks, and so do the tokens of the other shards."""
    tokens, table = draw.index(1600, size=40), draw.values(3, 16)
    op = either(
        lambda table: ops.embedding_shard(tokens, table, 18, padding_idx=19),
        lambda table: F.embedding(tokens, F.pad(table, (0, 0, 18, 19)), 19),
    )
    return backward(op, table, upstream=draw.upstream())


def _shard(draw: Draw, by_name: bool) -> Call:
    """The second of 8. Plain PyTorch sends the other shards' tokens to row 0, and zeroes what comes back."""
    count, rows = draw.scaled(65_536), draw.scaled(16_000)
    tokens = draw.index(count, size=8 * rows, skewed=False)
    table, upstream = draw.values(rows, 4096, dtype=BF16), draw.values(count, 4096, dtype=BF16)

    def plain(table: Tensor) -> Tensor:
        foreign = (tokens < rows) | (tokens >= 2 * rows)
        return F.embedding((tokens - rows).masked_fill_(foreign, 0), table).masked_fill_(foreign[:, None], 0)

    ours = either(lambda table: ops.embedding_shard(tokens, table, rows), plain)
    least = bytes_of(tokens, upstream, table) + upstream.nbytes // 4
    return backward(ours if by_name else plain, table, upstream=upstream, least_bytes=least)


def _padded_bags(draw: Draw, mode: str) -> Call:
    table, index = draw.values(12, 20), draw.index(100, 9, size=12)
    weights = draw.values(100, 9) if mode == "sum" else None
    bag = partial(F.embedding_bag, index, mode=mode, per_sample_weights=weights, padding_idx=3)
    return backward(bag, table, upstream=draw.upstream())


def _uneven_bags(draw: Draw) -> Call:
    index, offsets = draw.index(40, size=6), torch.tensor([0, 0, 3, 4, 20, 31], device=draw.device)
    bag = partial(F.embedding_bag, index, offsets=offsets, mode="max", padding_idx=3)
    return backward(bag, draw.ranked(6, 5), upstream=draw.upstream())


def _bags(draw: Draw, mode: str, bags: int, size: int, width: int, each: int = 16, skewed: bool = True) -> Call:
    bags, size = draw.scaled(bags), draw.scaled(size)
    inputs = draw.index(bags, each, size=size, skewed=skewed), draw.values(size, width), draw.values(bags, width)
    return _looking_up(lambda table, index: F.embedding_bag(index, table, mode=mode), *inputs)


_EDGES = 2_000_000, 100_000

SAMPLES: dict[str, list[Sample]] = {
    "index_select": [
        typical("rows: select rows", _pick, select),
        any_shape("rows", _pick, select, upto(999), upto(90), about(2)),
        probed("rows", _pick, select),
        timed("index_select bwd 2Mx128", lookup, select, *_EDGES, 128, skewed=False),
    ],
    "gather": [
        small("rows: gather rows", _pick, _gather),
        probed("rows", _pick, _gather),
        timed("gather expanded bwd 2Mx128", lookup, _gather, *_EDGES, 128, skewed=False),
    ],
    "embedding_backward": [
        small("segment: embedding", _embedding, 600, 12, False, BF16),
        small("segment: embedding by frequency, few rows used", _embedding, 40, 9000, True),
        small("shard: embedding shard", _padded_shard),
        any_shape("tokens", lookup, _embed, upto(1500), 99, about(24)),
        probed("tokens", lookup, _embed, 2**16, 61, 32, skewed=False),
        timed("embedding bwd 64kx1024 zipf", lookup, _embed, 65_536, 50_000, 1024),
        timed("embedding shard 1/8 64kx4096 bf16 bwd", _shard, by_name=False),
        timed("embedding shard 1/8 64kx4096 bf16 bwd by name", _shard, by_name=True),
    ],
    "embedding_bag_backward": [
        *(small(f"segment: bag {mode}", _padded_bags, mode) for mode in ("sum", "mean")),
        typical("segment: bag max", _uneven_bags),
        any_shape("max", _bags, "max", upto(40), 30, about(6), each=upto(9)),
        probed("sum", _bags, "sum", 4096, 300, 64),
        racing("max", _bags, "max", 4096, 300, 64, skewed=False),
        *(timed(f"embedding_bag {mode} bwd", _bags, mode, 16_384, 50_000, 128) for mode in ("sum", "max")),
    ],
}
