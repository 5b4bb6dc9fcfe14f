"""Routing, permuting and grouped products, beyond the cases that every tier runs."""

from math import inf, nan

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from samebits import ops
from samebits.ops._core import backend
from samebits.ops.moe.samples import multiply, permute, unpermute
from tests.harness import assert_same_bits, counting, overridden
from tests.paths import device  # noqa: F401
from tests.samples import gradients

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def layer(x, scores, weight):
    weights, experts = ops.router_topk(scores, 2)
    plan = ops.TokenPlan(experts, len(weight))
    rows = ops.grouped_mm(ops.permute_tokens(x, plan), weight.mT, plan.offsets)
    return ops.unpermute_tokens(rows, plan, weights) + ops.routing_map(weights, experts, len(weight))[0][:, :1]


def layer_inputs(tokens=5, **options):
    return [torch.randn(shape, requires_grad=True, **options) for shape in ((tokens, 3), (tokens, 4), (4, 2, 3))]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_ties_go_to_the_lowest_index_and_nan_is_greatest(device, dtype):
    rows = [[1, inf, -nan, 1, nan], [-0.0, 0.0, -1, -0.0, 0.0], [-inf] * 5]
    scores = torch.tensor(rows, dtype=dtype, device=device).T.contiguous().T
    values, indices = ops.router_topk(scores, 4)
    assert indices.tolist() == [[2, 4, 1, 0], [0, 1, 3, 4], [0, 1, 2, 3]]
    assert_same_bits(values, scores.gather(1, indices))


def test_long_rows_and_many_picks_keep_the_rule(device):
    assert ops.router_topk(torch.ones(1, 2000, device=device), 20)[1].tolist() == [list(range(20))]


def test_the_mode_takes_only_a_routers_topk():
    x = torch.randn(3, 20, requires_grad=True)
    expected, out = x.topk(4), (torch.empty(0), torch.empty(0, dtype=torch.int64))
    with overridden() as ran:
        values, indices = x.topk(4)
        torch.topk(x.detach(), 4, out=out)
        values /= 2  # as transformers' routers do
        values.sum().backward()
    assert ran["topk"] == 2 and torch.equal(indices, expected.indices) and all(map(torch.equal, out, expected))
    assert torch.equal(x.grad, torch.zeros(3, 20).scatter(1, indices, 0.5))
    with overridden() as ran:
        x.topk(17), x.topk(2, 0), x.topk(2, largest=False), x.long().topk(2), x[:0].topk(2), x[0, 0].topk(1)
        with pytest.raises(RuntimeError, match="out of range"):
            x[:, :3].topk(4)
    assert not ran["topk"]


def test_dropped_choices_are_never_read(device):
    experts = torch.tensor([[2, 3], [3, 3], [0, 2]], dtype=torch.int32, device=device)
    plan = ops.TokenPlan(experts, 3)
    assert plan.offsets.tolist() == [1, 1, 3] and plan.offsets.dtype == torch.int32
    rows, upstream = torch.randn(6, 8, device=device)[:, :5], torch.ones((), device=device).expand(3, 5)
    weights = torch.rand(3, 2, device=device).masked_fill(experts == 3, nan)
    rows[3:] = nan
    ours = gradients(lambda rows, weights: ops.unpermute_tokens(rows, plan, weights), upstream, rows, weights)
    expected = gradients(lambda rows, weights: unpermute(rows, experts, 3, weights), upstream, rows, weights)
    torch.testing.assert_close(ours, expected)
    (to_rows,) = torch.autograd.grad(ops.unpermute_tokens(rows.requires_grad_(), plan, weights), rows, upstream)
    assert_same_bits(to_rows, ours[1])
    assert_same_bits(ops.permute_tokens(rows[:3], plan), permute(rows[:3], experts, 3))
    assert ops.routing_map(weights, experts, 3)[1].int().tolist() == [[0, 0, 1], [0, 0, 0], [1, 0, 1]]


@pytest.mark.parametrize("transposed", [False, True])
def test_empty_groups_and_rows_past_the_end_get_zeros(device, transposed):
    x, upstream, weight = (torch.randn(shape, device=device) for shape in ((9, 5), (9, 3), (4, 5, 3)))
    weight, offsets = weight.mT.contiguous().mT if transposed else weight, torch.tensor([0, 4, 4, 7], device=device)
    expected = gradients(lambda *args: multiply(*args, offsets), upstream.double(), x.double(), weight.double())
    x[7:] = upstream[7:] = weight[0::2] = nan
    with overridden(fill_memory=True):
        ours = gradients(lambda *args: ops.grouped_mm(*args, offsets), upstream, x, weight)
    torch.testing.assert_close(ours, expected, check_dtype=False)
    assert ours[2].stride() == weight.stride()


