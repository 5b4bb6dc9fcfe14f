"""Fits our ops to ATen's functional, in-place and `out=` schemas.

An adapter returns the result and the mechanism that made it. None, with nothing changed, leaves the call to PyTorch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend, reference
from samebits.ops._core.results import fits, resized, writable
from samebits.ops.indexing import lowering
from samebits.ops.indexing.lowering import Scatter
from samebits.ops.sparse import product as sparse_product
from samebits.ops.sparse.product import can_add, can_multiply
from samebits.ops.statistics import scans
from samebits.runtime.dispatch import shares_storage
from samebits.runtime.replay import Served, replayed

Adapter = Callable[..., Served]
Lower = Callable[..., Scatter | None]

_MANY_ROWS = 1 << 17
_FILLED = lowering.FLOATS | lowering.INTEGERS | {torch.bool}  # `index_fill_` has no float8 or wide unsigned kernel


def functional(lower: Lower) -> Adapter:
    def adapter(input: Tensor, *args: Any, **options: Any) -> Served:
        if (problem := lower(input, *args, **options)) is None:
            return None
        result = input.clone(memory_format=torch.contiguous_format)
        return result, problem.update(result)

    return adapter


def in_place(lower: Lower) -> Adapter:
    def adapter(input: Tensor, *args: Any, **options: Any) -> Served:
        if not writable(input, *args) or (problem := lower(input, *args, **options)) is None:
            return None
        return input, problem.update(input)

    return adapter


def into_out(lower: Lower) -> Adapter:
    def adapter(input: Tensor, *args: Any, out: Tensor, **options: Any) -> Served:
        if not (fits(out, input) and writable(out, *args)) or (problem := lower(input, *args, **options)) is None:
            return None
        # Staged in a copy: `out` may share memory with what is still to be read.
        result = input.clone(memory_format=torch.contiguous_format)
        mechanism = problem.update(result)
        return resized(out, input.shape).copy_(result), mechanism

    return adapter


def with_outputs(serve: Adapter) -> Adapter:
    """The form of an op that writes its results to its keyword arguments."""

    def adapter(*args: Any, **outputs: Tensor) -> Served:
        if (served := serve(*args)) is None:
            return None
        several = isinstance(served[0], tuple)
        written = tuple(map(_write, served[0] if several else (served[0],), outputs.values()))
        return written if several else written[0], served[1]

    return adapter


def _write(result: Tensor, out: Tensor) -> Tensor:
    if not fits(out, result):
        raise RuntimeError(
            f"Expected out tensor to have dtype {result.dtype} and device {result.device}, "
            f"but got {out.dtype} and {out.device} instead"
        )
    return resized(out, result.shape).copy_(result)


def cumprod_out(input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor) -> Served:
    return with_outputs(partial(scans.running, dtype=dtype or out.dtype, kind="product"))(input, dim, out=out)


def cumprod_(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Served:
    return cumprod_out(input, dim, dtype=dtype, out=input)


_scatter_by_indices = in_place(partial(lowering.index_put, in_kernel=True))
# Detectors index with new lengths at every step.
_replayed_scatter_by_indices = replayed(_scatter_by_indices, patience=4)


def _can_fill(input: Tensor, index: Tensor) -> bool:
    # `index_fill_` reads the index while it writes, so one that lies in the target would race.
    return input.dtype in _FILLED and input.numel() > 0 and writable(input) and not shares_storage(input, index)


def index_put_(input: Tensor, indices: list[Tensor | None], values: Tensor, *flags: bool) -> Served:
    given = [index for index in indices if index is not None]
    if len(given) == 1 and isinstance(values, Tensor) and values.is_cpu and values.numel() == 1 and not any(flags[:1]):
        (index,) = given
        if index.dtype == torch.bool:
            return None  # PyTorch makes this a masked fill, which needs no sync
        plain = (index.dtype, index.device, values.dtype, values.dim()) == (torch.int64, input.device, input.dtype, 0)
        if plain and indices[-1] is index and len(indices) <= input.dim() and _can_fill(input, index):
            # Writes that meet are equal.
            return input.index_fill_(len(indices) - 1, index.reshape(-1), values.item()), "fill"
    return (_replayed_scatter_by_indices if input.is_cuda else _scatter_by_indices)(input, indices, values, *flags)


def put_(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Served:
    # Under the flag PyTorch refuses this op before it looks at the arguments, so the errors must be ours.
    if source.numel() != index.numel():
        raise IndexError(f"put_(): source has {source.numel()} elements and index {index.numel()}; they must match")
    if not writable(input, index, source):
        raise RuntimeError("put_(): the tensor to write shares memory with itself or an argument; clone() it first")
    if (problem := lowering.put(input, index, source, accumulate)) is None:
        raise RuntimeError(
            f"put_() takes an int64 index and a source of the tensor's dtype ({input.dtype}), both on {input.device}; "
            f"got {index.dtype} on {index.device} and {source.dtype} on {source.device}"
        )
    return input, problem.update(input)


def segment_sum(op: Callable[..., Tensor | None]) -> Adapter:
    def adapter(*args: Any) -> Served:
        result = op(*args)
        return None if result is None else (result, "segment")

    return adapter


def index_select(input: Tensor, dim: int, index: Tensor) -> Served:
    """Only for speed, where many rows are picked: it wins back what the backward's sort costs."""
    if index.numel() < _MANY_ROWS or dim not in (0, -input.dim()) or index.dim() != 1 or input.dim() < 2:
        return None
    code = backend.backend_for(input)
    usable = input.dtype in lowering.FLOATS and index.dtype in lowering.INDEX_TYPES and index.device == input.device
    if code is reference or not (usable and input.numel() and input[0].is_contiguous()):
        return None
    return code.gather_rows(input.flatten(1), index).view(index.size(0), *input.shape[1:]), "rows"


