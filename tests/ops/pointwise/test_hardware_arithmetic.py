"""Across hardware, arithmetic has PyTorch's forms, dtypes and errors, and results that no device or release changes."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import samebits
from samebits.ops._core.draws import BF16, C64, F16, F32, F64, Draw
from tests.harness import DEVICES, assert_same_bits, counting, overridden, references_on_cpu

each_device = pytest.mark.parametrize("device", DEVICES)
hardware = partial(samebits.reproducible, across="hardware")
BINARY = [
    *(torch.add, torch.mul, torch.div, torch.remainder, torch.floor_divide, torch.maximum, torch.clamp, torch.copysign),
    *(partial(torch.sub, alpha=2), partial(torch.rsub, alpha=2), partial(torch.div, rounding_mode="trunc")),
]


def operands():
    x = torch.tensor([[1, 2, 3], [4, 1, 2]])
    tensors = [x, x > 0, x.half(), x.bfloat16().t().contiguous().t(), x[0].float(), x.double()]
    return [*tensors, x[0, 1].float(), torch.tensor(2, dtype=F64), 3, 1.5]


def outcome(fn, args):
    """The call gets copies, since it may write to them."""
    try:
        return fn(*(x.clone() if isinstance(x, torch.Tensor) else x for x in args))
    except (RuntimeError, TypeError) as error:
        return type(error)


def assert_like_pytorch(functions, *choices):
    calls = [*itertools.product(functions, itertools.product(*choices))]
    with hardware(), references_on_cpu():
        results = [outcome(*call) for call in calls]
    for call, found in zip(calls, results, strict=True):
        expected = outcome(*call)
        if isinstance(expected, type) or isinstance(found, type):
            assert found is expected, call
        else:
            assert (found.dtype, found.shape, found.stride()) == (expected.dtype, expected.shape, expected.stride()), (
                call
            )
            rtol = 2 * torch.finfo(found.dtype).eps if found.is_floating_point() or found.is_complex() else 0
            assert torch.allclose(found, expected, rtol=rtol, atol=rtol), call


def test_promotion_strides_and_errors_are_pytorchs():
    assert_like_pytorch(BINARY, operands()[::2], operands()[1::2])
    assert_like_pytorch(BINARY[:4], operands()[1::2], operands()[::2])


def test_in_place():
    methods = [getattr(torch.Tensor, f"{name}_") for name in ("sub", "div", "remainder", "clamp", "clamp_max")]
    assert_like_pytorch(methods, operands()[:-2:2], operands())


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_outputs():
    functions = torch.sqrt, torch.signbit, partial(torch.div, other=3), partial(torch.clamp, max=2)
    with_out = [lambda x, out, fn=fn: fn(x, out=out) for fn in functions]
    assert_like_pytorch(with_out, operands()[:5:2], [*operands()[:6], torch.ones(0, dtype=C64)])


def test_ldexp_scales_in_one_rounding():
    x, exponents = torch.tensor([2.0**-140, 3, 2.0**120]), torch.tensor([200, -1, -260])
    with hardware(), references_on_cpu():
        assert torch.ldexp(x, exponents).tolist() == x.ldexp_(exponents).tolist() == [2.0**60, 1.5, 2.0**-140]


@each_device
def test_a_number_is_neither_inverted_nor_rounded_to_a_half_type(device):
    x = Draw("numbers").values(999)
    half, scalar = x.bfloat16(), torch.tensor(0.3, device=device)
    with hardware():
        found = x.to(device) / 3, half.to(device) + 0.3, scalar * half.to(device), x.abs().to(device).sqrt()
    exact = x / torch.full_like(x, 3), (half.float() + 0.3).bfloat16(), (half.float() * 0.3).bfloat16()
    for ours, theirs in zip(found, (*exact, torch.from_numpy(np.sqrt(x.abs().numpy()))), strict=True):
        assert_same_bits(ours, theirs)
    assert not torch.equal(exact[0], x * (1 / 3)) and not torch.equal(exact[1], half + scalar.cpu().bfloat16())


@each_device
@pytest.mark.parametrize("dtypes", [(F32, F32), (F64, F32), (BF16, BF16), (F16, F16), (F32, BF16), (F32, torch.int64)])
def test_pytorch_serves_single_operations_which_are_ieees(dtypes, device):
    a, b = (Draw(f"single {at}").values(999, dtype=dtype, special=200) for at, dtype in enumerate(dtypes))
    real = F64 if F64 in dtypes else F32
    for name in ("add", "subtract", "multiply", "divide"):
        with hardware(), counting() as ran:
            found = getattr(torch, name)(a.to(device), b.to(device))
        with np.errstate(all="ignore"):
            exact = torch.from_numpy(getattr(np, name)(a.to(real).numpy(), b.to(real).numpy()))
        assert_same_bits(found, exact.to(dtypes[0]))
        assert not ran


@each_device
def test_remainders_are_exact_at_any_ratio(device):
    for dtype, ends in ((F32, [3e38, 1e-44]), (F64, [1.7e308, 1e-322, 1e-150])):
        values = torch.tensor([*ends, 7, 0.1, -0.3, -6, 2], dtype=dtype)
        a, b = torch.cartesian_prod(values, values).unbind(1)
        with hardware(), references_on_cpu():
            found = torch.fmod(a.to(device), b.to(device))
        assert_same_bits(found, torch.tensor([*map(math.fmod, a.tolist(), b.tolist())], dtype=dtype))


@each_device
def test_zeros_and_nan_have_one_sign(device):
    zeros, nan = torch.tensor([0.0, -0.0], device=device), torch.tensor([math.nan, -math.nan], device=device)
    with hardware(), references_on_cpu():
        assert torch.maximum(zeros, zeros.flip(0)).signbit().tolist() == [False, False]
        assert torch.minimum(zeros, zeros.flip(0)).signbit().tolist() == [True, True]
        assert zeros.relu().signbit().tolist() == zeros.clone().clamp_(0, 0).signbit().tolist() == [False, True]
        assert nan.signbit().tolist() == [False, False] and torch.ones_like(nan).copysign(nan).tolist() == [1, 1]
        assert nan.relu().isnan().all() and zeros.clamp(max=math.nan).isnan().all()


@pytest.mark.parametrize("fn", [F.gelu, F.silu, F.glu, F.logsigmoid, lambda x: 3**x])
def test_second_derivatives(fn):
    x = Draw("twice").between(0.2, 3, 4, dtype=F64).requires_grad_()

    def twice():
        (first,) = torch.autograd.grad(result := fn(x) * fn(x), x, torch.ones_like(result), create_graph=True)
        return first, *torch.autograd.grad(first, x, torch.ones_like(x))

    expected = twice()
    with hardware(), references_on_cpu():
        found = twice()
    torch.testing.assert_close(found, expected, rtol=1e-13, atol=0)


@each_device
def test_ranges_are_rounded_from_float64(device):
    with hardware(), references_on_cpu():
        found = torch.arange(0.3, 90, 0.1, device=device), torch.linspace(-1, 7, 334, device=device)
        assert torch.logspace(0, 5, 6, device=device).tolist() == [1, 10, 100, 1e3, 1e4, 1e5]
        assert torch.linspace(0, 9, 5, dtype=torch.int64, device=device).tolist() == [0, 2, 4, 6, 9]
        assert [torch.linspace(2, 3, steps, device=device).tolist() for steps in (0, 1, 2)] == [[], [2], [2, 3]]
        with pytest.raises(RuntimeError, match="step must be nonzero"):
            torch.arange(0.0, 1, 0, device=device)
    for ours, exact in zip(found, (0.3 + 0.1 * np.arange(897), np.linspace(-1, 7, 334)), strict=True):
        assert_same_bits(ours, torch.from_numpy(exact).float())


@each_device
@pytest.mark.parametrize("ours", [False, True])
def test_casts_out_of_range_are_those_of_x86(ours, device):
    """Unless it is `ours`, PyTorch's kernel serves an x86 processor."""
    x = torch.tensor([math.nan, math.inf, -math.inf, 1e30, 2.0**31, 300.7, -300.7], device=device).repeat(20)
    expected = {
        torch.int64: [*[-(2**63)] * 4, 2**31, 300, -300],
        torch.int32: [*[-(2**31)] * 5, 300, -300],
        torch.int16: [*[0] * 5, 300, -300],
        torch.int8: [*[0] * 5, 44, -44],
        torch.uint8: [*[0] * 5, 44, 212],
    }
    with (overridden if ours else samebits.reproducible)(across="hardware"), references_on_cpu():
        for dtype, source in itertools.product(expected, (x, x.double())):
            assert source.to(dtype).tolist() == expected[dtype] * 20
        assert torch.tensor([1 + 2**-11 + 2**-40], dtype=F64, device=device).half().item() == 1


