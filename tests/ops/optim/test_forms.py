"""Across hardware, the other optimizers, `_foreach_*` ops, clipping and averaging don't depend on the form."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch.optim import swa_utils
from torch.optim.optimizer import _default_to_fused_or_foreach

from samebits.ops._core.draws import BF16, F32, Draw
from samebits.ops.optim import foreach
from tests.harness import DEVICES, assert_same_bits, counting
from tests.ops.optim.test_steps import give_gradients, hardware, joined, start, train

SHAPES = (7, 19), (3, 2)
OTHERS = {
    "Adadelta": {},
    "Adafactor": {},
    "Adagrad": {"lr_decay": 0.1},
    "Adamax": {},
    "ASGD": {"t0": 1},
    "NAdam": {},
    "RAdam": {"betas": (0.9, 0.9)},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Rprop": {},
}


@pytest.mark.parametrize("kind", OTHERS)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
def test_other_optimizers_take_their_plain_form(kind, device):
    def trained(device="cpu", **form):
        return train(kind, OTHERS[kind] | form, device=device, steps=7, shapes=SHAPES).cpu()

    with hardware():
        expected = trained(foreach=False)
        for form in [{"foreach": True}] + [{"capturable": True}] * (kind not in ("Adafactor", "Adagrad")):
            assert_same_bits(trained(device, **form), expected)
    torch.testing.assert_close(expected, trained(foreach=False))


@pytest.mark.thorough
def test_muon_keeps_its_momentum_in_bfloat16():
    (weight,) = weights = start(BF16, shapes=SHAPES[:1])
    optimizer = torch.optim.Muon(weights, momentum=0.5, nesterov=False, ns_steps=1)
    give_gradients(weights, 0, BF16)
    with hardware():
        optimizer.step()
    assert_same_bits(optimizer.state[weight]["momentum_buffer"], weight.grad / 2)


@pytest.mark.parametrize(("kind", "options"), [("SGD", {"momentum": 0.9}), ("Adagrad", {}), ("SparseAdam", {})])
@pytest.mark.parametrize("device", DEVICES)
def test_sparse_gradients(kind, options, device):
    def trained(device):
        table = torch.nn.Embedding.from_pretrained(Draw("", device).values(9, 5), freeze=False, sparse=True)
        optimizer = getattr(torch.optim, kind)(table.parameters(), lr=0.1, **options)
        for rows in ([1, 4, 1], [4, 0]):
            optimizer.zero_grad()
            table(torch.tensor(rows, device=device)).square().sum().backward()
            optimizer.step()
        return table.weight.detach().cpu()

    with hardware():
        assert_same_bits(ours := trained(device), trained("cpu"))
    torch.testing.assert_close(ours, trained("cpu"))


def test_a_differentiable_step_has_its_gradient():
    def gradient():
        (first,) = start(shapes=[(5,)])
        weight = first.requires_grad_().clone()
        weight.grad = first * 3
        torch.optim.Adam([weight], lr=0.1, eps=0.5, differentiable=True).step()
        return torch.autograd.grad(weight.sum(), first)

    with hardware():
        ours = gradient()
    torch.testing.assert_close(ours, gradient())


CALLS = {
    "add": lambda op, a, b: op(a, b, alpha=0.3),
    "addcdiv": lambda op, a, b: op(a, a, b, value=0.3),
    "div": lambda op, a, b: op(a, 0.3),
    "lerp": lambda op, a, b: op(a, b, 0.3),
    "mul": lambda op, a, b: op(a, 0.3),
    "sub": lambda op, a, b: op(a, b),
    "sqrt": lambda op, a, b: op(a),
    "norm": lambda op, a, b: op(a, 2),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("device", DEVICES)
def test_a_foreach_op_equals_its_op_for_one_tensor(name, dtype, device):
    draw = Draw()
    a, b = ([draw.values(size, dtype=dtype) for size in (300, 5)] for _ in range(2))
    with hardware(), counting() as ran:
        ours = CALLS[name](getattr(torch, f"_foreach_{name}"), *([x.to(device) for x in each] for each in (a, b)))
        for found, *pair in zip(ours, a, b, strict=True):
            assert_same_bits(found.cpu(), CALLS[name](getattr(torch, name), *pair))
    assert bool(ran["foreach/each"]) != (dtype == F32 and name in ("mul", "sub"))


def test_a_gpus_kernel_stays_only_for_one_operation_in_one_type():
    x = torch.ones(2)
    assert not foreach._may_differ([x], [0.3]) and not foreach._may_differ([x.double()], x.double().sum())
    assert foreach._may_differ([x], [x], alpha=2) and foreach._may_differ([x], x.double().sum())
    assert foreach._may_differ([x.half()], 0.3) and foreach._may_differ([x], 1j)


@pytest.mark.parametrize("device", DEVICES)
def test_the_total_norm_takes_tensors_in_their_order(device):
    draw = Draw()
    tensors = [draw.values(50, dtype=(F32, BF16, torch.float64)[at % 3]) for at in range(20)]
    with hardware():
        expected = torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(x) for x in tensors]))
        for form in (None, False):
            found = torch.nn.utils.get_total_norm([x.to(device) for x in tensors], foreach=form)
            assert_same_bits(found.cpu(), expected)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("clip", [torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_])
@pytest.mark.parametrize("device", DEVICES)
def test_clipping(clip, dtype, device):
    def clipped(device, form):
        weights = start(dtype, device, shapes=SHAPES)
        give_gradients(weights, 1, dtype)
        clip(weights, 0.3, foreach=form)
        return joined([weight.grad for weight in weights]).cpu()

    with hardware():
        assert_same_bits(ours := clipped(device, None), clipped("cpu", False))
    torch.testing.assert_close(ours, clipped("cpu", False))


def test_another_librarys_optimizer_gets_the_same_default_on_a_gpu(monkeypatch):
    monkeypatch.setattr(sys.modules["torch.optim.optimizer"], "_foreach_supported_types", [SimpleNamespace])
    on_gpu = [SimpleNamespace(device=torch.device("cuda"))]
    assert _default_to_fused_or_foreach(on_gpu, False) == (False, True)
    with hardware():
        assert _default_to_fused_or_foreach(on_gpu, False) == (False, False)


def test_an_averaged_model_ignores_which_devices_have_foreach_kernels(monkeypatch):
    def averaged():
        model = torch.nn.ParameterList([torch.zeros(999)])
        average = swa_utils.AveragedModel(model)
        for values in Draw().values(4, 999):
            model[0].data = values
            average.update_parameters(model)
        return average.module[0]

    with hardware():
        assert swa_utils._get_foreach_kernels_supported_devices() == []
        ours = averaged()
    assert_same_bits(ours, averaged())
    monkeypatch.setattr(swa_utils, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])
    assert not torch.equal(ours, averaged())


def test_a_learned_rate_gets_its_gradient():
    rate, weight = torch.tensor(0.5, requires_grad=True), torch.ones(3)
    weight.grad = torch.arange(3.0)
    with hardware():
        torch.optim.SGD([weight], rate, differentiable=True).step()
        assert torch.autograd.grad(weight.sum(), rate)[0] == -3


def test_a_step_on_meta_tensors():
    weight = torch.empty(3, device="meta", requires_grad=True)
    weight.grad, optimizer = torch.empty_like(weight), torch.optim.SGD([weight], momentum=0.9)
    with hardware():
        optimizer.step()
    assert optimizer.state[weight]["momentum_buffer"].is_meta
