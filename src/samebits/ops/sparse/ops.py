"""Sparse products by name, with PyTorch's signatures. They repeat inside the mode and outside it."""

from math import prod
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from samebits.errors import UnsupportedError
from samebits.ops._core.grouping import owners
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.results import deliver
from samebits.ops.indexing.ops import index_put, index_select
from samebits.ops.sparse import product as sparse_product
from samebits.ops.sparse.product import can_add, can_multiply
from samebits.runtime import usage
from samebits.runtime.inspection import BY_ROW, stored_arrays

_MOST_PRODUCTS = 1 << 24  # held at once while a sparse operand's gradient is taken


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, dense: Tensor, transposed: bool, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(matrix, dense)
        ctx.transposed = transposed
        usage.count("sparse_mm", "segment")
        return sparse_product.sparse_times_dense(matrix, transposed, dense, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        matrix, dense = ctx.saved_tensors
        to_matrix = to_dense = None
        if ctx.needs_input_grad[0]:
            left, right = (dense.conj(), grad) if ctx.transposed else (grad, dense.conj())
            to_matrix = _sampled(matrix.detach(), left, right)
        if ctx.needs_input_grad[1]:
            to_dense = _Product.apply(matrix, grad.conj(), not ctx.transposed, dense.dtype).conj()
        return to_matrix, to_dense, None, None


def _sampled(pattern: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T` at the entries of `pattern`, in its layout."""
    if pattern.layout == torch.sparse_coo:
        where = pattern.coalesce().indices()
        values = dots(left, where[0], right, where[1]).to(pattern.dtype)
        return torch.sparse_coo_tensor(where, values, pattern.shape, is_coalesced=True, check_invariants=False)
    offsets, plain, values = stored_arrays(pattern)
    outer = owners(offsets.contiguous(), plain.size(0)).long()
    rows, columns = (outer, plain.long()) if pattern.layout in BY_ROW else (plain.long(), outer)
    shape = values.shape
    if len(shape) == 3:
        rows = rows.view(-1, 1, 1) * shape[1] + torch.arange(shape[1], device=rows.device).view(-1, 1)
        columns = columns.view(-1, 1, 1) * shape[2] + torch.arange(shape[2], device=rows.device)
    values = dots(left, rows.expand(shape).flatten(), right, columns.expand(shape).flatten())
    return torch.sparse_compressed_tensor(
        offsets,
        plain,
        values.view(shape).to(pattern.dtype),
        pattern.shape,
        layout=pattern.layout,
        check_invariants=False,
    )


def dots(left: Tensor, rows: Tensor, right: Tensor, columns: Tensor) -> Tensor:
    """Each `left[row] . right[column]`, added by halving, since `sum` has another order on each device."""
    dtype, width = accumulator(left.dtype), left.size(1)
    step, parts = max(_MOST_PRODUCTS // max(width, 1), 1), []
    for row, column in zip(rows.split(step), columns.split(step), strict=True):
        x = index_select(left, 0, row).to(dtype) * index_select(right, 0, column).to(dtype)
        x = torch.nn.functional.pad(x, (0, (1 << max(width - 1, 0).bit_length()) - width))
        while x.size(1) > 1:
            x = torch.add(*x.chunk(2, 1))
        parts.append(x[:, 0])
    return torch.cat(parts)


def _multiply(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    if b.layout == torch.strided:
        return cast(Tensor, _Product.apply(a, b, False, dtype))
    return cast(Tensor, _Product.apply(b, a.t(), True, dtype)).t().contiguous()


def _multiply_add(addend: Tensor, a: Tensor, b: Tensor, beta: complex, alpha: complex) -> Tensor:
    result = _multiply(a, b, sparse_product.product_dtype(a.dtype, beta, alpha))
    return sparse_product.scale_and_add(addend, result, beta, alpha)


def _refuse(name: str, *operands: Tensor, **options: complex) -> NoReturn:
    getattr(torch, name)(*operands, **options)  # PyTorch's own error, if it has one
    found = ", ".join(f"{x.layout} {x.dtype} {list(x.shape)}" for x in operands)
    raise UnsupportedError(
        f"samebits.ops.{name} multiplies one sparse matrix by a dense operand of its dtype, and got {found}. "
        f"Call torch.{name} under samebits.reproducible() for other operands."
    )


def mm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.mm` with one sparse operand, whose gradient keeps its pattern as in `torch.sparse.mm`.

    A row's terms are added in the order in which they are stored, in chunks.
    """
    if not can_multiply(input, mat2):
        _refuse("mm", input, mat2)
    return deliver("mm", _multiply(input, mat2, input.dtype), out)


def mv(input: Tensor, vec: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.mv` with a sparse matrix. A row's terms are dealt to interleaved accumulators, then added in pairs."""
    if not (vec.layout == torch.strided and can_multiply(input, vec.unsqueeze(-1))):
        _refuse("mv", input, vec)
    return deliver("mv", _multiply(input, vec.unsqueeze(1), input.dtype).squeeze(1), out)


def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: complex = 1, alpha: complex = 1, out: Tensor | None = None
) -> Tensor:
    """`torch.addmm` with one sparse factor, in the order of `mm`."""
    if not (can_multiply(mat1, mat2) and can_add(input, mat1, mat2, beta, alpha)):
        _refuse("addmm", input, mat1, mat2, beta=beta, alpha=alpha)
    return deliver("addmm", _multiply_add(input, mat1, mat2, beta, alpha), out)


def addmv(
    input: Tensor, mat: Tensor, vec: Tensor, *, beta: complex = 1, alpha: complex = 1, out: Tensor | None = None
) -> Tensor:
    """`torch.addmv` with a sparse matrix, in the order of `mv`."""
    dense = input.layout == vec.layout == torch.strided
    addend, column = (input.unsqueeze(-1), vec.unsqueeze(-1)) if dense else (input, vec)
    if not (dense and can_multiply(mat, column) and can_add(addend, mat, column, beta, alpha)):
        _refuse("addmv", input, mat, vec, beta=beta, alpha=alpha)
    return deliver("addmv", _multiply_add(addend, mat, column, beta, alpha).squeeze(1), out)


class _ToDense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sparse: Tensor) -> Tensor:
        ctx.save_for_backward(sparse)
        where, values = stored_arrays(sparse)
        dense = values.new_zeros(sparse.shape)
        if not len(where):
            return index_put(dense.unsqueeze(0), [where.new_zeros(len(values))], values, True)[0]
        # A negative index would wrap, so send it out of range.
        return index_put(dense, where.masked_fill(where < 0, prod(sparse.shape)).unbind(), values, True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.sparse_mask(ctx.saved_tensors[0].coalesce())


def to_dense(input: Tensor) -> Tensor:
    """`Tensor.to_dense`. The duplicates of an uncoalesced COO tensor are added in the order of `index_add`."""
    if input.layout != torch.sparse_coo or input.is_coalesced():
        return input.to_dense()
    return cast(Tensor, _ToDense.apply(input))
