"""The overrides of ATen's products with a sparse factor."""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.grouping import in_chains
from samebits.ops._core.registry import COMPRESSED, COO, Served, implements
from samebits.ops._core.results import fits, resized
from samebits.ops.sparse import product as sparse_product
from samebits.ops.sparse.product import can_add, can_multiply

_SPARSE = (COO, COMPRESSED)


def _deliver(result: Tensor, out: Tensor | None) -> Served:
    return result if out is None else resized(out, result.shape).copy_(result), _mechanism()


@implements("mm", name="sparse_mm", layouts=_SPARSE)
@implements("bmm", name="sparse_mm", layouts=_SPARSE, given={"rank": 3})
def mm(a: Tensor, b: Tensor, *, out: Tensor | None = None, rank: int = 2) -> Served:
    if not can_multiply(a, b, rank) or not (out is None or fits(out, a)):
        return None
    return _deliver(sparse_product.product(a, b, a.dtype), out)


@implements("mv", name="sparse_mm", layouts=_SPARSE)
def mv(matrix: Tensor, vector: Tensor) -> Served:
    served = mm(matrix, vector.unsqueeze(-1)) if vector.layout == torch.strided else None
    return served and (served[0].squeeze(1), served[1])


@implements("hspmm", name="sparse_mm", layouts=(COO,))
def hspmm(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Served:
    if not (a.is_sparse and can_multiply(a, b)):
        return None
    if out is not None and (out.layout, out.dtype, out.device) != (a.layout, a.dtype, a.device):
        return None
    result = sparse_product.filled_rows_product(a, b)
    return result if out is None else out.sparse_resize_and_clear_(result.shape, 1, 1).copy_(result), _mechanism()


def _multiply_add(addend: Tensor, a: Tensor, b: Tensor, beta: complex, alpha: complex, rank: int) -> Tensor | None:
    if not (can_multiply(a, b, rank) and can_add(addend, a, b, beta, alpha)):
        return None
    result = sparse_product.product(a, b, sparse_product.product_dtype(a.dtype, beta, alpha))
    return sparse_product.scale_and_add(addend, result, beta, alpha)


@implements("addmm", name="sparse_mm", layouts=_SPARSE)
@implements("baddbmm.out", name="sparse_mm", layouts=(COMPRESSED,), given={"rank": 3})
def addmm(
    addend: Tensor, a: Tensor, b: Tensor,
    *, beta: complex = 1, alpha: complex = 1, out: Tensor | None = None, rank: int = 2,
) -> Served:  # fmt: skip
    if beta != 0 and sparse_product.all_compressed(addend, a, b, addend if out is None else out):
        total = sparse_product.add_sparse_product(addend, a, b, beta, alpha)
        return total if out is None else out.resize_as_sparse_(total).copy_(total), "apart"
    result = _multiply_add(addend, a, b, beta, alpha, rank) if out is None or fits(out, a) else None
    return None if result is None else _deliver(result, out)


@implements("addmm_", name="sparse_mm", layouts=(COO,), all_forms=False)
def addmm_(addend: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Served:
    if not (a.dim() == b.dim() == 2 and addend.shape == (a.size(0), b.size(1))):
        return None
    return addmm(addend, a, b, out=addend, **scales)


@implements("addmv.out", name="sparse_mm", layouts=(COMPRESSED,))
def addmv(
    addend: Tensor, matrix: Tensor, vector: Tensor, *, beta: complex = 1, alpha: complex = 1, out: Tensor
) -> Served:
    if not (addend.layout == vector.layout == torch.strided and fits(out, matrix)):
        return None
    result = _multiply_add(addend.unsqueeze(-1), matrix, vector.unsqueeze(-1), beta, alpha, 2)
    return None if result is None else _deliver(result.squeeze(1), out)


def _mechanism() -> str:
    return "chain" if in_chains() else "segment"
