"""Across hardware, an optimizer's forms give one result, which is as near to float64's as PyTorch's."""

import copy
import os
from contextlib import nullcontext

import pytest
import torch

import samebits
from samebits.ops._core.draws import BF16, C64, F16, F32, F64, Draw
from tests.harness import DEVICES, assert_same_bits, counting, kernels_on_cpu, references_on_cpu

SHAPES = (70, 19), (1,), (0, 3), (), (5, 3, 2, 2)
FORMS = {"foreach": False}, {"foreach": True}, {"fused": True}
CASES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"momentum": 0.8, "nesterov": True}),
    ("Adam", {"weight_decay": 0.1}),
    ("Adam", {"betas": (0.0, 0.5), "maximize": True}),
    ("AdamW", {"weight_decay": 0.3}),
]
each_case = pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
pytestmark = pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")


def hardware():
    return samebits.reproducible(across="hardware")


def start(dtype=F32, device="cpu", wide=False, shapes=SHAPES):
    draw = Draw("weights", device, wide)
    return [draw.values(*shape, dtype=dtype) for shape in shapes]


def give_gradients(weights, step, dtype=F32, wide=False, special=0):
    draw = Draw(f"step {step}", weights[0].device, wide)
    for at, weight in enumerate(weights):
        gradient = draw.values(*weight.shape, dtype=dtype, special=special)
        # The second joins late.
        weight.grad = None if at == 1 and step == 0 else gradient


def joined(weights):
    return torch.cat([x.detach().flatten() for x in weights])


def train(kind, options, dtype=F32, device="cpu", wide=False, steps=4, shapes=SHAPES, special=0):
    weights = start(dtype, device, wide, shapes)
    optimizer = getattr(torch.optim, kind)(weights, **{"lr": 0.01} | options)
    for step in range(steps):
        give_gradients(weights, step, dtype, wide, special)
        optimizer.step()
    return joined(weights)


def assert_as_near(ours, stock, exact):
    def error(x):
        return float((x.to(exact.dtype) - exact).abs().mean())

    assert error(ours) <= 2 * error(stock)


@each_case
@pytest.mark.parametrize("device", DEVICES)
def test_every_form_gives_the_cpus_plain_one(kind, options, device):
    with hardware(), counting() as ran:
        expected = train(kind, options)
        forms = [*FORMS, {"lr": torch.tensor([0.01], device=device)}] + [{"capturable": True}] * (kind != "SGD")
        for form in forms:
            assert_same_bits(train(kind, options | form, device=device).cpu(), expected)
    assert ran[f"{kind.lower().removesuffix('w')}/one_pass"]
    assert_as_near(expected, train(kind, options), train(kind, options, wide=True))


def test_pytorchs_own_forms_differ():
    assert not torch.equal(*(train("AdamW", form, BF16) for form in (FORMS[0], FORMS[2])))


@pytest.mark.thorough
@each_case
@pytest.mark.parametrize("dtype", [F32, BF16, F16, F64], ids=str)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_kernels_follow_the_reference_in_every_type(kind, options, dtype):
    options = options | ({} if kind == "SGD" else {"amsgrad": dtype != F16, "eps": 1e-3})
    sized = {"shapes": (*SHAPES, (17000,)), "steps": 2, "special": 100}
    with hardware():
        with references_on_cpu():
            expected = train(kind, options, dtype, **sized)
        for kernels in (nullcontext, *[kernels_on_cpu] * (os.environ.get("TRITON_INTERPRET") == "1")):
            with kernels():
                assert_same_bits(train(kind, options, dtype, **sized), expected)
        ours = train(kind, options, dtype)
    if dtype == F64:
        torch.testing.assert_close(ours, train(kind, options, dtype), rtol=1e-12, atol=1e-14)
    else:
        assert_as_near(ours, train(kind, options, dtype), train(kind, options, dtype, wide=True))


def test_complex_weights_step_as_their_parts_do():
    with hardware():
        ours = train("Adam", {}, C64)
    torch.testing.assert_close(ours, train("Adam", {}, C64))


def test_strides_move_no_bit_and_gaps_stay_as_they_were():
    def stepped(weight, gradient):
        weight.grad = gradient
        torch.optim.AdamW([weight]).step()
        return weight

    x, gradient = start(shapes=[(40, 600)] * 2)
    spaced = torch.stack([x, x], 2)
    with hardware():
        expected = stepped(x.clone(), gradient)
        assert_same_bits(stepped(x.T.contiguous().T, gradient.T.contiguous().T), expected)
        assert_same_bits(stepped(x.T.contiguous().T, gradient), expected)
        assert_same_bits(stepped(spaced[..., 0], gradient), expected)
    assert_same_bits(spaced[..., 1], x)


