"""Samples of factorizations, solvers, Fourier transforms and distances."""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.calls import Axis, Call, forward
from samebits.ops._core.draws import Draw
from samebits.ops._core.samples import Sample, by_row, small


def _positive_definite(draw: Draw, *batch: int, size: int) -> Tensor:
    x = draw.between(-1, 1, *batch, size, size)
    return torch.add(x.tril(-1) + x.mT.triu(1), torch.eye(size, dtype=x.dtype, device=x.device), alpha=size)


def _factorize(draw: Draw, op: Any, size: int) -> Call:
    return forward(op, _positive_definite(draw, 6, size=size), rows=Axis((0,), 0), signed_zeros=False)


def _solve(draw: Draw, op: Any, size: int) -> Call:
    return forward(op, _positive_definite(draw, size=size), draw.between(-1, 1, size, 19), rows=Axis((None, 1), 1))


def _lower(a: Tensor, b: Tensor) -> Tensor:
    solution: Tensor = torch.linalg.solve_triangular(a, b, upper=False)
    return solution


def _fft(draw: Draw, op: Any, *shape: int) -> Call:
    return forward(op, draw.between(-1, 1, *shape), rows=Axis((0,), 0))


def _cdist(draw: Draw) -> Call:
    return forward(torch.cdist, draw.values(30, 40), draw.values(7, 40), rows=Axis((0,), 0))


BATCHES: dict[str, list[Sample]] = {
    "factorization": [
        small("alone: inverse", _factorize, torch.linalg.inv, 5),
        by_row("alone: inverse", _factorize, torch.linalg.inv, 37),
        by_row("alone: determinant", _factorize, torch.linalg.slogdet, 9),
        by_row("alone: singular values", _factorize, torch.linalg.svdvals, 9),
        by_row("alone: eigenvalues", _factorize, torch.linalg.eigvalsh, 9),
        by_row("alone: exponential", _factorize, torch.linalg.matrix_exp, 3),
    ],
    "solve": [
        small("substitution: general", _solve, torch.linalg.solve, 7),
        by_row("substitution: general", _solve, torch.linalg.solve, 37),
        by_row("substitution: triangular", _solve, _lower, 37),
        by_row("pseudo_inverse: least squares", _solve, lambda a, b: torch.linalg.lstsq(a[:, :9], b).solution, 37),
    ],
    "fft": [
        small("alone: real", _fft, torch.fft.rfft, 3, 50),
        by_row("alone: real", _fft, torch.fft.rfft, 9, 3, 400),
        by_row("alone: planes", _fft, torch.fft.fft2, 5, 12, 48),
    ],
    "cdist": [small("one_way: pairs", _cdist), by_row("one_way: pairs", _cdist)],
}
