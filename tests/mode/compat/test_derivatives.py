"""Across hardware, the derivatives that PyTorch changes by release or device are the same everywhere."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import samebits
from samebits.ops._core.draws import Draw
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


@pytest.mark.usefixtures("hardware")
@pytest.mark.parametrize("dims", [(), (1,), ([-1, 0], True)])
def test_a_means_second_derivative_adds_and_then_divides(dims):
    x, direction = Draw("mean").values(2, 7, 33, 5)
    mean = x.requires_grad_().mean(*dims)
    upstream = torch.ones_like(mean, requires_grad=True)
    (first,) = torch.autograd.grad(mean, x, upstream, create_graph=True)
    assert_same_bits(first.detach(), torch.autograd.grad(x.mean(*dims), x, upstream)[0])
    assert_same_bits(torch.autograd.grad(first, upstream, direction)[0], direction.sum(*dims) / (1155 / mean.numel()))


@pytest.mark.usefixtures("hardware")
@pytest.mark.parametrize("op", [torch.var_mean, torch.std_mean])
@pytest.mark.parametrize("options", [{}, {"dim": 1, "correction": 0, "keepdim": True}])
def test_the_mean_beside_a_variance_is_that_mean(op, options):
    x = Draw("mean").values(7, 33)
    expected, found = op(x, **options), op(x.requires_grad_(), **options)
    assert found[1].grad_fn.name().startswith("MeanBackward")
    assert_same_bits(torch.stack(found).detach(), torch.stack(expected))


def test_group_norm_has_derivatives_of_our_own():
    def derivatives():
        draw = Draw("groups")
        x, weight, bias = inputs = [draw.between(-1, 1, *each).requires_grad_() for each in ((2, 6, 5), (6,), (6,))]
        results = torch.native_group_norm(x, weight, bias, 2, 6, 5, 3, 1e-5)
        first = torch.autograd.grad(sum(y.sin().sum() for y in results), inputs, create_graph=True)
        second = torch.autograd.grad(sum(y.sin().sum() for y in first), inputs)
        tangent = torch.func.jvp(lambda x: F.group_norm(x, 3, weight, bias), (x,), (x.cos(),))
        assert_same_bits(tangent[0].detach(), results[0].detach())
        return results[0].grad_fn.name(), (first, second, tangent)

    with samebits.reproducible(across="hardware"):
        ours, found = derivatives()
    theirs, expected = derivatives()
    assert ours != theirs
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
