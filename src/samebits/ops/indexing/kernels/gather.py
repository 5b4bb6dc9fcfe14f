"""Copies rows by index. It adds nothing, and is here for speed: PyTorch spends a thread block on each row."""

from __future__ import annotations

import triton.language as tl
from torch import Tensor

from samebits.ops._core.kernels.launch import Kernel, block_for, blocks, vector_for
from samebits.ops._core.kernels.terms import assert_in_range, load_index

WARPS = 4
VECTORS = 256  # in a tile


@Kernel
def _copy_rows(
    out: tl.tensor, table: tl.tensor, index: tl.tensor,
    terms: tl.int64, size: tl.int64, vectors: tl.int64, table_n: tl.int64, index_e: tl.int64,
    VECTOR: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    width = vectors * VECTOR
    across = tl.cdiv(width, COLUMNS).to(tl.int32)
    e = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    w = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    n, valid = load_index(index + e * index_e, e < terms, size, False)
    live = valid & (w < width)
    tl.store(out + e * width + w, tl.load(table + n * table_n * VECTOR + w, live), live)
    assert_in_range(valid, e < terms)


def gather_rows(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]` for a table whose rows are contiguous, and an index along its first dimension."""
    (size, *row), terms, step = table.shape, index.shape[0], table.stride()[0]
    out, width = table.new_empty(terms, *row), table.numel() // size
    vector = vector_for(table, width, step)
    columns = block_for(width, VECTORS * vector)
    rows = VECTORS * vector // columns
    _copy_rows(
        blocks(terms, rows) * blocks(width, columns), WARPS, out, table, index,
        terms, size, width // vector, step // vector, index.stride()[0], vector, rows, columns,
    )  # fmt: skip
    return out
