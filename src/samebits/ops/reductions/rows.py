"""Views a tensor as rows to reduce, and reduces them."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops.reductions.reference import totals
from samebits.ops.reductions.reference.totals import Finish, Term

Dims = Sequence[int] | None
BOTH = "CUDA", "CPU"
HARDWARE: dict[str, Any] = {"across": "hardware", "devices": BOTH}


def is_filled(x: Tensor, *_: object, **__: object) -> bool:
    """For `only_if`. Of an empty input, PyTorch makes constants."""
    return x.numel() > 0


def checked_dims(x: Tensor, dims: Dims) -> list[int] | None:
    """Counted from the front, and all of them if none is given. None if PyTorch would refuse them."""
    rank = max(x.dim(), 1)
    if not dims:
        return list(range(x.dim()))
    if any(not -rank <= dim < rank for dim in dims) or len({dim % rank for dim in dims}) < len(dims):
        return None
    return [dim % rank for dim in dims] if x.dim() else []


def length(x: Tensor, dims: Sequence[int]) -> int:
    return prod(x.size(dim) for dim in dims)


def reduced_shape(x: Tensor, dims: Sequence[int], keepdim: bool) -> list[int]:
    return [1 if dim in dims else size for dim, size in enumerate(x.shape) if keepdim or dim not in dims]


def as_rows(x: Tensor, dims: Sequence[int]) -> Tensor:
    """[outer, inner, terms], with the rows in order and their terms in any. A view, where three strides can say it."""
    others, dims = [dim for dim in range(x.dim()) if dim not in dims], sorted(dims, key=x.stride, reverse=True)
    kept, reduced = _merged(x, others), _merged(x, dims)
    if len(kept) > 2 or len(reduced) > 1:
        return x.permute(*others, *dims).contiguous().view(1, length(x, others), length(x, dims))
    sizes, strides = zip(*([(1, 0), (1, 0), *kept][-2:] + (reduced or [(1, 1)])), strict=True)
    return x.as_strided(sizes, strides)


def around(x: Tensor, dim: int) -> Tensor:
    """A contiguous tensor as [outer, inner, terms], with the terms in order."""
    outer, terms, inner = prod(x.shape[:dim]), x.size(dim) if x.dim() else 1, prod(x.shape[dim + 1 :])
    if inner == 1:
        return x.as_strided((1, outer, terms), (0, terms, 1))
    return x.as_strided((outer, inner, terms), (terms * inner, 1, inner))


def _merged(x: Tensor, dims: Sequence[int]) -> list[tuple[int, int]]:
    """Sizes and strides, with neighbours joined where one stride serves both."""
    found: list[tuple[int, int]] = []
    for dim in dims:
        size, stride = x.size(dim), x.stride(dim)
        if size != 1:
            if found and found[-1][1] == size * stride:
                size = size * found.pop()[0]
            found.append((size, stride))
    return found


def total(
    x: Tensor, dims: Sequence[int], keepdim: bool = False, dtype: torch.dtype | None = None,
    term: Term = "value", divisor: int = 1, root: bool = False,
) -> Tensor:  # fmt: skip
    """See `reference.totals.reduce`. `x` is real and not empty."""
    out = x.new_empty(reduced_shape(x, dims, keepdim), dtype=dtype or x.dtype)
    backend.pick(totals.reduce, x)(out, None, as_rows(x, dims), term, Finish(divisor, 0, root))
    return out


def moments(
    x: Tensor, dims: Sequence[int], keepdim: bool, dtype: torch.dtype, correction: float = 0, root: bool = False
) -> tuple[Tensor, Tensor]:
    """The variance, or the standard deviation, and the mean."""
    finish, reduce = Finish(length(x, dims), correction, root), backend.pick(totals.reduce, x)
    spread = x.new_empty(reduced_shape(x, dims, keepdim), dtype=dtype)
    if x.dtype == torch.float64:
        mean = total(x, dims, True, divisor=finish.divisor)
        reduce(spread, None, as_rows(x - mean, dims), "square", finish)
        return spread, mean.view(spread.shape)
    reduce(spread, mean := torch.empty_like(spread), as_rows(x, dims), "deviation", finish)
    return spread, mean
