"""Singular values, eigenvalues, least squares and exponentials across hardware, against LAPACK in float64."""

import pytest
import torch
from torch import linalg
from torch.testing import assert_close

import samebits
from samebits.ops._core.draws import Draw
from tests.harness import DEVICES, assert_same_bits, overridden


def drawn(*shape):
    return Draw("spectra").between(-1, 1, *shape).double()


def hard_cases(rows, columns):
    """Of full rank, of rank 1, with equal values, zero, tiny and huge."""
    full = drawn(rows, columns)
    return torch.stack([full, full[:, :1] * full[:1], torch.eye(rows, columns), full * 0, full * 1e-200, full * 1e200])


def assert_near(found, expected, like):
    scale = like.abs().amax((1, 2)).clamp(min=1e-300).view(-1, *[1] * (found.dim() - 1))
    assert_close(found / scale, expected / scale, rtol=0, atol=1e-14)


def assert_orthogonal(q):
    assert_close(q.mT @ q, torch.eye(q.size(-1)).double().expand(len(q), -1, -1), rtol=0, atol=1e-14)


@pytest.mark.parametrize("shape", [(6, 3), (4, 5), (1, 1)])
def test_singular_vectors_are_whole_whatever_the_rank(shape):
    a, rank = hard_cases(*shape), min(shape)
    with overridden(across="hardware") as counted:
        u, values, vh = linalg.svd(a)
        assert_same_bits(linalg.svd(a[1]).U, u[1])
    assert counted["spectra"]
    assert_near(values, linalg.svdvals(a), a)
    assert_near(u[..., :rank] * values[:, None] @ vh[:, :rank], a, a)
    assert_orthogonal(u)
    assert_orthogonal(vh)


@pytest.mark.parametrize("triangle", "LU")
def test_eigenvectors_come_from_one_triangle(triangle):
    a = hard_cases(5, 5)
    with samebits.reproducible(across="hardware"):
        values, vectors = linalg.eigh(a, triangle)
        assert_same_bits(linalg.eigvalsh(a[1], triangle), values[1])
    expected, theirs = linalg.eigh(a, triangle)
    assert_near(values, expected, a)
    assert_near(vectors * values[:, None] @ vectors.mT, theirs * expected[:, None] @ theirs.mT, a)
    assert_orthogonal(vectors)


@pytest.mark.parametrize("device", DEVICES)
def test_what_is_built_on_them(device):
    def work(device="cpu"):
        a, b = hard_cases(5, 3)[:2].to(device), drawn(2, 5, 2).to(device)
        found = linalg.lstsq(a, b).solution, *linalg.lstsq(a[0], b[0, :, 0], driver="gels")[:2]
        found += linalg.matrix_exp(a[:, :3] * 9), *torch.geqrf(a[0].T), linalg.householder_product(*torch.geqrf(a[0]))
        return [x.cpu() for x in found]

    with samebits.reproducible(across="hardware"):
        found = work(device)
        for ours, on_cpu in zip(found, work(), strict=True):
            assert_same_bits(ours, on_cpu)
    assert_close(found, work(), rtol=1e-12, atol=1e-13)
