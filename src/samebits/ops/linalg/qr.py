"""A QR factorization on portable ops, which `nn.init.orthogonal_` needs. Householder's, with LAPACK's signs."""

import torch
from torch import Tensor

from samebits.ops._core.native import native
from samebits.ops._core.registry import Served, implements
from samebits.ops.linalg.elimination import HARDWARE, rewritten

# Columns whose reflections are applied to the rest as one product.
_PANEL = 32


@implements("linalg_qr", **HARDWARE)
def linalg_qr(matrix: Tensor, mode: str = "reduced") -> Served:
    if matrix.dtype not in (torch.float32, torch.float64) or matrix.dim() < 2 or not matrix.numel():
        return None
    if mode not in ("reduced", "complete", "r"):
        return None
    *batch, height, width = matrix.shape
    rank = min(height, width)
    kept = height if mode == "complete" else rank
    # Transposed throughout, so that a column is contiguous, as it is in PyTorch's results.
    r = matrix.detach().reshape(-1, height, width).mT.clone(memory_format=torch.contiguous_format)
    panels = []
    for start in range(0, rank, _PANEL):
        end = min(start + _PANEL, rank)
        vectors, mixed = _reflections(r[:, start:end, start:])
        rest = r[:, end:, start:]
        rest -= (rest @ mixed.mT) @ vectors
        panels.append((start, vectors, mixed))
    upper = r[..., :kept].tril().view(*batch, width, kept).mT
    if mode == "r":
        return (matrix.new_empty(0), upper), "householder"
    q = torch.eye(kept, height, dtype=r.dtype, device=r.device).repeat(len(r), 1, 1)
    for start, vectors, mixed in reversed(panels):
        rest = q[:, start:, start:]
        rest -= (rest @ vectors.mT) @ mixed
    return (q.view(*batch, kept, height).mT, upper), "householder"


@implements("geqrf", name="linalg_qr", **HARDWARE)
def geqrf(matrix: Tensor) -> Served:
    """R with the reflections' vectors below it, and their factors."""

    def compute(a: Tensor) -> tuple[Tensor, Tensor]:
        r, rank = a.reshape(-1, *a.shape[-2:]).mT.clone(memory_format=torch.contiguous_format), min(a.shape[-2:])
        vectors, mixed = _reflections(r[:, :rank])
        r[:, rank:] -= (r[:, rank:] @ mixed.mT) @ vectors
        r[:, :rank] = r[:, :rank].tril() + (tails := vectors.triu(1))
        factors = (2 / vectors.square().sum(2)).where(tails.any(2), 0)
        return r.mT.reshape(a.shape), factors.view(*a.shape[:-2], rank)

    return rewritten("geqrf", compute, matrix, mechanism="householder")


@implements("linalg_householder_product", name="linalg_qr", **HARDWARE)
def householder_product(reflections: Tensor, factors: Tensor) -> Served:
    def compute(a: Tensor, factors: Tensor) -> list[Tensor]:
        q = torch.eye(*a.shape[-2:], dtype=a.dtype, device=a.device).expand_as(a)
        vectors = a.tril(-1) + q
        for at in reversed(range(factors.size(-1))):
            vector = vectors[..., at, None]
            q = q - (vector * factors[..., at, None, None]) * (vector * q).sum(-2, keepdim=True)
        return [q]

    return rewritten("linalg_householder_product", compute, reflections, factors, mechanism="householder")


def _reflections(columns: Tensor) -> tuple[Tensor, Tensor]:
    """Makes the columns triangular. The product of the reflections is I - mixed.mT @ vectors."""
    vectors, mixed = columns.new_zeros(columns.shape), columns.new_zeros(columns.shape)
    for at in range(columns.size(1)):
        column, vector = columns[:, at : at + 1, at:], vectors[:, at : at + 1]
        head, tail = column[..., :1], column[..., 1:]
        done = (tail == 0).all(-1, keepdim=True)
        # The squares must neither overflow nor vanish.
        scale = native(torch.amax, column.abs(), -1, keepdim=True)
        length = torch.linalg.vector_norm(column / scale, dim=-1, keepdim=True) * scale
        diagonal = torch.where(done, head, torch.where(head < 0, length, -length))
        vector[..., at] = 1
        vector[..., at + 1 :] = torch.where(done, 0, tail / (head - diagonal))
        weighted = vector * torch.where(done, 0, (diagonal - head) / diagonal)
        head.copy_(diagonal)
        rest = columns[:, at + 1 :]
        rest -= (rest * vector).sum(-1, keepdim=True) * weighted
        overlaps = (vectors[:, :at] * weighted).sum(-1, keepdim=True)
        mixed[:, at : at + 1] = weighted - overlaps.mT @ mixed[:, :at]
    return vectors, mixed
