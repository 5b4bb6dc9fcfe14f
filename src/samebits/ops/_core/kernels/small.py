"""Ordered reduction in one launch and with no sort, for inputs so small that launches are the cost.

Each program owns a few destination rows. It reads the whole index to queue their terms, and sorts just that queue.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.kernels.arithmetic import combine, finish, identity
from samebits.ops._core.kernels.launch import Kernel, block_for
from samebits.ops._core.kernels.segment import fold, vectorised
from samebits.ops._core.kernels.terms import assert_in_range, load_index
from samebits.ops._core.reference.order import CHUNK, Old, Reduce

ROWS, SCAN, QUEUED, UNROLL, WARPS = 32, 2048, 128, 4, 8
_MOST_TERMS = 1 << 14
_MOST_INDEX_READS = 1 << 22


@triton.jit
def _queue_terms(
    queue: tl.tensor, index: tl.tensor, index_e: tl.tensor, terms: tl.tensor, size: tl.tensor, low: tl.tensor,
    WRAP: tl.constexpr, ROWS: tl.constexpr, SCAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Queue each term of our rows with its row, after room for all earlier rows' terms. Returns start and length."""
    earlier = tl.zeros((SCAN,), tl.int32)
    sound = earlier == 0
    for start in range(0, terms, SCAN):
        e = start + tl.arange(0, SCAN)
        n, valid = load_index(index + e.to(tl.int64) * index_e, e < terms, size, WRAP)
        earlier += (valid & (n.to(tl.int32) < low)).to(tl.int32)
        sound &= valid | (e >= terms)
    assert_in_range(sound, True)
    first, queued = tl.sum(earlier), 0
    for start in range(0, terms, SCAN):
        e = start + tl.arange(0, SCAN)
        n, valid = load_index(index + e.to(tl.int64) * index_e, e < terms, size, WRAP)
        row = n.to(tl.int32) - low
        mine = valid & (row.to(tl.uint32) < ROWS)
        tl.store(queue + (first + queued - 1 + tl.cumsum(mine.to(tl.int32), 0)), e * ROWS + row, mine)
        queued += tl.sum(mine.to(tl.int32))
    tl.debug_barrier()
    return first, queued


@triton.jit
def _sort_queue(
    order: tl.tensor, queue: tl.tensor, queued: tl.tensor, ROWS: tl.constexpr, QUEUED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A stable counting sort by row. Returns each row's start and length."""
    row, at = tl.arange(0, ROWS), tl.arange(0, QUEUED)[:, None]
    count = row * 0
    for start in range(0, queued, QUEUED):
        entry = tl.load(queue + start + at, start + at < queued, other=-1)
        count += tl.sum(((entry >= 0) & (entry % ROWS == row[None, :])).to(tl.int32), 0)
    first = tl.cumsum(count, 0) - count
    placed = first
    for start in range(0, queued, QUEUED):
        entry = tl.load(queue + start + at, start + at < queued, other=-1)
        hit = (entry >= 0) & (entry % ROWS == row[None, :])
        tl.store(order + (placed[None, :] + tl.cumsum(hit.to(tl.int32), 0) - 1), entry // ROWS, hit)
        placed += tl.sum(hit.to(tl.int32), 0)
    tl.debug_barrier()
    return first, count


@Kernel
def _reduce_small(
    out: tl.tensor, index: tl.tensor, src: tl.tensor, scale: tl.tensor, work: tl.tensor,
    terms: tl.int64, size: tl.int64, vectors: tl.int64, index_e: tl.int64,
    out_o: tl.int64, out_n: tl.int64, out_w: tl.int64, src_o: tl.int64, src_e: tl.int64, src_w: tl.int64,
    REDUCE: tl.constexpr, OLD: tl.constexpr, WRAP: tl.constexpr, CHUNK: tl.constexpr, VECTOR: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SCAN: tl.constexpr, QUEUED: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    width = vectors * VECTOR
    down, across = tl.cdiv(size, ROWS).to(tl.int32), tl.cdiv(width, COLUMNS).to(tl.int32)
    program = tl.program_id(0)
    low = program % down * ROWS
    w = (program // down % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    o = (program // down // across).to(tl.int64)

    # Programs that share rows write the same words to the same places.
    base, queued = _queue_terms(work, index, index_e, terms.to(tl.int32), size, low, WRAP, ROWS, SCAN)
    order = work + terms + base
    first, count = _sort_queue(order, work + base, queued, ROWS, QUEUED)
    first, count = first[:, None], count[:, None]

    columns = src + o * src_o * VECTOR + (w if VECTOR > 1 else w * src_w)
    n = low + tl.arange(0, ROWS)[:, None].to(tl.int64)
    target = out + (o * out_o + n * out_n) * VECTOR + (w if VECTOR > 1 else w * out_w)
    if REDUCE == "last":
        last, written = tl.load(order + first + count - 1, count > 0).to(tl.int64), (count > 0) & (w < width)
        tl.store(target, tl.load(columns + last * (src_e * VECTOR), written), written)
    else:
        empty = identity(src, ROWS, COLUMNS, REDUCE)
        total = empty
        for skipped in range(0, tl.max(count), CHUNK):
            chunk = fold(
                empty, first + skipped, tl.minimum(count - skipped, CHUNK), columns, w < width, src_e * VECTOR, size,
                order, None, scale, 0, REDUCE, 1, UNROLL,
            )  # fmt: skip
            total = combine(total, chunk, REDUCE)
        finish(target, total, count, (n < size) & (w < width), REDUCE, OLD)


def _programs(outer: int, terms: int, size: int, width: int, columns: int) -> int:
    """0 unless the problem is small. With crowded rows, too few programs would share the work."""
    programs = outer * -(-width // columns) * -(-size // ROWS)
    few = terms <= _MOST_TERMS and (terms <= (16 if size < ROWS else 64) * size or terms <= 256)
    return programs if few and programs * (terms if terms > 1024 else 1024) <= _MOST_INDEX_READS else 0


def small_reduce(
    out: Tensor, index: Tensor, src: Tensor, reduce: Reduce, old: Old, wrap: bool, scale: Tensor | None, chained: bool
) -> bool:
    """If the problem is small, reduce it to the bits of `segment_reduce` or `chain_reduce`, and return True."""
    (outer, terms, width), size = src.shape, out.size(1)
    if not (programs := _programs(outer, terms, size, width, columns := block_for(width, 256))):
        return False
    vector, strides = vectorised(out, src)
    _reduce_small(
        programs, WARPS, out, index, src, scale, index.new_empty(2 * terms, dtype=torch.int32),
        terms, size, width // vector, index.stride(1), *strides,
        reduce, old, wrap, _MOST_TERMS if chained else CHUNK, vector, ROWS, columns, SCAN, QUEUED, UNROLL,
    )  # fmt: skip
    return True
