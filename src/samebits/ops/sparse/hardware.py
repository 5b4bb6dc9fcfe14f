"""Sparse tensors across hardware. A row's entries, and an entry's duplicates, are added as stored, in one chain."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.grouping import owners
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.refusing import rounds_in_forward
from samebits.ops._core.registry import COMPRESSED, COO, Serve, Served, implements
from samebits.ops._core.results import fits, resized
from samebits.ops.sparse import aten
from samebits.ops.sparse.ops import dots
from samebits.ops.sparse.product import scale_and_add
from samebits.runtime.inspection import stored_arrays

_PRODUCTS: dict[str, Any] = {"name": "sparse_mm", "across": "hardware", "devices": ("CUDA", "CPU")}
_SUMS: dict[str, Any] = _PRODUCTS | {"name": "sparse_add", "layouts": (COO,), "planned": False}


def _multiplies(
    schema: str, serve: Serve, layouts: tuple[str, ...] = (COO, COMPRESSED), **given: int
) -> Callable[[Serve], Serve]:
    return implements(schema, layouts=layouts, only_if=rounds_in_forward, given={"serve": serve, **given}, **_PRODUCTS)


@_multiplies("mm", aten.mm)
@_multiplies("bmm", aten.mm, rank=3)
@_multiplies("mv", aten.mv)
@_multiplies("hspmm", aten.hspmm, (COO,))
@_multiplies("addmm", aten.addmm)
@_multiplies("baddbmm.out", aten.addmm, (COMPRESSED,), rank=3)
@_multiplies("addmv.out", aten.addmv, (COMPRESSED,))
def multiply(*operands: Tensor, serve: Serve, out: Tensor | None = None, **options: Any) -> Served:
    if any(x.layout == torch.strided for x in operands[-2:]):
        return serve(*operands, **options) if out is None else serve(*operands, out=out, **options)
    # `torch.sparse.mm` comes as an `addmm` that ignores its addend.
    plain = out is None and options.get("alpha", 1) == 1 and (len(operands) == 2 or options.get("beta") == 0)
    return two_sparse(*operands[-2:]) if plain else None


def _coo(where: Tensor, values: Tensor, shape: torch.Size | tuple[int, ...], coalesced: bool = False) -> Tensor:
    return torch.sparse_coo_tensor(where, values, shape, is_coalesced=coalesced, check_invariants=False)


@implements("_sparse_sparse_matmul", layouts=(COO,), all_forms=False, planned=False, **_PRODUCTS)
def two_sparse(a: Tensor, b: Tensor) -> Served:
    """Every product of two entries is listed, and those of one result are added by `a`'s column."""
    if not (a.layout == b.layout and a.layout in (torch.sparse_coo, torch.sparse_csr) and a.dim() == b.dim() == 2):
        return None
    if a.dense_dim() or b.dense_dim() or a.dtype not in FLOATS:
        return None
    if (a.dtype, a.device, a.size(1)) != (b.dtype, b.device, b.size(0)):
        return None
    (rows, inner), left = stored_arrays(a.to_sparse_coo().coalesce())
    (starts, columns), right = stored_arrays(b.to_sparse_coo().coalesce())
    first, end = (torch.searchsorted(starts.contiguous(), inner.contiguous(), right=side) for side in (False, True))
    of_a = torch.repeat_interleave(counts := end - first)
    of_b = torch.arange(len(of_a), device=a.device) + (end - counts.cumsum(0))[of_a]
    products = left.to(accumulator(a.dtype))[of_a] * right[of_b]
    result = _coo(torch.stack([rows[of_a], columns[of_b]]), products, (a.size(0), b.size(1))).coalesce().to(a.dtype)
    return result if a.is_sparse else result.to_sparse_csr(), "by_column"


