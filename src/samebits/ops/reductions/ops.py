"""Sums, means, variances and vector norms. Each takes ATen's arguments.

An empty input goes to PyTorch, since it adds nothing.
"""

from math import inf
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.refusing import in_backward, refuse
from samebits.ops._core.registry import Served, implements
from samebits.ops.reductions.reference.totals import Term
from samebits.ops.reductions.rows import BOTH, Dims, checked_dims, length, moments, total


def is_inexact(x: Tensor, *_: object, dtype: torch.dtype | None = None, out: Tensor | None = None) -> bool:
    kind = dtype or (x if out is None else out).dtype
    return kind.is_floating_point or kind.is_complex


def _needs_our_sum(x: Tensor, *args: object, **options: Any) -> bool:
    """A GPU's own sum repeats, which is enough for a gradient, and it reads long rows once where ours reads twice."""
    return is_inexact(x, *args, **options) and not (x.is_cuda and in_backward())


def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As PyTorch converts an input, but for a widening, which the kernels do as they read."""
    return x if x.dtype in FLOATS and dtype in FLOATS and _holds(dtype, x.dtype) else x.to(dtype)


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return wide == narrow or (wide.itemsize > narrow.itemsize and wide.is_complex == narrow.is_complex)


@implements("sum.dim_IntList", across="batches", devices=BOTH, only_if=_needs_our_sum)
@implements("nansum", across="batches", devices=BOTH, only_if=is_inexact, given={"term": "number"})
@implements("mean.dim", across="batches", devices=BOTH, only_if=is_inexact, given={"mean": True})
def add_up(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *,
    dtype: torch.dtype | None = None, term: Term = "value", mean: bool = False,
) -> Served:  # fmt: skip
    dims, dtype = checked_dims(x, dim), dtype or x.dtype
    if dims is None or not x.numel() or dtype.to_real() not in FLOATS:
        return None
    x, divisor = converted(x, dtype), length(x, dims) if mean else 1
    if not dtype.is_complex:
        return total(x, dims, keepdim, dtype, term, divisor), "fixed_point"
    if term == "number":
        refuse("nansum", "of complex numbers")
        return None
    return torch.view_as_complex(total(torch.view_as_real(x), dims, keepdim, divisor=divisor)), "fixed_point"


@implements("var.correction", across="batches", devices=BOTH)
@implements("std.correction", name="var", across="batches", devices=BOTH, given={"root": True})
@implements("var_mean.correction", name="var", across="batches", devices=BOTH, given={"with_mean": True})
@implements("std_mean.correction", name="var", across="batches", devices=BOTH, given={"root": True, "with_mean": True})
def variance(
    x: Tensor, dim: Dims = None, *,
    correction: float | None = None, keepdim: bool = False, root: bool = False, with_mean: bool = False,
) -> Served:  # fmt: skip
    dims = checked_dims(x, dim)
    if dims is None or not x.numel() or x.dtype.to_real() not in FLOATS:
        return None
    correction = 1 if correction is None else correction
    if length(x, dims) <= correction:
        return None  # PyTorch warns, and gives NaN or infinity.
    return spread_of(x, dims, correction, keepdim, root, with_mean)


def spread_of(
    x: Tensor, dims: list[int], correction: float, keepdim: bool = False, root: bool = False, with_mean: bool = False
) -> Served:
    if x.is_complex():
        parts, means = moments(torch.view_as_real(x), dims, keepdim, x.dtype.to_real(), correction)
        spread, mean = total(parts, [parts.dim() - 1], root=root), torch.view_as_complex(means)
    else:
        spread, mean = moments(x, dims, keepdim, x.dtype, correction, root)
    return (spread, mean) if with_mean else spread, "fixed_point"


@implements("linalg_vector_norm", name="vector_norm", across="batches", devices=BOTH)
@implements("norm.ScalarOpt_dim", name="vector_norm", across="batches", devices=BOTH)
@implements("norm.ScalarOpt_dim_dtype", name="vector_norm", across="batches", devices=BOTH)
@implements("linalg__powsum", name="vector_norm", across="batches", devices=BOTH, given={"root": False})
def vector_norm(
    x: Tensor, order: float | None = 2, dim: Dims = None, keepdim: bool = False, *,
    dtype: torch.dtype | None = None, root: bool = True,
) -> Served:  # fmt: skip
    dims, order, real = checked_dims(x, dim), 2 if order is None else order, (dtype or x.dtype).to_real()
    if dims is None or not x.numel() or real not in FLOATS or x.dtype.to_real() not in FLOATS:
        return None
    if (
        isinstance(order, complex)
        or not _holds(real, x.dtype.to_real())
        or (dtype and dtype.is_complex > x.is_complex())
    ):
        return None
    if x.is_complex():
        x = total(torch.view_as_real(x), [x.dim()], False, accumulator(real), "square", root=True)
    if order in (1, 2):
        term: Term = "square" if order == 2 else "magnitude"
        return total(x, dims, keepdim, real, term, root=root and order == 2), "fixed_point"
    if root and order in (inf, -inf):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dims, keepdim).to(real), "extreme"
    if root and order == 0:
        return total((x != 0).to(x.dtype), dims, keepdim, real), "fixed_point"
    powers = total(x.to(accumulator(real)).abs().pow(order), dims, keepdim, torch.float64)
    return (powers.pow(1 / order) if root else powers).to(real), "fixed_point"
