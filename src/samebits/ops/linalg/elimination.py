"""Cholesky and LU factors, and what follows from them, across hardware. They are found in float64 and rounded once.

PyTorch's own call comes first, for its checks, shapes and strides. Every result is then written anew.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.native import native
from samebits.ops._core.registry import Served, implements
from samebits.ops.linalg.solving import by_factors, holds_vectors, substituted

aten = torch.ops.aten
HARDWARE: dict[str, Any] = {"across": "hardware", "devices": ("CUDA", "CPU"), "planned": False}
_FACTORS: dict[str, Any] = {"name": "factorization", **HARDWARE}
_SOLVE: dict[str, Any] = {"name": "solve", **HARDWARE}
_REALS = (torch.float32, torch.float64)


def rewritten(
    op: str, compute: Callable[..., Sequence[Tensor]], *args: Any, mechanism: str = "elimination", **options: Any
) -> Served:
    """`compute` gets the tensors among the arguments, with floats in float64. It may find more than was asked for."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    if tensors[0].dtype not in _REALS:
        return None
    checks = options.pop("check_errors", False)
    whole = native(getattr(aten, op), *args, **options)
    results = whole if isinstance(whole, tuple) else (whole,)
    if all(x.numel() for x in tensors):
        found = compute(*(x.double() if x.is_floating_point() else x for x in tensors))
        for result, ours in zip(results, found, strict=True):
            if result.numel():
                result.copy_(ours)
    if checks:
        aten._linalg_check_errors(
            results[-1], f"torch.linalg.{op.removeprefix('linalg_')}", is_matrix=args[0].dim() == 2
        )
    return whole, mechanism


def _first(faults: Tensor) -> Tensor:
    """LAPACK's `info`: the place of the first, from 1, or 0."""
    return (faults.byte().argmax(-1) + 1) * faults.any(-1)


def _cholesky(a: Tensor) -> tuple[Tensor, Tensor]:
    lower, pivots = a.clone(memory_format=torch.contiguous_format), []
    for at in range(a.size(-1)):
        pivots.append(lower[..., at, at].clone())
        lower[..., at, at] = root = pivots[-1].sqrt()
        column = lower[..., at + 1 :, at].div_(root[..., None])
        lower[..., at + 1 :, at + 1 :].sub_(column[..., None] * column[..., None, :])
    return lower.tril(), _first(~(torch.stack(pivots, -1) > 0))