@pytest.mark.parametrize("count", [1, 7, 1000, 2**24 - 2])
def test_bias_correction_at_any_step(count):
    def stepped():
        (weight,) = weights = start(F64, shapes=[(9,)])
        optimizer = torch.optim.Adam(weights, betas=(0.9, 1 - 1e-7))
        give_gradients(weights, 1, F64)
        optimizer.step()
        optimizer.state[weight]["step"].fill_(count)
        optimizer.step()
        return weight

    with hardware():
        ours = stepped()
    torch.testing.assert_close(ours, stepped(), rtol=0, atol=1e-11)


def test_autograd_sees_that_a_weight_has_changed():
    weight = torch.ones(3, requires_grad=True)
    weight.grad, saved = torch.ones(3), (weight * weight).sum()
    with hardware():
        torch.optim.SGD([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        saved.backward()


@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_state_dict_resumes_in_another_form_and_in_pytorch(kind, device):
    options = {"lr": 0.01} | ({"momentum": 0.9} if kind == "SGD" else {})

    def resumed():
        weights = [x.detach().cpu().clone() for x in first]
        optimizer = getattr(torch.optim, kind)(weights)
        optimizer.load_state_dict(copy.deepcopy(saved))
        optimizer.param_groups[0]["fused"] = False
        for step in (2, 3):
            give_gradients(weights, step)
            optimizer.step()
        return joined(weights)

    with hardware():
        first = start(device=device)
        optimizer = getattr(torch.optim, kind)(first, fused=True, **options)
        for step in (0, 1):
            give_gradients(first, step)
            optimizer.step()
        saved = optimizer.state_dict()
        assert_same_bits(ours := resumed(), train(kind, options))
    torch.testing.assert_close(resumed(), ours)


@pytest.mark.parametrize("kind", ["AdamW", "SGD", "Adagrad"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_scaler_gives_one_result_with_every_form(kind, device):
    def scaled(form, device):
        weights = start(device=device)
        optimizer = getattr(torch.optim, kind)(weights, **form, **({"momentum": 0.9} if kind == "SGD" else {}))
        scaler = torch.amp.GradScaler(device, 3.0, 1.7, 0.3, 2)
        for step in range(6):
            scaler.scale(weights[1])
            give_gradients(weights, step, special=50 * (step in (0, 4)))
            scaler.step(optimizer)
            scaler.update()
        return joined(weights).cpu(), scaler.state_dict()

    if (kind, device) == ("Adagrad", "cuda") and torch.__version__ < "2.14":
        pytest.skip("PyTorch has no fused Adagrad for a GPU")
    with hardware():
        expected, state = scaled(FORMS[0], "cpu")
        for form in FORMS:
            assert_same_bits(scaled(form, device)[0], expected)
    stock, stock_state = scaled(FORMS[0], "cpu")
    torch.testing.assert_close(expected, stock)
    assert state == stock_state


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [F16, F32, F64], ids=str)
def test_pytorch_unscales_with_one_product(dtype, device):
    x, inverse = Draw().values(999, dtype=dtype, special=50), torch.tensor(0.3)
    wide = torch.promote_types(dtype, F32)
    unscaled, found = x.to(device, copy=True), torch.zeros((), device=device)
    with hardware():
        torch._amp_foreach_non_finite_check_and_unscale_([unscaled], found, inverse.to(device))
    assert_same_bits(unscaled.cpu(), (x.to(wide) * inverse.to(wide)).to(dtype))
    assert found == 1


@pytest.mark.gpu
def test_a_captured_step_gives_the_same_bits():
    with hardware():
        weights = start(device="cuda")
        optimizer, graph = torch.optim.AdamW(weights, capturable=True), torch.cuda.CUDAGraph()
        give_gradients(weights, 1)
        optimizer.step()
        with torch.cuda.graph(graph):
            optimizer.step()
        graph.replay()
        graph.replay()
        optimizer = torch.optim.AdamW(expected := start())
        give_gradients(expected, 1)
        for _ in range(3):
            optimizer.step()
    assert_same_bits(joined(weights).cpu(), joined(expected))
