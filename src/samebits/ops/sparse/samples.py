"""Samples of products with a sparse matrix."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.calls import Axis, Call, backward, bytes_of, forward
from samebits.ops._core.draws import BF16, C64, F64, Draw
from samebits.ops._core.samples import (
    Sample,
    about,
    any_shape,
    by_row,
    full_size,
    probed,
    racing,
    small,
    timed,
    typical,
    upto,
)


def _product(draw: Draw, layout: str, rows: int, columns: int, count: int, *width: int) -> Call:
    matrix = draw.sparse(rows, columns, count, layout, block=(2, 3) if layout in ("bsr", "bsc") else None)
    return forward(torch.matmul, matrix.to_dense() if draw.wide else matrix, draw.values(columns, *width))


def _on_the_right(draw: Draw, layout: str, dtype: torch.dtype, block: Any = None) -> Call:
    matrix, dense = draw.sparse(30, 8, 200, layout, dtype, block), draw.values(5, 30, dtype=dtype)
    addmm = partial(torch.addmm, beta=0.5, alpha=-3)
    return forward(addmm, draw.values(8, dtype=dtype), dense, matrix.to_dense() if draw.wide else matrix)


def _square(draw: Draw, layout: str, side: int, entries: int, skewed: int) -> Tensor:
    """The first `skewed` of its two indices are skewed. Entries that coincide are merged."""
    side, entries = draw.scaled(side), draw.scaled(entries)
    where = torch.stack([draw.index(entries, size=side, skewed=dim < skewed) for dim in (0, 1)])
    matrix = torch.sparse_coo_tensor(where, draw.values(entries), (side, side), check_invariants=False).coalesce()
    return matrix.to_sparse(layout=getattr(torch, f"sparse_{layout}"))


def _large(draw: Draw, op: Any, layout: str, side: int, entries: int, *width: int, skewed: int = 1) -> Call:
    matrix = _square(draw, layout, side, entries, skewed)
    return forward(op, matrix, draw.values(len(matrix), *width))


def _large_backward(draw: Draw) -> Call:
    matrix = _square(draw, "csr", 2**18, 2**23, 1)
    dense, upstream = (draw.values(len(matrix), 64) for _ in range(2))
    least = 2 * bytes_of(matrix, dense, upstream)
    return backward(partial(torch.sparse.mm, matrix), dense, upstream=upstream, least_bytes=least)


def _squaring(draw: Draw, layout: str, side: int, entries: int) -> Call:
    matrix = _square(draw, layout, side, entries, 0)
    if layout == "coo":
        return forward(lambda x: torch.sparse.mm(x, x), matrix)
    return forward(lambda x: (x @ x).values(), matrix, least_bytes=bytes_of(matrix, matrix @ matrix))


_OTHERS = "coo", "uncoalesced", "bsr", "bsc"

SAMPLES: dict[str, list[Sample]] = {
    "sparse_mm": [
        typical("segment: csr times matrix", _product, "csr", 10, 900, 2700, 12),
        typical("segment: csc times vector", _product, "csc", 10, 3600, 10800),
        *(small(f"segment: {x} times matrix", _product, x, 10, 900, 2700, 12) for x in ("csc", *_OTHERS)),
        *(small(f"segment: {x} times vector", _product, x, 10, 3600, 10800) for x in ("csr", *_OTHERS)),
        small("segment: matrix times csr bf16", _on_the_right, "csr", BF16),
        small("segment: matrix times bsr f64", _on_the_right, "bsr", F64, (3, 2)),
        small("segment: matrix times coo complex", _on_the_right, "coo", C64),
        any_shape("matrix", _product, "csr", upto(60), upto(300), upto(3000), about(12)),
        any_shape("vector", _product, "csr", upto(60), upto(300), upto(3000), about(1)),
        racing("segment: csr vector", _large, torch.mv, "csr", 2**14, 2**21, skewed=2),
        probed("csr matrix", _large, torch.mm, "csr", 2**14, 2**21, 8, skewed=2),
        full_size("segment: csc matrix", _large, torch.mm, "csc", 2**14, 2**21, 64, skewed=2),
        racing("segment: coo matrix", _large, torch.mm, "coo", 2**14, 2**21, 64, skewed=2),
        *(timed(f"{x} mm x64 zipf", _large, torch.matmul, x, 2**20, 2**25, 64) for x in ("coo", "csc", "csr")),
        *(timed(f"{x} mv zipf", _large, torch.matmul, x, 2**20, 2**25) for x in ("csc", "csr")),
        timed("csr mm x64", _large, torch.matmul, "csr", 2**20, 2**25, 64, skewed=0),
        timed("csr mv 1M rows 32M nnz", _large, torch.matmul, "csr", 2**20, 2**25, skewed=0),
        timed("csr mv 10k rows 2M nnz", _large, torch.mv, "csr", 10_000, 2_000_000, skewed=0),
        timed("csr mm bwd x64 zipf", _large_backward),
    ],
    "sparse_sparse_mm": [
        probed("coo", _squaring, "coo", 1024, 2**17),
        timed("csr x csr", _squaring, "csr", 2**14, 2**20),
    ],
}


def _by_column(draw: Draw) -> Call:
    """The batch is the dense factor's columns. Zeros that pad the matrix are stored."""

    def multiply(entries: Tensor, dense: Tensor) -> Tensor:
        stored = torch.ones_like(entries).to_sparse_csr()
        matrix = torch.sparse_csr_tensor(stored.crow_indices(), stored.col_indices(), entries.flatten(), entries.shape)
        return matrix @ dense

    return forward(
        multiply, draw.values(4, 300), draw.values(300, 6), rows=Axis((None, 1), 1), padded=Axis((1, 0), None)
    )


BATCHES: dict[str, list[Sample]] = {
    "sparse_mm": [small("chain: coo", _product, "coo", 9, 400, 900, 3), by_row("chain: columns", _by_column)],
}


def _duplicates(draw: Draw) -> Call:
    matrix = draw.sparse(5, 4, 90, "uncoalesced")
    return forward(lambda x: (x + x).coalesce().values(), matrix)


def _both_gradients(draw: Draw) -> Call:
    pattern = draw.sparse(9, 40, 150, "csr")

    def multiply(entries: Tensor, dense: Tensor) -> Tensor:
        matrix = torch.sparse_csr_tensor(pattern.crow_indices(), pattern.col_indices(), entries, pattern.shape)
        result: Tensor = torch.sparse.mm(matrix, dense)
        return result

    operands = pattern.values().clone(), draw.values(40, 3)
    return backward(multiply, *operands, leaves=2, upstream=draw.upstream(), with_result=True, signed_zeros=False)


HARDWARE: dict[str, list[Sample]] = {
    "sparse_mm": [small("chain: csr with gradients", _both_gradients), by_row("chain: columns", _by_column)],
    "sparse_add": [small("chain: duplicates", _duplicates)],
}
