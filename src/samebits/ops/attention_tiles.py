"""Cuts attention's backward pass into cuDNN calls whose workspace is bounded.

cuDNN keeps the gradient of every score, at two bytes each. A call takes as many whole samples as fit, or else as many
heads of one sample. Where not even two heads fit, queries and keys are cut into blocks too: given the whole row's
output and logsumexp, a block's share of each gradient is exact. Shares are added in float32, in the order of `tiles`.
"""

import functools
from collections.abc import Sequence
from itertools import product
from math import isqrt
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.runtime import cudnn

WORKSPACE_BYTES = 2**30
# cuDNN rounds both lengths up to its blocks, which divide this.
BLOCK = 256
_ALIGNMENT = 16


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
    return _tiles(tuple(query[:3]), tuple(key[1:3]), causal, WORKSPACE_BYTES)


@functools.lru_cache(256)
def _tiles(query: tuple[int, ...], key: tuple[int, ...], causal: bool, limit: int) -> tuple[Tile, ...]:
    (samples, heads, queries), (key_heads, keys) = query, key
    rows, columns = [slice(0, queries)], [slice(0, keys)]
    # One causal head alone would leave half of the GPU idle.
    if 2 * _score_bytes(queries, keys) > limit:
        rows, columns = (_cuts(length, isqrt(limit // 4), BLOCK) for length in (queries, keys))
    fit, group = limit // _score_bytes(rows[0].stop, columns[0].stop), heads // key_heads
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


def _is_readable(x: Tensor) -> bool:
    *outer, last = x.stride()
    return last == 1 and all(step > 0 and step * x.itemsize % _ALIGNMENT == 0 for step in outer)


def readable(x: Tensor) -> Tensor:
    """cuDNN wants dense, aligned rows. Others are copied and not declined, so that an address never picks the path."""
    return _aligned(x) if _is_readable(x) else _packed(x)


def _packed(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _aligned(x: Tensor) -> Tensor:
    return _packed(x) if x.data_ptr() % _ALIGNMENT else x


def unexpanded(x: Tensor) -> Tensor:
    """Without the repeats along dimensions of stride 0, the last one aside."""
    return x[tuple(slice(None) if step else slice(1) for step in x.stride()[:-1])]


def bias_for(bias: Tensor, tile: Tile) -> Tensor:
    """A tile's part of a 4-D bias, which keeps its dimensions of size 1."""
    cuts = (tile.samples, tile.heads, tile.queries, tile.keys)
    return bias[tuple(cut if size > 1 else slice(None) for cut, size in zip(cuts, bias.shape, strict=True))]


def backward(
    given: Sequence[Tensor],
    results: Sequence[Tensor],
    bias: Tensor | None,
    options: cudnn.Options,
    stream: Sequence[Tensor] = (),
) -> bool:
    """Fill `results`, the three gradients. False if cuDNN declines.

    `given` is query, key, value, output, its gradient, and a [batch, heads, queries] logsumexp. `stream` is dropout's
    seed and offset. cuDNN numbers its draws within a call, so a pass with dropout can't be cut.
    """
    query, key, value, out, grad = map(readable, given[:5])
    plan = tiles(query.shape, key.shape, options.causal)
    if options.dropout and len(plan) > 1:
        return False
    first = plan[0]
    some_keys = first.keys.stop < key.shape[2]
    some_queries = first.queries.stop < query.shape[2] or first.heads.stop < query.shape[1] // key.shape[1]
    sums = [
        torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) if cut or not _is_readable(x) else None
        for x, cut in zip(results, (some_keys, some_queries, some_queries), strict=True)
    ]
    for tile in plan:
        rows, columns = (tile.samples, tile.heads, tile.queries), (tile.samples, tile.key_heads, tile.keys)
        places = (rows, columns, columns)
        shares = [
            x[place] if total is None else x.new_empty(x[place].shape)
            for x, total, place in zip(results, sums, places, strict=True)
        ]
        q, k, v = query[rows], key[columns], value[columns]
        # Before 9.26, cuDNN ignores the strides of these.
        logsumexp = _aligned(given[5][rows].contiguous().view(-1)).view(*q.shape[:3], 1)
        part = None
        if bias is not None:
            part = _aligned(bias_for(bias, tile)).expand(q.shape[0], -1, q.shape[2], k.shape[2])
        seed, offset = (x.view(1, 1, 1, 1) for x in stream) if options.dropout else (None, None)
        dq, dk, dv = shares
        operands = cudnn.Operands(q, k, v, out[rows], grad[rows], logsumexp, dq, dk, dv, part, seed, offset)
        on_diagonal = options._replace(causal=options.causal and tile.keys == tile.queries)
        if not cudnn.backward(operands, on_diagonal, WORKSPACE_BYTES + _linear_bytes(q, v)):
            return False
        for total, share, place in zip(sums, shares, places, strict=True):
            if total is not None:
                total[place].add_(share)
    for x, total in zip(results, sums, strict=True):
        if total is not None:
            x.copy_(total)
    return True


def _linear_bytes(query: Tensor, value: Tensor) -> int:
    """Room for the part of the workspace that isn't quadratic: at most a float32 copy of each head's gradients."""
    samples, heads, queries, width = query.shape
    return 2**20 + 4 * samples * heads * (queries + value.shape[2] + 2 * BLOCK) * (width + value.shape[3])
