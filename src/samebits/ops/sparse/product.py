"""Sparse times dense as a weighted segment sum. A row's terms are added in the order in which they are stored."""

from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS, INTEGERS
from samebits.ops._core.grouping import group, in_chains, keys_of, owners
from samebits.ops._core.reference.chain import chain_reduce
from samebits.ops._core.reference.order import LANES, Segments, accumulator
from samebits.ops._core.reference.segment import segment_reduce
from samebits.runtime.inspection import BY_ROW, stored_arrays

_LAYOUTS = (torch.sparse_coo, *BY_ROW, torch.sparse_csc, torch.sparse_bsc)
_DTYPES = (*FLOATS, *INTEGERS, torch.complex64, torch.complex128)


class _Rows(NamedTuple):
    """Row `s * height + h` of a matrix holds `weights[h, t]` at `columns[t]`, for each term t of segment s."""

    segments: Segments
    columns: Tensor
    weights: Tensor


def _grouped(rows: Tensor, size: int, in_order: bool = False) -> Segments:
    return group(keys_of(rows.view(1, rows.size(0), 1), size), size, in_order=in_order)


def _rows(matrix: Tensor, transposed: bool) -> _Rows:
    size = matrix.size(int(transposed))
    if matrix.layout == torch.sparse_coo:
        where, values = stored_arrays(matrix)
        segments = _grouped(where[int(transposed)], size, matrix.is_coalesced() and not transposed)
        return _Rows(segments, where[1 - transposed].contiguous(), values.unsqueeze(0))

    offsets, plain, values = stored_arrays(matrix)
    offsets, plain, values = offsets.contiguous(), plain.contiguous(), values.detach()
    blocked = values.dim() == 3
    if blocked and transposed:
        values = values.mT
    height = values.size(1) if blocked else 1
    if (matrix.layout in BY_ROW) != transposed:
        segments, columns = Segments(offsets, plain.size(0)), plain
    else:
        segments, columns = _grouped(plain, size // height), owners(offsets, plain.size(0))
    if not blocked:
        return _Rows(segments, columns, values.unsqueeze(0))

    # Each column of a block is a term, with one weight for each of the block's rows.
    if segments.order is not None:
        columns, values = columns.index_select(0, segments.order), values.index_select(0, segments.order)
    breadth = values.size(2)
    columns = (columns.long().unsqueeze(1) * breadth + torch.arange(breadth, device=columns.device)).view(-1)
    segments = Segments(segments.offsets.long() * breadth, columns.size(0), None, segments.rows)
    return _Rows(segments, columns, values.transpose(0, 1).reshape(height, columns.size(0)))


def _real_product(rows: _Rows, weights: Tensor, dense: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    height, width = weights.size(0), dense.size(1)
    out = dense.new_empty(size, width, dtype=dtype)
    if not (out.numel() and rows.segments.terms):
        return out.zero_()
    by_height = out.as_strided((height, size // height, width), (width, height * width, 1))
    values = dense.expand(height, -1, -1)
    if dtype in FLOATS and in_chains():
        backend.pick(chain_reduce, dense)(by_height, values, rows.segments, "sum", "zero", rows.columns, weights)
    else:
        backend.pick(segment_reduce, dense)(
            by_height, values, rows.segments, "sum", "zero", rows.columns, weights, LANES if width == 1 else 1
        )
    return out


def sparse_times_dense(matrix: Tensor, transposed: bool, dense: Tensor, dtype: torch.dtype) -> Tensor:
    """`matrix @ dense`, or `matrix.T @ dense`, rounded to `dtype`."""
    rows, size = _rows(matrix, transposed), matrix.size(int(transposed))
    dense, weights = dense.resolve_conj().resolve_neg().contiguous(), rows.weights.resolve_conj().resolve_neg()
    if not dtype.is_complex:
        return _real_product(rows, weights, dense, size, dtype)
    pairs = torch.view_as_real(dense).flatten(1)
    by_real, by_imag = (_real_product(rows, part, pairs, size, pairs.dtype) for part in (weights.real, weights.imag))
    return torch.complex(by_real[:, 0::2] - by_imag[:, 1::2], by_real[:, 1::2] + by_imag[:, 0::2])


def one_is_sparse(a: Tensor, b: Tensor) -> bool:
    return (a.layout == torch.strided) != (b.layout == torch.strided)


def can_multiply(a: Tensor, b: Tensor, rank: int = 2) -> bool:
    """Whether these are a sparse and a dense matrix (or batches of them, at rank 3) that PyTorch's rules accept."""
    sparse = b if a.layout == torch.strided else a
    return (
        one_is_sparse(a, b)
        and sparse.layout in _LAYOUTS
        and a.dim() == b.dim() == rank
        and sparse.dense_dim() == 0
        and a.size(-1) == b.size(-2)
        and (rank == 2 or a.size(0) == b.size(0))
        and a.dtype == b.dtype
        and a.dtype in _DTYPES
        and a.device == b.device
    )


def product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """`a @ b` for operands that `can_multiply`."""
    if a.dim() == 3:
        return _batched(a, b, dtype)
    if b.layout == torch.strided:
        return sparse_times_dense(a, False, b, dtype)
    return sparse_times_dense(b, True, a.t(), dtype).t().contiguous()


def _batched(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    batch, size, inner = a.shape
    if a.layout == torch.sparse_coo:
        # One block-diagonal matrix, since picking a batch out of a COO tensor needs a sync.
        (which, row, column), values = stored_arrays(a)
        inside = (row >= 0) & (row < size) & (column >= 0) & (column < inner)
        where = torch.stack([which * size + row, which * inner + column]).masked_fill_(~inside, -1)
        shape = (batch * size, batch * inner)
        whole = torch.sparse_coo_tensor(where, values, shape, is_coalesced=a.is_coalesced(), check_invariants=False)
        return product(whole, b.flatten(0, 1), dtype).view(batch, size, b.size(2))
    out = torch.empty(batch, size, b.size(2), dtype=dtype, device=a.device)
    for i in range(batch):
        out[i].copy_(product(a[i], b[i], dtype))
    return out


def filled_rows_product(matrix: Tensor, dense: Tensor) -> Tensor:
    """`matrix @ dense` as a hybrid COO tensor of the rows in which the COO `matrix` has entries. It syncs."""
    (row, column), values = stored_arrays(matrix)
    rows, row = row.unique(return_inverse=True)
    shape = (rows.size(0), matrix.size(1))
    filled = torch.sparse_coo_tensor(torch.stack([row, column]), values, shape, check_invariants=False)
    return torch.sparse_coo_tensor(
        rows.unsqueeze(0), product(filled, dense, dense.dtype), (matrix.size(0), dense.size(1)), check_invariants=False
    )


def can_add(addend: Tensor, a: Tensor, b: Tensor, beta: complex, alpha: complex) -> bool:
    """Whether `beta * addend + alpha * (a @ b)` is dense, and of the product's shape and type."""
    shape = (*a.shape[:-1], b.size(-1))
    kinds = complex if a.is_complex() else float if a.is_floating_point() else ()
    return (
        addend.layout == torch.strided
        and (addend.dtype, addend.device) == (a.dtype, a.device)
        and addend.dim() <= len(shape)
        and all(have in (1, want) for have, want in zip(reversed(addend.shape), reversed(shape), strict=False))
        and all(isinstance(x, (int, float, kinds) if kinds else int) for x in (beta, alpha))
    )


def product_dtype(dtype: torch.dtype, beta: complex, alpha: complex) -> torch.dtype:
    """A product that is still to be scaled or added to stays wide, so that the result is rounded once."""
    return dtype if beta == 0 and alpha == 1 else accumulator(dtype)


def scale_and_add(addend: Tensor, result: Tensor, beta: complex, alpha: complex) -> Tensor:
    """As separate operations, which no device fuses. With `beta` 0 the addend is not read, as in PyTorch."""
    if alpha != 1:
        result = result * alpha
    if beta != 0:
        result = result + (addend if beta == 1 else addend.to(result.dtype) * beta)
    return result.to(addend.dtype)


def all_compressed(addend: Tensor, a: Tensor, b: Tensor, out: Tensor) -> bool:
    """Whether these are CSR or CSC matrices, with a product that can be added to `addend` and kept in `out`."""
    return (
        all(x.layout in (torch.sparse_csr, torch.sparse_csc) and x.dim() == 2 for x in (addend, a, b, out))
        and all((x.dtype, x.device) == (addend.dtype, addend.device) for x in (a, b, out))
        and (addend.shape, a.size(1), out.layout) == ((a.size(0), b.size(1)), b.size(0), addend.layout)
    )


def add_sparse_product(addend: Tensor, a: Tensor, b: Tensor, beta: complex, alpha: complex) -> Tensor:
    """cuSPARSE adds a product only to a matrix of the product's own pattern. Given another, its result varies."""
    addend_by_row, a, b = (x.to_sparse_csr() for x in (addend, a, b))
    scaled = addend_by_row if beta == 1 else addend_by_row * beta
    return torch.add(scaled, torch.mm(a, b), alpha=alpha).to_sparse(layout=addend.layout)