def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Served:
    if index.numel() < _MANY_ROWS or index.shape[1:] != input.shape[1:] or any(index.stride()[1:]):
        return None
    return index_select(input, dim, index.as_strided(index.shape[:1], index.stride()[:1]))


def _deliver(result: Tensor, out: Tensor | None) -> Served:
    return result if out is None else resized(out, result.shape).copy_(result), "segment"


def mm(a: Tensor, b: Tensor, *, out: Tensor | None = None, rank: int = 2) -> Served:
    if not can_multiply(a, b, rank) or not (out is None or fits(out, a)):
        return None
    return _deliver(sparse_product.product(a, b, a.dtype), out)


def mv(matrix: Tensor, vector: Tensor) -> Served:
    served = mm(matrix, vector.unsqueeze(-1)) if vector.layout == torch.strided else None
    return served and (served[0].squeeze(1), served[1])


def hspmm(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Served:
    if not (a.is_sparse and can_multiply(a, b)):
        return None
    if out is not None and (out.layout, out.dtype, out.device) != (a.layout, a.dtype, a.device):
        return None
    result = sparse_product.filled_rows_product(a, b)
    return result if out is None else out.sparse_resize_and_clear_(result.shape, 1, 1).copy_(result), "segment"


def _multiply_add(addend: Tensor, a: Tensor, b: Tensor, beta: complex, alpha: complex, rank: int) -> Tensor | None:
    if not (can_multiply(a, b, rank) and can_add(addend, a, b, beta, alpha)):
        return None
    result = sparse_product.product(a, b, sparse_product.product_dtype(a.dtype, beta, alpha))
    return sparse_product.scale_and_add(addend, result, beta, alpha)


def addmm(
    addend: Tensor, a: Tensor, b: Tensor,
    *, beta: complex = 1, alpha: complex = 1, out: Tensor | None = None, rank: int = 2,
) -> Served:  # fmt: skip
    if beta != 0 and sparse_product.all_compressed(addend, a, b, addend if out is None else out):
        total = sparse_product.add_sparse_product(addend, a, b, beta, alpha)
        return total if out is None else out.resize_as_sparse_(total).copy_(total), "apart"
    result = _multiply_add(addend, a, b, beta, alpha, rank) if out is None or fits(out, a) else None
    return None if result is None else _deliver(result, out)


def addmm_(addend: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Served:
    if not (a.dim() == b.dim() == 2 and addend.shape == (a.size(0), b.size(1))):
        return None
    return addmm(addend, a, b, out=addend, **scales)


def addmv(
    addend: Tensor, matrix: Tensor, vector: Tensor, *, beta: complex = 1, alpha: complex = 1, out: Tensor
) -> Served:
    if not (addend.layout == vector.layout == torch.strided and fits(out, matrix)):
        return None
    result = _multiply_add(addend.unsqueeze(-1), matrix, vector.unsqueeze(-1), beta, alpha, 2)
    return None if result is None else _deliver(result.squeeze(1), out)
