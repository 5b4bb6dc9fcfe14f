"""Jacobi's methods, on batches of float64 matrices whose entries are at most 1 in size.

Each round rotates every row against one other, and a sweep of rounds has every pair meet. A pair that has converged is
left as it is, so no matrix depends on how many sweeps the others need.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from samebits.ops._core.elementary.terms import Term, sqrt, where
from samebits.ops._core.elementwise import apply

# Convergence is quadratic, and takes about 10.
_MOST_SWEEPS = 60
# Rotates the two matrices' rows, and says which pairs it has turned.
_Round = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def _angle(first: Term, second: Term, shared: Term, least: Term) -> tuple[Term, Term]:
    """The sine, and the tangent of half the angle, that make [[first, shared], [shared, second]] diagonal."""
    turns = abs(shared) > sqrt(abs(first * second)) * 2**-51 + least
    ratio = (second - first) / (shared * 2)
    tangent = where(turns, where(ratio < 0, -1, 1) / (abs(ratio) + sqrt(ratio * ratio + 1)), 0)
    secant = sqrt(tangent * tangent + 1)
    return tangent / secant, tangent / (secant + 1)


def _rotation(a: Term, b: Term, sine: Term, half: Term) -> tuple[Term, Term]:
    """Rutishauser's form, in which a small angle changes little."""
    return a - sine * (b + half * a), b + sine * (a - half * b)


def _rotated(rows: Tensor, angle: tuple[Tensor, ...]) -> Tensor:
    out = torch.empty_like(rows)
    apply(_rotation, *rows.chunk(2, 1), *(x[..., None] for x in angle), out=out.chunk(2, 1))
    return out


def _swept(x: Tensor, round: _Round, both_sides: bool) -> tuple[Tensor, Tensor]:
    """The rotated matrices, and the rotations' product. An odd number of rows gets one of zeros, which never turns."""
    count, odd = x.size(1), x.size(1) % 2
    x, half = functional.pad(x, (0, odd * both_sides, 0, odd)), (count + odd) // 2
    product = torch.eye(count + odd, count, dtype=x.dtype, device=x.device).repeat(len(x), 1, 1)
    # The first row stays, and the others move on along a circle.
    circle = [*range(1, half), *reversed(range(half, 2 * half))]
    source = {0: 0, **dict(zip(circle, circle[-1:] + circle[:-1], strict=True))}
    order = torch.tensor([source[at] for at in range(2 * half)], device=x.device)
    for _ in range(_MOST_SWEEPS):
        turns = []
        for _ in circle:
            x, product, turned = round(x, product)
            x, product = x.index_select(1, order), product.index_select(1, order)
            x = x.index_select(2, order) if both_sides else x
            turns.append(turned)
        if not torch.stack(turns).any():
            break
    # A rotation by 0 may change a zero's sign.
    return x[:, :count] + 0, product[:, :count] + 0


def _one_sided(x: Tensor, product: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    a, b = x.chunk(2, 1)
    angle = apply(_angle, *(x * x).sum(2).chunk(2, 1), (a * b).sum(2), 2**-200)
    return _rotated(x, angle), _rotated(product, angle), angle[0] != 0


def _two_sided(x: Tensor, product: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    half = x.size(1) // 2
    shared = (x.diagonal(half, 1, 2) + x.diagonal(-half, 1, 2)) * 0.5
    angle = apply(_angle, *x.diagonal(0, 1, 2).chunk(2, 1), shared, 2**-60)
    x, turned = _rotated(_rotated(x, angle).mT, angle).mT, angle[0] != 0
    for offset in (half, -half):
        x.diagonal(offset, 1, 2).masked_fill_(turned, 0)
    return x, _rotated(product, angle), turned


def singular(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The singular values in no order, and the left vectors as rows."""
    orthogonal, vectors = _swept(rows, _one_sided, both_sides=False)
    return (orthogonal * orthogonal).sum(2).sqrt(), vectors


def eigen(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues in no order, and the vectors as rows."""
    diagonal, vectors = _swept(symmetric, _two_sided, both_sides=True)
    return diagonal.diagonal(0, 1, 2), vectors