@implements("sparse_sampled_addmm", layouts=(COMPRESSED,), all_forms=False, planned=False, **_PRODUCTS)
def sampled(pattern: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Served:
    """It also gives the gradient of a product's sparse factor."""
    if not (pattern.layout == torch.sparse_csr and pattern.dtype in FLOATS and fits(a, pattern) and fits(b, pattern)):
        return None
    if not (a.dim() == b.dim() == 2 and a.size(1) == b.size(0) and pattern.shape == (a.size(0), b.size(1))):
        return None
    offsets, columns, values = stored_arrays(pattern)
    if len(columns):
        rows = owners(offsets.contiguous(), len(columns))
        values = scale_and_add(values, dots(a, rows, b.t().contiguous(), columns), beta, alpha)
    arrays = offsets.clone(), columns.clone(), values
    return torch.sparse_csr_tensor(*arrays, pattern.shape, check_invariants=False), "sampled"


@implements("_sparse_mm.reduce", composite=True, planned=False, **_PRODUCTS)
def reduced(matrix: Tensor, dense: Tensor, reduce: str) -> Served:
    """Only a CPU has this op. A mean is the sum over the count, which is how libraries take it on a GPU."""
    if matrix.layout != torch.sparse_csr or matrix.dim() != 2 or dense.dim() != 2 or matrix.size(1) != dense.size(0):
        return None
    counts = matrix.crow_indices().diff()
    if reduce in ("sum", "mean"):
        total = torch.sparse.mm(matrix, dense)
        return total if reduce == "sum" else total / counts.clamp(min=1)[:, None], None
    if (extreme := {"max": "amax", "min": "amin"}.get(reduce, reduce)) not in ("amax", "amin"):
        return None
    terms = dense.index_select(0, matrix.col_indices()) * matrix.values()[:, None]
    rows = torch.repeat_interleave(counts).long()[:, None].expand_as(terms)
    # No term ties with NaN, as one might with a zero, and so lose a share of the gradient.
    found = terms.new_full((len(counts), dense.size(1)), torch.nan)
    found = found.scatter_reduce(0, rows, terms, extreme, include_self=False)
    return found.masked_fill(counts[:, None] == 0, 0), None


def _places(x: Tensor) -> Tensor:
    """Each entry's position among the sparse dimensions, flattened."""
    where, _ = stored_arrays(x)
    flat = where.new_zeros(where.size(1))
    for size, along in zip(x.shape, where, strict=False):
        flat = flat * size + along
    return flat


@implements("_coalesce", only_if=rounds_in_forward, all_forms=False, **_SUMS)
def coalesce(x: Tensor) -> Served:
    where, values = stored_arrays(x)
    places, entry = _places(x).unique(return_inverse=True)
    sums = values.new_zeros(len(places), *values.shape[1:]).neg_().index_add_(0, entry, values)
    return _coo(where.new_empty(len(where), len(places)).index_copy_(1, entry, where), sums, x.shape, True), "chain"


def _rounds(a: Tensor, b: object, **_: object) -> bool:
    return isinstance(b, Tensor) and (rounds_in_forward(a) or rounds_in_forward(b))


@implements("add.Tensor", only_if=_rounds, **_SUMS)
def add(a: Tensor, b: Tensor, *, alpha: complex = 1, out: Tensor | None = None) -> Served:
    if not b.is_sparse or (a.shape, a.device) != (b.shape, b.device) or isinstance(alpha, complex):
        return None
    dtype = torch.promote_types(a.dtype, b.dtype)
    if out is not None and not (torch.can_cast(dtype, out.dtype) and (out.layout, out.device) == (a.layout, a.device)):
        return None
    where, values = stored_arrays(b.to(dtype))
    if a.layout == torch.strided:
        in_place = out is a and a.dtype == dtype and a.is_contiguous()
        total = a if in_place else a.new_empty(a.shape, dtype=dtype).copy_(a)
        rows = total.view(prod(a.shape[: len(where)]), *values.shape[1:])
        rows.index_add_(0, _places(b), values, alpha=alpha)
        return total if out is None or in_place else resized(out, a.shape).copy_(total), "chain"
    if not a.is_sparse or a.sparse_dim() != b.sparse_dim():
        return None
    before, earlier = stored_arrays(a.to(dtype))
    total = _coo(torch.cat([before, where], 1), torch.cat([earlier, values if alpha == 1 else values * alpha]), a.shape)
    # Without the second, a sum of many gradients would grow for ever.
    if (a.is_coalesced() and b.is_coalesced()) or len(earlier) + len(values) > prod(a.shape[: len(where)]):
        total = total.coalesce()
    if out is not None:
        total = out.sparse_resize_and_clear_(a.shape, len(where), b.dense_dim()).copy_(total)
    return total, "chain"


def _have_duplicates(a: Tensor, b: object, **_: object) -> bool:
    return isinstance(b, Tensor) and a.is_sparse and b.is_sparse and not (a.is_coalesced() and b.is_coalesced())


@implements("mul.Tensor", only_if=_have_duplicates, **_SUMS)
def mul(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Served:
    """PyTorch's kernel would add the duplicates itself."""
    return torch.mul(a.coalesce(), b.coalesce(), out=out), "coalesced"
