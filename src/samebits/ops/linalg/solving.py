"""Linear systems by substitution in elementwise ops, so that no right-hand side depends on those beside it.

Each override first makes PyTorch's own call, for its checks, strides and other results, and then rewrites the solution.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.native import native
from samebits.ops._core.refusing import refuse
from samebits.ops._core.registry import Served, implements
from samebits.ops.linalg.alone import FORWARD

aten = torch.ops.aten


def substituted(a: Tensor, b: Tensor, upper: bool, unit: bool = False) -> Tensor:
    batch, size = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.size(-1)
    x = b.expand(*batch, *b.shape[-2:]).clone(memory_format=torch.contiguous_format)
    for row in reversed(range(size)) if upper else range(size):
        solved, rest = x[..., row, None, :], slice(row) if upper else slice(row + 1, size)
        if not unit:
            solved.div_(a[..., row, row, None, None])
        x[..., rest, :].sub_(a[..., rest, row, None] * solved)
    return x


def by_factors(lu: Tensor, pivots: Tensor, b: Tensor, transposed: bool) -> Tensor:
    def permuted(x: Tensor, order: Tensor) -> Tensor:
        x, order = torch.broadcast_tensors(x, order[..., None])
        return x.gather(-2, order)

    permutation = torch.lu_unpack(lu, pivots, unpack_data=False)[0]
    if transposed:
        x = substituted(lu.mT, substituted(lu.mT, b, upper=False), upper=True, unit=True)
        return permuted(x, permutation.argmax(-1))
    return substituted(lu, substituted(lu, permuted(b, permutation.argmax(-2)), upper=False, unit=True), upper=True)


def holds_vectors(a: Tensor, b: Tensor) -> bool:
    """PyTorch's rule for a right-hand side."""
    return b.dim() == 1 or b.shape == a.shape[:-1]


def _rewritten(op: str, solve: Callable[[], Tensor], *args: Any, **options: Any) -> Served:
    if args[0].is_complex():
        refuse(f"aten.{op}", f"in {args[0].dtype}")
        return None
    whole = native(getattr(aten, op), *args, **options)
    solution = whole[0] if isinstance(whole, tuple) else whole
    if solution.numel():
        solution.copy_(solve())
    return whole, "substitution"


@implements("linalg_solve_triangular", name="solve", **FORWARD)
def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Served:
    def solve() -> Tensor:
        return substituted(a, b, upper, unitriangular) if left else substituted(a.mT, b.mT, not upper, unitriangular).mT

    return _rewritten("linalg_solve_triangular", solve, a, b, upper=upper, left=left, unitriangular=unitriangular)


@implements("triangular_solve", name="solve", **FORWARD)
def triangular_solve(b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False) -> Served:
    def solve() -> Tensor:
        return substituted(a.mT if transpose else a, b, upper != transpose, unit)

    return _rewritten("triangular_solve", solve, b, a, upper, transpose, unit)


@implements("_cholesky_solve_helper", name="solve", **FORWARD)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Served:
    def solve() -> Tensor:
        lower = factor.mT if upper else factor
        return substituted(lower.mT, substituted(lower, b, upper=False), upper=True)

    return _rewritten("_cholesky_solve_helper", solve, b, factor, upper)


@implements("linalg_lu_solve", name="solve", **FORWARD)
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False) -> Served:
    def solve() -> Tensor:
        return by_factors(lu, pivots, b, adjoint) if left else by_factors(lu, pivots, b.mT, not adjoint).mT

    return _rewritten("linalg_lu_solve", solve, lu, pivots, b, left=left, adjoint=adjoint)


@implements("_linalg_solve_ex", name="solve", **FORWARD)
def solve_general(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Served:
    def solve() -> Tensor:
        lu, pivots, _ = torch.linalg.lu_factor_ex(a)
        if holds_vectors(a, b):
            return by_factors(lu, pivots, b[..., None], not left)[..., 0]
        return by_factors(lu, pivots, b, False) if left else by_factors(lu, pivots, b.mT, True).mT

    return _rewritten("_linalg_solve_ex", solve, a, b, left=left, check_errors=check_errors)


@implements("linalg_lstsq", name="solve", all_forms=False, **FORWARD)
def least_squares(a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None) -> Served:
    """By the pseudo-inverse, which serves every right-hand side alike."""
    whole = solution, residuals, _, singular_values = native(aten.linalg_lstsq, a, b, rcond, driver=driver)
    if a.numel() and b.numel():
        columns = b[..., None] if holds_vectors(a, b) else b
        # The GPU's only driver, which takes the rank to be full.
        full_rank = a.is_cuda or (driver or "").lower() == "gels"
        # To LAPACK a negative cutoff means the machine's precision.
        cutoff = 0.0 if full_rank else torch.finfo(a.dtype).eps if rcond is not None and rcond < 0 else rcond
        solved = torch.linalg.pinv(a, rtol=cutoff) @ columns
        solution.copy_(solved.view(solution.shape))
        if residuals.numel():
            residuals.copy_((a @ solved - columns).square().sum(-2).view(residuals.shape))
        if singular_values.numel():
            singular_values.copy_(torch.linalg.svdvals(a))
    return whole, "pseudo_inverse"
