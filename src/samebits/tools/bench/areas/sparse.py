"""Products of a square sparse matrix with a vector, a dense matrix or itself."""

from functools import partial

import torch
from torch import Tensor

from samebits.tools.bench.workload import Builder, Case, Inputs, Law, bytes_of, with_backward


def _matrix(draw: Inputs, side: int, entries: int, law: Law, layout: torch.layout = torch.sparse_csr) -> Tensor:
    """Rows follow `law` and columns are uniform. Entries that coincide are merged."""
    side, entries = draw.scaled(side), draw.scaled(entries)
    where = torch.stack([draw.index(entries, side, law), draw.index(entries, side)])
    matrix = torch.sparse_coo_tensor(where, draw.normal(entries), (side, side), check_invariants=False).coalesce()
    return matrix.to_sparse(layout=layout)


def product(draw: Inputs, layout: torch.layout, law: Law, columns: tuple[int, ...] = ()) -> Case:
    matrix = _matrix(draw, 2**20, 2**25, law, layout)
    dense = draw.normal(matrix.shape[1], *columns)
    return Case(lambda: matrix @ dense, bytes_of(matrix) + 2 * bytes_of(dense))


def long_rows(draw: Inputs) -> Case:
    matrix = _matrix(draw, 10_000, 2_000_000, "uniform")
    vector = draw.normal(matrix.shape[1])
    return Case(lambda: torch.mv(matrix, vector), bytes_of(matrix) + 2 * bytes_of(vector))


def product_backward(draw: Inputs) -> Case:
    matrix = _matrix(draw, 2**18, 2**23, "zipf")
    dense, upstream = draw.normal(matrix.shape[1], 64), draw.normal(matrix.shape[0], 64)
    call = with_backward(lambda x: torch.sparse.mm(matrix, x), dense, upstream)
    return Case(call, 2 * bytes_of(matrix, dense, upstream))


def square(draw: Inputs) -> Case:
    matrix = _matrix(draw, 2**14, 2**20, "uniform")
    return Case(lambda: (matrix @ matrix).values(), bytes_of(matrix, matrix @ matrix))


WORKLOADS: dict[str, Builder] = {
    "coo mm x64 zipf": partial(product, layout=torch.sparse_coo, law="zipf", columns=(64,)),
    "csc mm x64 zipf": partial(product, layout=torch.sparse_csc, law="zipf", columns=(64,)),
    "csc mv zipf": partial(product, layout=torch.sparse_csc, law="zipf"),
    "csr mm bwd x64 zipf": product_backward,
    "csr mm x64": partial(product, layout=torch.sparse_csr, law="uniform", columns=(64,)),
    "csr mm x64 zipf": partial(product, layout=torch.sparse_csr, law="zipf", columns=(64,)),
    "csr mv 10k rows 2M nnz": long_rows,
    "csr mv 1M rows 32M nnz": partial(product, layout=torch.sparse_csr, law="uniform"),
    "csr mv zipf": partial(product, layout=torch.sparse_csr, law="zipf"),
    "csr x csr": square,
}