def _lu(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With the earliest of the largest entries as each pivot."""
    lu, pivots = a.clone(memory_format=torch.contiguous_format), []
    for at in range(min(a.shape[-2:])):
        pivots.append(lu[..., at:, at].abs().argmax(-1) + at)
        places = pivots[-1][..., None, None].expand(*a.shape[:-2], 1, a.size(-1))
        row = lu.gather(-2, places)
        lu.scatter_(-2, places, lu[..., at, None, :].clone())
        lu[..., at, None, :] = row
        pivot = row[..., at, None]
        column = lu[..., at + 1 :, at, None].div_(pivot.masked_fill(pivot == 0, 1))
        lu[..., at + 1 :, at + 1 :].sub_(column * row[..., at + 1 :])
    return lu, (torch.stack(pivots, -1) + 1).int(), _first(lu.diagonal(0, -2, -1) == 0)


def _identity(a: Tensor) -> Tensor:
    return torch.eye(a.size(-1), dtype=a.dtype, device=a.device)


@implements("linalg_cholesky_ex", **_FACTORS)
def cholesky(a: Tensor, *, upper: bool = False, **options: Any) -> Served:
    def compute(a: Tensor) -> tuple[Tensor, Tensor]:
        lower, info = _cholesky(a.mT if upper else a)
        return lower.mT if upper else lower, info

    return rewritten("linalg_cholesky_ex", compute, a, upper=upper, **options)


@implements("cholesky_inverse", **_FACTORS)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Served:
    return rewritten("cholesky_inverse", lambda x: [torch.cholesky_solve(_identity(x), x, upper)], factor, upper)


@implements("linalg_lu_factor_ex", **_FACTORS)
def lu_factor(a: Tensor, *, pivot: bool = True, **options: Any) -> Served:
    return rewritten("linalg_lu_factor_ex", _lu, a, **options) if pivot else None


@implements("linalg_lu", **_FACTORS)
def lu(a: Tensor, *, pivot: bool = True) -> Served:
    return rewritten("linalg_lu", lambda a: torch.lu_unpack(*_lu(a)[:2]), a) if pivot else None


@implements("linalg_inv_ex", **_FACTORS)
def inverse(a: Tensor, **options: Any) -> Served:
    def compute(a: Tensor) -> tuple[Tensor, Tensor]:
        lu, pivots, info = _lu(a)
        return by_factors(lu, pivots, _identity(a), False), info

    return rewritten("linalg_inv_ex", compute, a, **options)


@implements("_linalg_det", given={"op": "_linalg_det"}, **_FACTORS)
@implements("_linalg_slogdet", given={"op": "_linalg_slogdet"}, **_FACTORS)
def determinant(a: Tensor, *, op: str) -> Served:
    def compute(wide: Tensor) -> tuple[Tensor, ...]:
        # PyTorch's derivative expects the factors of a contiguous matrix's transpose.
        lu, pivots, _ = _lu(wide.mT if a.is_contiguous() else wide)
        swaps = (pivots != torch.arange(1, a.size(-1) + 1, device=a.device)).sum(-1)
        diagonal, sign = lu.diagonal(0, -2, -1), 1 - swaps % 2 * 2
        if op == "_linalg_det":
            return diagonal.prod(-1) * sign, lu, pivots
        return diagonal.sign().prod(-1) * sign + 0, diagonal.abs().log().sum(-1), lu, pivots

    return rewritten(op, compute, a)


def _is_strided(a: Tensor) -> bool:
    return not a.is_contiguous()


@implements("linalg_det", composite=True, only_if=_is_strided, given={"op": "linalg_det"}, **_FACTORS)
@implements("linalg_slogdet", composite=True, only_if=_is_strided, given={"op": "linalg_slogdet"}, **_FACTORS)
def determinant_in_one_layout(a: Tensor, *, op: str) -> Served:
    return getattr(aten, op)(a.contiguous()), None


@implements("linalg_solve_triangular", **_SOLVE)
def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Served:
    def compute(a: Tensor, b: Tensor) -> list[Tensor]:
        return [
            substituted(a, b, upper, unitriangular) if left else substituted(a.mT, b.mT, not upper, unitriangular).mT
        ]

    return rewritten("linalg_solve_triangular", compute, a, b, upper=upper, left=left, unitriangular=unitriangular)


@implements("triangular_solve", **_SOLVE)
def triangular_solve(b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False) -> Served:
    def compute(b: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        return substituted(a.mT if transpose else a, b, upper != transpose, unit), a

    return rewritten("triangular_solve", compute, b, a, upper, transpose, unit)


@implements("cholesky_solve", composite=True, **_SOLVE)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Served:
    """Above autograd, since torch 2.16 changed the derivative. The triangle that is never read gets no gradient."""
    if b.dtype not in _REALS or b.dtype != factor.dtype or min(b.dim(), factor.dim()) < 2:
        return None
    lower = (factor.mT if upper else factor).double()
    halfway = torch.linalg.solve_triangular(lower, b.double(), upper=False)
    return torch.linalg.solve_triangular(lower.mT, halfway, upper=True).to(b.dtype), "elimination"


@implements("linalg_lu_solve", **_SOLVE)
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False) -> Served:
    def compute(lu: Tensor, pivots: Tensor, b: Tensor) -> list[Tensor]:
        return [by_factors(lu, pivots, b, adjoint) if left else by_factors(lu, pivots, b.mT, not adjoint).mT]

    return rewritten("linalg_lu_solve", compute, lu, pivots, b, left=left, adjoint=adjoint)


@implements("_linalg_solve_ex", composite=True, **_SOLVE)
def solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Served:
    """Above autograd, since the factors that PyTorch's derivative expects depend on the release and on strides."""
    vectors = holds_vectors(a, b)
    if a.dtype not in _REALS or a.dtype != b.dtype or a.dim() < 2 or a.size(-1) != a.size(-2) or (vectors and not left):
        return None
    lu, pivots, info = torch.linalg.lu_factor_ex(a.double())
    if check_errors:
        aten._linalg_check_errors(info, "torch.linalg.solve_ex", is_matrix=a.dim() == 2)
    solution = torch.linalg.lu_solve(lu, pivots, (b[..., None] if vectors else b).double(), left=left).to(a.dtype)
    return (solution[..., 0] if vectors else solution, lu.detach().to(a.dtype), pivots, info), "elimination"
