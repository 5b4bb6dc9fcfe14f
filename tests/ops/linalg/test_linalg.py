"""Every form of each call has PyTorch's values, strides, gradients and errors."""

from functools import partial
from itertools import product

import pytest
import torch
from torch import fft, linalg
from torch.utils._pytree import tree_leaves

import samebits
from samebits.errors import UnsupportedError
from samebits.ops._core.draws import F64, Draw
from tests.harness import DEVICES, counting

FLAGS = list(product([False, True], repeat=3))


def square(a):
    return a @ a.mT + torch.eye(4, device=a.device)


def fits(b, left):
    return b if left else b.mT


CALLS = {
    "det": lambda a, b: (linalg.det(a), linalg.det(a.mT), linalg.slogdet(a[0, 0].mT)),
    "factors": lambda a, b: (linalg.inv(a.mT), linalg.qr(a), linalg.qr(a.detach(), "r"), linalg.lu(a)),
    "values": lambda a, b: (linalg.svdvals(a), linalg.eigvalsh(square(a)), linalg.eigvals(a.detach()).abs().amax(-1)),
    "more factors": lambda a, b: (linalg.pinv(b), linalg.matrix_exp(a), linalg.householder_product(a, a[..., 0])),
    "no matrices": lambda a, b: (linalg.inv(a[:0]), linalg.solve(a, b[..., :0]), a.sum()),
    "solve": lambda a, b: [linalg.solve(a, fits(b, left), left=left) for left in (False, True)],
    "vectors": lambda a, b: (linalg.solve(a, a[..., 0] + 1), linalg.solve(a.mT, b[0, :, 0])),
    "triangular": lambda a, b: [
        linalg.solve_triangular(a, fits(b, left), upper=upper, left=left, unitriangular=unit)
        for upper, left, unit in FLAGS
    ],
    "old triangular": lambda a, b: [torch.triangular_solve(b, a, *flags)[0] for flags in FLAGS],
    "lu": lambda a, b: [
        linalg.lu_solve(*linalg.lu_factor(a), fits(b, left), left=left, adjoint=adjoint)
        for _, left, adjoint in FLAGS[:4]
    ],
    "least squares": lambda a, b: [
        linalg.lstsq(*system, driver=driver)[:2]
        for system in ((a[0], b), (b.mT, b.mT[..., 0].sin()), (b, a[:1, 0]))
        for driver in (["gels"] if a.is_cuda else ["gels", "gelsd"])
    ],
    "cholesky": lambda a, b: [torch.cholesky_solve(b, linalg.cholesky(square(a), upper=x), x) for x in (False, True)],
    "fft": lambda a, b: (fft.rfft(b, dim=1), fft.irfftn(fft.rfftn(a, dim=(3, 0)), dim=(2, 1)), fft.ifft(b[0, 0])),
    "cdist": lambda a, b: torch.cdist(a, b.mT),
}


def with_gradients(name, device):
    a, b = (
        Draw(name, device).between(-1, 1, *shape, dtype=F64).requires_grad_() for shape in ((2, 3, 4, 4), (3, 4, 5))
    )
    results = tree_leaves(CALLS[name](a, b))
    total = sum(x.abs().sum() for x in results)
    return results, torch.autograd.grad(total, (a, b), materialize_grads=True)


@pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CALLS)
def test_as_in_pytorch(name, device):
    with samebits.reproducible(across="batches"), counting() as ran:
        results, gradients = with_gradients(name, device)
    assert ran.keys() & {"factorization", "solve", "fft", "cdist"}
    expected = with_gradients(name, device)
    torch.testing.assert_close(results, expected[0], check_stride=True)
    torch.testing.assert_close(gradients, expected[1])


def test_errors_are_pytorchs_and_the_threads_come_back():
    before = torch.get_num_threads()
    with samebits.reproducible(across="batches", threads=2):
        raises = partial(pytest.raises, linalg.LinAlgError)
        with raises(match="Batch element 1"):
            linalg.inv(torch.stack([torch.eye(2), torch.zeros(2, 2)]))
        with pytest.raises(RuntimeError, match="square"):
            linalg.inv(torch.ones(2, 3))
        with pytest.raises(UnsupportedError, match=r"solve_ex in torch\.complex64"):
            linalg.solve(torch.eye(2, dtype=torch.complex64), torch.ones(2, dtype=torch.complex64))
        assert torch.get_num_threads() == 2
    assert torch.get_num_threads() == before
