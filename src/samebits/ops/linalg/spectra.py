"""Singular values, symmetric eigenvalues, least squares and exponentials across hardware, found in float64.

A vector's sign is ours, and may not be LAPACK's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.registry import Served, implements
from samebits.ops.linalg import rotations
from samebits.ops.linalg.elimination import HARDWARE, rewritten
from samebits.ops.linalg.solving import holds_vectors

_SPECTRA: dict[str, Any] = {"name": "spectra", **HARDWARE}
# With a norm of at most 1, the next term of the exponential's series is below float64's rounding.
_TERMS = 18


def _in_order(method: Callable[[Tensor], tuple[Tensor, Tensor]], a: Tensor, descending: bool) -> tuple[Tensor, Tensor]:
    """The values, and the vectors as columns."""
    flat = a.reshape(-1, *a.shape[-2:])
    largest = flat.abs().amax((1, 2), keepdim=True)
    values, vectors = method(flat / largest.masked_fill(largest == 0, 1))
    values, order = (values * largest[:, 0]).sort(descending=descending)
    return values.view(a.shape[:-1]), vectors.take_along_dim(order[..., None], 1).view(a.shape).mT


def _svd(a: Tensor, full: bool) -> tuple[Tensor, Tensor, Tensor]:
    if a.size(-2) < a.size(-1):
        u, values, vh = _svd(a.mT, full)
        return vh.mT, values, u.mT
    values, v = _in_order(rotations.singular, torch.linalg.qr(a, mode="r").R.mT, descending=True)
    # Unlike a division by the values, this gives orthogonal columns whatever the rank.
    u, r = torch.linalg.qr((a[None] @ v[None])[0], mode="complete" if full else "reduced")
    u[..., : a.size(-1)] *= torch.where(r.diagonal(0, -2, -1) < 0, -1, 1)[..., None, :]
    return u, values, v.mT


@implements("_linalg_svd", **_SPECTRA)
def svd(a: Tensor, full: bool = False, vectors: bool = True, **options: Any) -> Served:
    return rewritten("_linalg_svd", lambda a: _svd(a, full), a, full, vectors, mechanism="rotations", **options)


@implements("_linalg_eigh", **_SPECTRA)
def eigh(a: Tensor, triangle: str = "L", vectors: bool = True) -> Served:
    def compute(a: Tensor) -> tuple[Tensor, Tensor]:
        lower = a if triangle.upper() == "L" else a.mT
        return _in_order(rotations.eigen, lower.tril() + lower.tril(-1).mT, descending=False)

    return rewritten("_linalg_eigh", compute, a, triangle, vectors, mechanism="rotations")


@implements("linalg_lstsq", all_forms=False, **_SPECTRA)
def least_squares(a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None) -> Served:
    """With no driver it finds the rank, as a CPU does. A GPU's only driver would take it to be full."""

    def compute(wide: Tensor, b: Tensor) -> tuple[Tensor, ...]:
        eps = torch.finfo(a.dtype).eps
        # To LAPACK a negative cutoff means the machine's precision.
        cutoff = eps * max(a.shape[-2:]) if rcond is None else eps if rcond < 0 else rcond
        u, values, vh = _svd(wide, full=False)
        kept = values > values[..., :1] * (0 if (driver or "").lower() == "gels" else cutoff)
        columns = b[..., None] if (vectors := holds_vectors(a, b)) else b
        solution = (vh.mT[None] @ (u.mT[None] @ columns / values[..., None]).where(kept[..., None], 0))[0]
        residuals = ((wide[None] @ solution)[0] - columns).square().sum(-2)
        return solution[..., 0] if vectors else solution, residuals, kept.sum(-1), values

    return rewritten("linalg_lstsq", compute, a, b, rcond, driver=driver, mechanism="rotations")


@implements("linalg_matrix_exp", **_SPECTRA)
def exponential(a: Tensor) -> Served:
    """Taylor's series of a halved matrix, squared as often as it was halved."""

    def compute(a: Tensor) -> list[Tensor]:
        flat = a.reshape(-1, *a.shape[-2:])
        norms = flat.abs().sum(1, keepdim=True).amax(2, keepdim=True)
        halvings = norms.log2().ceil().nan_to_num(0, 0, 0).clamp(min=0)
        small = flat * (-halvings).exp2()
        total = identity = torch.eye(a.size(-1), dtype=a.dtype, device=a.device).expand_as(flat)
        for term in range(_TERMS, 0, -1):
            total = identity + small @ total / term
        for done in range(int(halvings.max())):
            total = torch.where(halvings > done, total @ total, total)
        return [total.view(a.shape)]

    return rewritten("linalg_matrix_exp", compute, a, mechanism="series")
