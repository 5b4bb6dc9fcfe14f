"""The ops by name and the overrides, with the rest of PyTorch: plans, compile, autocast, threads."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import samebits
from samebits import ops
from samebits.ops._core import paths
from samebits.ops._core.draws import Draw
from tests.harness import DEVICES, assert_same_bits, counting, overridden


def graph(device):
    draw = Draw("graph", device)
    return draw.values(9, 32).requires_grad_(), draw.index(3000, size=9), draw.index(3000, size=9)


def pass_messages(lib, x, source, target):
    return lib.index_add(torch.zeros_like(x), 0, target, lib.index_select(x, 0, source) * 2)


def with_gradient(fn, x, *args):
    y = fn(x, *args)
    return torch.stack([y, *torch.autograd.grad(y, x, y.detach())])


@pytest.mark.parametrize("device", DEVICES)
def test_a_plan_sorts_once_and_changes_no_bits(device):
    x, source, target = graph(device)
    expected = with_gradient(lambda *args: pass_messages(ops, *args), x, source, target)
    plans = ops.IndexPlan(source, 9), ops.IndexPlan(target, 9)
    source.zero_()
    with mock.patch.object(paths, "group", side_effect=AssertionError("sorted again")), counting() as ran:
        assert_same_bits(with_gradient(lambda *args: pass_messages(ops, *args), x, *plans), expected)
    assert ran["index_add/segment"] == ran["gather_backward/segment"] == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lib", [torch, ops], ids=["unmodified", "by name"])
def test_compiled_code_gives_the_eager_bits(lib, device):
    def step(x, source, target):
        return pass_messages(lib, x, source, target)

    # Only on a GPU does Inductor leave scatters to ATen.
    compiled = torch.compile(step, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    with overridden():
        expected = with_gradient(step, *graph(device))
        with_gradient(compiled, *graph(device))
    with overridden() as ran:
        assert_same_bits(with_gradient(compiled, *graph(device)), expected)
    assert sum(count for name, count in ran.items() if name.endswith(("/segment", "/messages"))) == 2


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_inference_mode_and_other_threads(device):
    x, *edges = graph(device)
    expected = pass_messages(ops, x, *edges)
    with overridden() as ran:
        with torch.autocast(device, torch.bfloat16):
            assert_same_bits(pass_messages(torch, x, *edges), expected)
        with torch.inference_mode():
            assert_same_bits(pass_messages(torch, x.clone(), *edges), expected)
        with ThreadPoolExecutor(1) as pool:
            assert_same_bits(pool.submit(pass_messages, torch, x, *edges).result(), expected)
    assert ran["index_add"] == 3


@pytest.mark.parametrize("device", DEVICES)
def test_double_backward_of_unmodified_code(device):
    def second(x, *edges):
        (gradient,) = torch.autograd.grad(pass_messages(torch, x, *edges).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)[0]

    x, *edges = graph(device)
    with overridden() as ran:
        ours = second(x, *edges)
    assert ran["index_add"] == 4
    exact = second(x.double(), *edges)
    assert (ours - exact).norm() < 1e-5 * exact.norm()


def test_outside_the_mode_results_are_pytorchs():
    x, *edges = graph("cpu")
    before = pass_messages(torch, x, *edges)
    with overridden():
        assert not torch.equal(pass_messages(torch, x, *edges), before)
    with counting() as ran:
        assert_same_bits(pass_messages(torch, x, *edges), before)
    assert not ran


def test_the_mode_leaves_cpu_scatters_to_pytorch_but_serves_put():
    with samebits.reproducible(), counting() as ran:
        torch.zeros(2).index_add_(0, torch.tensor([1, 1]), torch.ones(2))
        assert torch.zeros(2).put_(torch.tensor([1, 1]), torch.tensor([3.0, 4.0])).tolist() == [0, 4]
    assert set(ran) == {"put", "put/last_write"}


def test_in_place_by_name_is_differentiable():
    draw = Draw("in place")
    x, src, index = draw.values(4, 3).double(), draw.values(7, 3).double(), draw.index(7, size=4)
    for update in (
        lambda x, src: ops.index_add_(x.clone(), 0, index, src, alpha=3),
        lambda x, src: ops.index_reduce_(x.clone(), 0, index, src, "prod"),
        lambda x, src: ops.scatter_(x.clone(), 0, index[:, None], src, reduce="multiply"),
    ):
        assert torch.autograd.gradcheck(update, (x.requires_grad_(), src.requires_grad_()))


def test_product_derivatives_at_zeros():
    index = torch.tensor([0, 0, 1, 1, 1, 2, 2, 2])
    src = torch.tensor([0.0, 3, 0, 0, 5, 0, 0, 0], dtype=torch.float64, requires_grad=True)
    x = torch.tensor([2.0, 3, 4, 0], dtype=torch.float64, requires_grad=True)
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x, src: ops.index_reduce(x, 0, index, src, "prod"), (x, src))


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", ["amax", "amin"])
def test_the_gradient_at_a_nan_is_pytorchs(reduce, include_self):
    x = torch.tensor([torch.nan, 1, torch.nan, 2], requires_grad=True)
    src, index = torch.tensor([3, torch.nan, 5], requires_grad=True), torch.tensor([0, 1, 3])
    ours, stock = (
        torch.autograd.grad(lib.scatter_reduce(x, 0, index, src, reduce, include_self=include_self).sum(), (x, src))
        for lib in (ops, torch)
    )
    torch.testing.assert_close(ours, stock, equal_nan=True)


@pytest.mark.parametrize(("reduce", "expected"), [("prod", [-2, 2]), ("mean", [(2 + 2j) / 3, 2])])
def test_index_reduce_takes_complex_numbers(reduce, expected):
    x, src = torch.tensor([2, 2], dtype=torch.complex128), torch.tensor([1j, 1j], dtype=torch.complex128)
    torch.testing.assert_close(ops.index_reduce(x, 0, torch.tensor([0, 0]), src, reduce), x.new_tensor(expected))


def test_gather_can_give_a_sparse_gradient():
    x = torch.zeros(3, requires_grad=True)
    ops.gather(x, 0, torch.tensor([2, 2]), sparse_grad=True).sum().backward()
    assert x.grad.is_sparse and x.grad.to_dense().tolist() == [0, 0, 2]
