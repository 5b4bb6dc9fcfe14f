"""Samples of factorizations, solvers, Fourier transforms and distances."""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.calls import Axis, Call, backward, forward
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


def _with_gradients(draw: Draw, op: Any, *args: Tensor) -> Call:
    return backward(op, *args, leaves=len(args), upstream=draw.upstream(), with_result=True, signed_zeros=False)


def _of_matrices(draw: Draw, op: Any, *others: tuple[int, ...]) -> Call:
    square = _positive_definite(draw, 2, size=5).float().to(draw.values(1).dtype)
    return _with_gradients(draw, op, square, *(draw.between(-1, 1, *shape) for shape in others))


def _of_rows(draw: Draw, op: Any, *shapes: tuple[int, ...]) -> Call:
    return _with_gradients(draw, op, *(draw.between(-1, 1, *shape) for shape in shapes))


def _spectrum(x: Tensor) -> Tensor:
    return torch.view_as_real(torch.fft.rfft(x, norm="ortho"))


def _filtered(x: Tensor) -> Tensor:
    signal: Tensor = torch.fft.irfft2(torch.fft.rfft2(x)[..., :3], x.shape[-2:])
    return signal


def _qr(draw: Draw) -> Call:
    return forward(lambda x: tuple(torch.linalg.qr(x)), draw.between(-1, 1, 7, 3), signed_zeros=False)


HARDWARE: dict[str, list[Sample]] = {
    "factorization": [
        small("elimination: Cholesky", _of_matrices, torch.linalg.cholesky),
        small("elimination: inverse", _of_matrices, lambda a: torch.linalg.inv(a.flip(-1))),
        small("elimination: determinant", _of_matrices, lambda a: torch.linalg.slogdet(a.flip(-1)).logabsdet),
    ],
    "solve": [
        small("elimination: general", _of_matrices, lambda a, b: torch.linalg.solve(a.flip(-2), b), (5, 3)),
        by_row("elimination: triangular", _solve, _lower, 9),
    ],
    "linalg_qr": [small("householder: tall", _qr)],
    "spectra": [
        small("rotations: pseudo-inverse", _of_rows, torch.linalg.pinv, (3, 2)),
        small("rotations: eigenvalues", _factorize, torch.linalg.eigvalsh, 3),
        by_row("rotations: singular values", _factorize, torch.linalg.svdvals, 2),
    ],
    "fft": [
        small("products: real", _of_rows, _spectrum, (3, 400)),
        small("products: planes", _of_rows, _filtered, (2, 7, 37)),
        by_row("products: real", _fft, torch.fft.rfft, 9, 3, 400),
    ],
    "distances": [
        small("differences: pairs", _of_rows, torch.cdist, (30, 9), (7, 9)),
        small("differences: among rows", _of_rows, lambda x: torch.pdist(x, 1), (6, 9)),
        by_row("differences: pairs", _cdist),
    ],
    "cross": [small("products: rows", _of_rows, torch.linalg.cross, (9, 3), (1, 3))],
}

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
