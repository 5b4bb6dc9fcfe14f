"""Cuts attention's backward pass into cuDNN calls whose workspace is bounded.

cuDNN keeps the gradient of every score, at two bytes each. A call takes as many whole samples as fit, or else as many
heads of one sample. Where not even two heads fit, queries and keys are cut into blocks too: given the whole row's
output and logsumexp, a block's share of each gradient is exact.

A small call leaves much of the GPU idle as it ends. So a pass that must be cut runs in two lanes, each on a stream of
its own with half of the workspace, and one fills the other's gaps.
"""

import functools
from collections.abc import Sequence
from itertools import product, zip_longest
from math import isqrt
from typing import NamedTuple

import torch
from torch import Tensor

WORKSPACE_BYTES = 2**30
# cuDNN rounds both lengths up to its blocks, which divide this.
BLOCK = 256
# cuDNN's kernel for the queries' gradient takes as long as its longest row. A causal call with fewer heads than this
# has too few rows to even that out, so its lengths are cut into this many blocks and it takes more heads.
FEW_HEADS = 8
CAUSAL_BLOCKS = 2
ALIGNMENT = 16
LANES = 2


class Tile(NamedTuple):
    samples: slice
    heads: slice
    key_heads: slice
    queries: slice
    keys: slice


def _cuts(length: int, most: int, unit: int = 1) -> list[slice]:
    """As few as can be, and of nearly one size, since each size needs a graph of its own."""
    units = -(-length // unit)
    size = -(-units // -(-units // (most // unit))) * unit
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _score_bytes(queries: int, keys: int) -> int:
    return 2 * -(-queries // BLOCK) * -(-keys // BLOCK) * BLOCK**2


def tiles(query: Sequence[int], key: Sequence[int], causal: bool) -> tuple[Tile, ...]:
    """From the two shapes. Causal attention must be square."""
    return _tiles(tuple(query[:3]), tuple(key[1:3]), causal, WORKSPACE_BYTES, 1)


def in_lanes(query: Sequence[int], key: Sequence[int], causal: bool) -> list[tuple[int, Tile]]:
    """Each tile after its lane, in the order of launch. Tiles that reach one part of a gradient share a lane."""
    alone = tiles(query, key, causal)
    dealt: list[list[Tile]] = [[] for _ in range(LANES)]
    parts: dict[tuple[int, int], int] = {}
    for tile in _tiles(tuple(query[:3]), tuple(key[1:3]), causal, WORKSPACE_BYTES, LANES):
        dealt[parts.setdefault((tile.samples.start, tile.key_heads.start), len(parts) % LANES)].append(tile)
    if len(alone) == 1 or not all(dealt):
        return [(0, tile) for tile in alone]
    return [(lane, tile) for turn in zip_longest(*dealt) for lane, tile in enumerate(turn) if tile is not None]


@functools.lru_cache(256)
def _tiles(query: tuple[int, ...], key: tuple[int, ...], causal: bool, limit: int, lanes: int) -> tuple[Tile, ...]:
    (samples, heads, queries), (key_heads, keys) = query, key
    rows, columns = [slice(0, queries)], [slice(0, keys)]
    # One causal head alone would leave half of the GPU idle.
    if 2 * _score_bytes(queries, keys) > limit:
        rows, columns = (_cuts(length, isqrt(limit // 4), BLOCK) for length in (queries, keys))
    elif causal and limit // _score_bytes(queries, keys) < min(FEW_HEADS, samples * heads):
        rows = columns = _cuts(queries, -(-queries // (CAUSAL_BLOCKS * BLOCK)) * BLOCK, BLOCK)
    fit, group = limit // lanes // _score_bytes(rows[0].stop, columns[0].stop), heads // key_heads
    if fit >= group:
        head_cuts = _cuts(heads, fit, group)
    else:
        parts = product(range(0, heads, group), _cuts(group, fit))
        head_cuts = [slice(first + part.start, first + part.stop) for first, part in parts]
    return tuple(
        Tile(some, cut, slice(cut.start // group, -(-cut.stop // group)), row, column)
        for some, cut, row, column in product(_cuts(samples, max(fit // heads, 1)), head_cuts, rows, columns)
        if not causal or column.start <= row.start
    )


def is_readable(x: Tensor) -> bool:
    samples, heads, rows, last = x.stride()
    return last == 1 and min(samples, heads, rows) > 0 and (samples | heads | rows) * x.itemsize % ALIGNMENT == 0


def readable(x: Tensor) -> Tensor:
    """cuDNN wants dense, aligned rows. Others are copied and not declined, so that an address never picks the path."""
    return x if is_readable(x) and not x.data_ptr() % ALIGNMENT else packed(x)


def packed(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def unexpanded(x: Tensor) -> Tensor:
    """Without the repeats along dimensions of stride 0, the last one aside."""
    return x[tuple(slice(None) if step else slice(1) for step in x.stride()[:-1])]


def bias_for(bias: Tensor, tile: Tile) -> Tensor:
    """A tile's part of a 4-D bias, which keeps its dimensions of size 1."""
    cuts = (tile.samples, tile.heads, tile.queries, tile.keys)
    return bias[tuple(cut if size > 1 else slice(None) for cut, size in zip(cuts, bias.shape, strict=True))]
