"""What all ops by name must do with tangents, and with scalars of other types."""

import re
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from samebits import ops
from samebits.errors import UnsupportedError
from tests.harness import kernels_on_cpu

INDEX = torch.tensor([0, 1, 1, 3])
EXPERTS = torch.tensor([[0, 1], [1, 2], [2, 0], [0, 2]])
ONES = torch.ones(4, 8)
SPARSE = torch.eye(4).to_sparse()


def delta(x, **options):
    q = x.view(1, 4, 1, 8)
    return ops.gated_delta_rule(q, q, q, -torch.ones(1, 4, 1), torch.ones(1, 4, 1), **options)[0]


def mamba(x, **options):
    q = x.view(1, 4, 1, 8)
    return ops.mamba2_scan(q, torch.ones(1, 4, 1), -torch.ones(1), q, q, **options)[0]


CALLS = {
    "index_add": lambda x: ops.index_add(ONES, 0, INDEX, x),
    "scatter_reduce": lambda x: ops.scatter_reduce(x, 0, INDEX[:, None].expand(4, 8), ONES, "mean"),
    "index_select": lambda x: ops.index_select(x, 0, INDEX),
    "embedding": lambda x: ops.embedding(INDEX, x),
    "embedding_shard": lambda x: ops.embedding_shard(INDEX, x, 0),
    "mm": lambda x: ops.mm(SPARSE, x),
    "fused_cross_entropy": lambda x: ops.fused_cross_entropy(x, INDEX),
    "overwriting": lambda x: ops.fused_cross_entropy(x * 1, INDEX, overwrite_logits=True),
    "linear_cross_entropy": lambda x: ops.linear_cross_entropy(x, torch.eye(4, 8), INDEX),
    "router_topk": lambda x: ops.router_topk(x, 2)[0],
    "routing_map": lambda x: ops.routing_map(x[:, :2], EXPERTS, 3)[0],
    "permute_tokens": lambda x: ops.permute_tokens(x, ops.TokenPlan(EXPERTS, 3)),
    "unpermute_tokens": lambda x: ops.unpermute_tokens(x.repeat(2, 1), ops.TokenPlan(EXPERTS, 3)),
    "grouped_mm": lambda x: ops.grouped_mm(x, torch.ones(2, 8, 8), torch.tensor([2, 4])),
    "causal_conv1d": lambda x: ops.causal_conv1d(x[None], torch.ones(4, 3)),
    "gated_delta_rule": delta,
    "mamba2_scan": mamba,
}


@contextmanager
def or_refused():
    try:
        yield
    except (UnsupportedError, RuntimeError) as error:
        # All but the first are PyTorch's words, for a function that has no such rule.
        assert re.search("forward-mode|forward (mode )?AD|functorch transforms", str(error))


def values():
    return torch.rand(4, 8, generator=torch.Generator().manual_seed(0))


def dual(call, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(call(forward_ad.make_dual(x, x))).tangent


WAYS = {
    "dual": dual,
    "jvp": lambda call, x: torch.func.jvp(call, (x,), (x,))[1],
    "jvp of vmap": lambda call, x: torch.func.jvp(torch.vmap(call), (x[None],), (x[None],))[1],
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CALLS)
def test_a_tangent_is_right_or_refused(name, way):
    x = values().requires_grad_()
    wanted = (torch.autograd.grad(CALLS[name](x).sum(), x)[0] * x).sum()
    assert wanted != 0
    with or_refused():
        torch.testing.assert_close(WAYS[way](CALLS[name], values()).sum(), wanted)


@pytest.mark.parametrize("name", CALLS)
def test_a_gradients_tangent_is_right_or_refused(name):
    x = values().requires_grad_()
    out = CALLS[name](x)
    with forward_ad.dual_level(), or_refused():
        (grad,) = torch.autograd.grad(out, x, forward_ad.make_dual(torch.ones_like(out), torch.ones_like(out)))
        primal, tangent = forward_ad.unpack_dual(grad)
        torch.testing.assert_close(tangent, primal)


@pytest.mark.parametrize("name", CALLS)
def test_tensors_without_tangents_are_served_beside_those_with(name):
    with forward_ad.dual_level():
        inside = CALLS[name](values())
    assert torch.equal(inside, CALLS[name](values()))


@pytest.mark.parametrize("ignored", [np.int64(1), torch.tensor(1)], ids=["numpy", "tensor"])
def test_ignore_index_may_be_any_integer(ignored):
    pytest.importorskip("triton")
    on_gpu = torch.cuda.is_available()
    x, target = (each.cuda() if on_gpu else each for each in (values(), INDEX))
    with nullcontext() if on_gpu else kernels_on_cpu():
        loss = ops.fused_cross_entropy(x, target, ignore_index=ignored)
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(x, target, ignore_index=1))


@pytest.mark.parametrize("ignored", [1.5, None, "1"])
def test_ignore_index_must_be_an_integer(ignored):
    with pytest.raises(TypeError, match=f"ignore_index is {ignored!r}"):
        ops.fused_cross_entropy(values(), INDEX, ignore_index=ignored)


@pytest.mark.parametrize(("call", "name"), [(delta, "normalize_qk"), (mamba, "dt_softplus")])
def test_a_flag_must_be_true_or_false(call, name):
    assert torch.equal(call(values(), **{name: np.True_}), call(values(), **{name: True}))
    with pytest.raises(TypeError, match=f"{name} is 'False'"):
        call(values(), **{name: "False"})
