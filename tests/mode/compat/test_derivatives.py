"""Across hardware, the derivatives that PyTorch changes by release or device are the same everywhere."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import samebits
from tests.harness import assert_same_bits

NAN = float("nan")
X = [-1.0, 0.0, 0.5, 1.0, 2.0, NAN]


@pytest.fixture
def hardware():
    with samebits.reproducible(across="hardware"):
        yield


def gradients(op, *values, dtype=torch.float32):
    inputs = [torch.tensor(x, dtype=dtype, requires_grad=True) for x in values]
    result = op(*inputs)
    with torch.no_grad():
        assert_same_bits(result.detach(), op(*inputs))
    return torch.stack(torch.autograd.grad(result, inputs, torch.full_like(result, -1)))


@pytest.mark.usefixtures("hardware")
@pytest.mark.parametrize(
    ("op", "values", "expected"),
    [
        (lambda x: x.clamp(0, 1), [X], [[0, 0, -1, 0, 0, 0]]),
        (lambda x: x.clone().clamp_(max=1), [X], [[-1, -1, -1, 0, 0, 0]]),
        (lambda x: x.clamp_min(0), [X], [[0, 0, -1, -1, -1, 0]]),
        (lambda x: x.clone().clamp_max_(0.5), [X], [[-1, -1, 0, 0, 0, 0]]),
        (torch.clamp, [X[:5], [0] * 5, [1] * 5], [[0, -0.5, -1, -0.5, 0], [-1, -0.5, 0, 0, 0], [0, 0, 0, -0.5, -1]]),
        (torch.fmax, [[0, 1, 2, NAN, 1], [1, 1, 1, 1, NAN]], [[0, -0.5, -1, 0, -1], [-1, -0.5, 0, -1, 0]]),
    ],
)
def test_ties_have_one_rule(op, values, expected):
    assert gradients(op, *values).tolist() == expected


@pytest.mark.usefixtures("hardware")
def test_forward_mode_and_transforms_agree():
    x = torch.tensor(X[:5])
    assert torch.func.jvp(lambda x: x.clamp(0, 1), (x,), (torch.ones(5),))[1].tolist() == [0, 0, 1, 0, 0]
    assert torch.func.vmap(torch.func.grad(lambda x: x.clamp(0, 1)))(x).tolist() == [0, 0, 1, 0, 0]
    with pytest.raises(RuntimeError, match="leaf Variable"):
        x.requires_grad_().clamp_(0)


@pytest.mark.usefixtures("hardware")
def test_a_trace_and_a_determinant_have_one_derivative():
    assert gradients(torch.trace, [[0.1], [2.0], [3.0]]).flatten().tolist() == [-1, 0, 0]
    torch.testing.assert_close(gradients(torch.det, [[2.0, 1.0], [4.0, 3.0]])[0], -torch.tensor([[3.0, -4], [-1, 2]]))
    with pytest.raises(samebits.SamebitsError, match="linalg_det where it is 0"):
        gradients(torch.det, [[2.0, 1.0], [4.0, 2.0]])


def test_log10_has_one_constant():
    values = [0.0, 0.3, 1.0, 7.0]
    expected = -1 / 2.302585092994046 / torch.tensor([values], dtype=torch.float64)
    with samebits.reproducible(across="hardware"):
        found = gradients(torch.log10, values, dtype=torch.float64)
    torch.testing.assert_close(found[:, 1:], expected[:, 1:], rtol=3e-16, atol=0)


class AsOnAGpu(TorchDispatchMode):
    """Under any mode, PyTorch takes its formula for a GPU."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("op", [torch.max, torch.min, torch.median])
def test_what_was_not_picked_gets_a_positive_zero(op):
    def signs():
        with AsOnAGpu():
            found = gradients(op, [3.0, 1.0, 3.0, 2.0, 0.0])
        assert found.sum() == -1
        return found[found == 0].signbit()

    with samebits.reproducible(across="hardware"):
        assert not signs().any()
    assert signs().all()
