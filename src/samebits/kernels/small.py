"""Ordered reduction in one launch and with no sort, for inputs so small that launches are the cost.

Each program owns a few destination rows and reads the whole index to find their terms.
"""

from __future__ import annotations

import torch
import triton.language as tl
from torch import Tensor

from samebits.kernels.arithmetic import combine, finish, identity, widen
from samebits.kernels.launch import Kernel, block_for, blocks
from samebits.kernels.terms import assert_in_range, load_index
from samebits.reference.order import CHUNK, Old, Reduce

ROWS, SCAN, UNROLL, WARPS = 16, 4096, 16, 8
_MOST_TERMS = 1 << 14
_MOST_INDEX_READS = 1 << 23


@Kernel
def _reduce_small(
    out: tl.tensor, index: tl.tensor, src: tl.tensor, scale: tl.tensor, queue: tl.tensor,
    terms: tl.int64, size: tl.int64, width: tl.int64, index_e: tl.int64,
    out_o: tl.int64, out_n: tl.int64, out_w: tl.int64, src_o: tl.int64, src_e: tl.int64, src_w: tl.int64,
    REDUCE: tl.constexpr, OLD: tl.constexpr, WRAP: tl.constexpr, CHUNK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SCAN: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    down, across = tl.cdiv(size, ROWS).to(tl.int32), tl.cdiv(width, COLUMNS).to(tl.int32)
    program = tl.program_id(0)
    low = program % down * ROWS
    w = program // down % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    o = program // down // across

    # Our part of the queue starts after the terms of all earlier rows. Programs that share rows write the same entries.
    earlier = tl.zeros((SCAN,), tl.int32)
    sound = earlier == 0
    for start in range(0, terms.to(tl.int32), SCAN):
        e = start + tl.arange(0, SCAN)
        n, valid = load_index(index + e * index_e, e < terms, size, WRAP)
        earlier += (valid & (n < low)).to(tl.int32)
        sound &= valid | (e >= terms)
    queue += tl.sum(earlier)
    queued = 0
    for start in range(0, terms.to(tl.int32), SCAN):
        e = start + tl.arange(0, SCAN)
        n, valid = load_index(index + e * index_e, e < terms, size, WRAP)
        local = n.to(tl.int32) - low
        mine = valid & (local >= 0) & (local < ROWS)
        tl.store(queue + queued + tl.cumsum(mine.to(tl.int32), 0) - 1, e * ROWS + local, mine)
        queued += tl.sum(mine.to(tl.int32))
    tl.debug_barrier()

    row = tl.arange(0, ROWS)[:, None]
    empty = identity(src, ROWS, COLUMNS, REDUCE)
    total, chunk, count = empty, empty, row * 0
    columns = src + o * src_o + w * src_w
    for step in range(0, queued, UNROLL):
        entries, addends = (), ()
        for u in tl.static_range(UNROLL):
            entries += (tl.load(queue + step + u, step + u < queued, other=-1),)
        for u in tl.static_range(UNROLL):
            addends += (tl.load(columns + entries[u] // ROWS * src_e, (entries[u] >= 0) & (w < width)),)
        for u in tl.static_range(UNROLL):
            x = widen(addends[u])
            if scale is not None:
                x *= tl.load(scale)
            hit = (entries[u] >= 0) & (entries[u] % ROWS == row)
            chunk = tl.where(hit, combine(chunk, x, REDUCE), chunk)
            count += hit.to(tl.int32)
            full = hit & (count % CHUNK == 0)
            total, chunk = tl.where(full, combine(total, chunk, REDUCE), total), tl.where(full, empty, chunk)
    target = out + o * out_o + (low + row) * out_n + w * out_w
    finish(target, combine(total, chunk, REDUCE), count, (low + row < size) & (w < width), REDUCE, OLD)
    assert_in_range(sound, True)


def small_reduce(
    out: Tensor, index: Tensor, src: Tensor, reduce: Reduce, old: Old, wrap: bool, scale: Tensor | None
) -> bool:
    """If the problem is small, reduce it to the bits of `reference.segment_reduce` and return True."""
    outer, terms, width = src.shape
    size, columns = out.size(1), block_for(width, 128)
    programs = outer * blocks(width, columns) * blocks(size, ROWS)
    # A program adds its terms one by one, so they must be few for each.
    if terms > min(_MOST_TERMS, max(16 * size, 256)) or programs * max(terms, 1024) > _MOST_INDEX_READS:
        return False
    queue = index.new_empty(terms, dtype=torch.int32)
    _reduce_small(
        programs, WARPS, out, index, src, scale, queue, terms, size, width, index.stride(1), *out.stride(), *src.stride(),
        reduce, old, wrap, CHUNK, ROWS, columns, SCAN, UNROLL,
    )  # fmt: skip
    return True