def test_powers():
    assert_like_pytorch([torch.pow], operands()[::3], operands()[::3])


def test_complex_arithmetic():
    z = Draw("complex").values(3, 4, dtype=C64)
    functions = torch.add, torch.sub, torch.mul, torch.div, lambda a, b: a.mul_(b).abs()
    assert_like_pytorch(functions, [z], [z[0].conj(), z.real.flip(0), 2, 1 - 2j])
    assert_like_pytorch([torch.exp, torch.sgn, torch.angle], [z])


def test_plans_serve_any_size_and_layout(plans):
    def results(rows):
        x, bias = Draw("plans").values(rows, 5, 8), Draw("bias").values(8)
        return [x / 3, x.transpose(0, 1) / 3, torch.add(x, bias, alpha=2), x.clone().div_(3)]

    with hardware():
        found = {rows: results(rows) for rows in (2, 3, 4, 9, 17)}
        with references_on_cpu():
            samebits.runtime.plans.launcher._library.shared.enabled = False
            for rows, ours in found.items():
                torch.testing.assert_close(ours, results(rows), rtol=0, atol=0, check_stride=True)
    planned = {op for op, why in plans if why is None}
    assert {"aten::div.Tensor", "aten::div_.Tensor", "aten::add.Tensor"} <= planned, plans
    assert not [why for op, why in plans if why and op == "aten::div_.Tensor"]