def test_what_pytorchs_grouped_product_leaves_unwritten_is_cleared(device, monkeypatch):
    x, offsets = torch.ones(5, 8, dtype=torch.bfloat16, device=device), torch.tensor([2, 2, 3], device=device)
    if not backend.has_kernels(x):
        pytest.skip("the reference never calls it")
    stock = torch.nn.functional.grouped_mm

    def careless(a, b, offs):
        out = stock(a, b, offs=offs)
        out[1 if out.dim() == 3 else slice(3, None)] = nan
        return out

    monkeypatch.setattr("torch.nn.functional.grouped_mm", careless)
    monkeypatch.setattr("samebits.ops.moe.grouped._has_native_kernel", lambda device: True)
    tensors = x.new_ones(()).expand(5, 16), x, x.new_ones(3, 16, 8).mT
    with counting() as ran:
        ours = gradients(lambda *args: ops.grouped_mm(*args, offsets), *tensors)
    assert ran["grouped_mm/native"] == 3
    assert all(map(torch.equal, ours, gradients(lambda *args: multiply(*args, offsets), *tensors)))


def test_no_tokens(device):
    inputs = layer_inputs(0, device=device)
    result, *_, to_weight = gradients(layer, torch.ones(0, 2, device=device), *inputs)
    assert result.shape == (0, 2) and torch.equal(to_weight, torch.zeros_like(inputs[2]))


def test_derivatives():
    x, scores, weight = layer_inputs(dtype=torch.float64)
    assert gradcheck(layer, (x, scores, weight), fast_mode=True)
    plan = ops.TokenPlan(scores.topk(2).indices, 4)

    def unweighted(x, scores, weight):
        rows = ops.grouped_mm(ops.permute_tokens(x, plan), weight.mT, plan.offsets)
        return ops.unpermute_tokens(rows, plan), ops.routing_map(*ops.router_topk(scores, 2), 4)[0]

    assert gradgradcheck(unweighted, (x, scores, weight), fast_mode=True)
    assert gradgradcheck(layer, (x, scores, weight), fast_mode=True)
    assert gradgradcheck(lambda x, weight: layer(x, scores.detach(), weight), (x, weight), fast_mode=True)


def test_compiles_whole():
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    inputs, upstream = layer_inputs(7), torch.randn(7, 2)
    for ours, expected in zip(gradients(compiled, upstream, *inputs), gradients(layer, upstream, *inputs), strict=True):
        assert_same_bits(ours, expected)


def test_autocast():
    x, weight, offsets = torch.randn(4, 8).bfloat16(), torch.randn(1, 8, 8, requires_grad=True), torch.tensor([4])
    with torch.autocast("cpu", torch.bfloat16):
        result = ops.grouped_mm(x, weight, offsets)
        assert_same_bits(result, x @ weight[0])
    assert torch.autograd.grad(result.sum(), weight)[0].dtype == torch.float32


X, PAIR = torch.ones(2, 3), torch.tensor([[0, 1], [1, 2]])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.router_topk(X, 4), ValueError, r"number of experts \(3\), not 4"),
        (lambda: ops.router_topk(PAIR, 1), TypeError, "not torch.int64"),
        (lambda: ops.routing_map(X[:, :2], PAIR, 1), IndexError, "expert 2 is out of bounds"),
        (lambda: ops.routing_map(X[:, :2], PAIR * 0, 3), ValueError, "token 0 names expert 0 twice"),
        (lambda: ops.TokenPlan(PAIR - 1, 3), (IndexError, RuntimeError), "out of bounds"),
        (lambda: ops.TokenPlan(PAIR, 0), ValueError, "1 or more, not 0"),
        (lambda: ops.permute_tokens(X, PAIR), TypeError, "pass TokenPlan"),
        (lambda: ops.permute_tokens(X.to("meta"), ops.TokenPlan(PAIR, 3)), ValueError, "move it to cpu"),
        (lambda: ops.unpermute_tokens(X, ops.TokenPlan(PAIR, 3)), ValueError, r"\[rows=4, width\], not \[2, 3\]"),
        (lambda: ops.grouped_mm(X, torch.ones(2, 3, 1), torch.tensor([2, 1])), ValueError, r"got \[2, 1\]"),
        (lambda: ops.grouped_mm(X, torch.ones(1, 3, 1), torch.tensor([3])), ValueError, "at most 2"),
        (lambda: ops.grouped_mm(X.half(), torch.ones(1, 3, 1), torch.tensor([2])), TypeError, "convert one"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()
