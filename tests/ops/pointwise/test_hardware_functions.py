"""Across hardware, each function is accurate, has PyTorch's edge values, and has one result in every implementation."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from samebits.ops._core.draws import BF16, F16, F32, F64, Draw
from samebits.ops._core.elementary import functions
from samebits.ops._core.elementary.terms import maximum
from samebits.ops._core.elementwise import apply
from tests.harness import assert_same_bits, overridden
from tests.ops.conftest import INTERPRETED
from tests.ops.core.test_elementwise import OTHER_SETS, WAYS, by

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter

IN_TORCH = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan asin acos atan sinh cosh tanh
asinh acosh atanh erf erfc erfinv sigmoid logit lgamma digamma sinc"""
IN_F = "gelu silu mish softplus elu selu logsigmoid leaky_relu hardsigmoid hardswish hardshrink softshrink hardtanh"
BINARY = "pow atan2 hypot logaddexp logaddexp2 xlogy fmod remainder"
OF_ONE = {
    **{name: getattr(torch, name) for name in IN_TORCH.split()},
    **{name: getattr(F, name) for name in IN_F.split()},
    "gelu by tanh": partial(F.gelu, approximate="tanh"),
    "celu": partial(F.celu, alpha=0.5),
    "entr": torch.special.entr,
    "trigamma": partial(torch.polygamma, 1),
    "cube": lambda x: x**3,
    "to a fraction": lambda x: x**0.375,
    "power of 10000": lambda x: 10000**x,
}
OF_TWO = {
    **{name: getattr(torch, name) for name in BINARY.split()},
    "xlog1py": torch.special.xlog1py,
    "glu": lambda a, b: F.glu(torch.stack([a, b], 1))[:, 0],
}
FUNCTIONS = OF_ONE | OF_TWO
# Where PyTorch's float64 cancels.
EXACT = FUNCTIONS | {
    "gelu": lambda x: x * torch.erfc(x * -math.sqrt(0.5)) / 2,
    "gelu by tanh": lambda x: x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "sinc": lambda x: torch.sinc(x).where(x.abs() < 1, sin_pi(x) / (math.pi * x)),
    "trigamma": lambda x: zeta(x).where(x > 0, (math.pi / sin_pi(x)) ** 2 - zeta(1 - x)),
}
EDGES = [0, 1, 2, 3, 0.5, math.inf, math.nan, 1e-40, 1e30, 200]
THOROUGH = pytest.mark.thorough


def zeta(x):
    """From a negative number PyTorch's would count up in ones."""
    return torch.special.zeta(2, x.abs().clamp(max=1e300))


def sin_pi(x):
    return torch.sin(math.pi * (x - x.round())) * (1 - 2 * (x.round() % 2))


def operands(name, count):
    """Evenly over all bit patterns, and over the ranges where most happens."""
    any_bits = (torch.arange(count) * (2**32 // count + 1)).int().view(F32)
    turns = torch.arange(count // 4, dtype=F64) * 0.6180339887498949 % 1 * 2 - 1
    x = torch.cat([any_bits, *((turns * end).float() for end in (1, 4, 16, 110))])
    return (
        (x,)
        if name in OF_ONE
        else (x, x.view(-1, 8).flip(0).t().flatten().roll(count // 2).where(x.abs() < 2, x.roll(7)))
    )


def edges(name, dtype):
    x = torch.tensor([*EDGES, *(-float(each) for each in EDGES)], dtype=dtype)
    return (x,) if name in OF_ONE else torch.cartesian_prod(x, x).unbind(1)


def ulps(found, exact):
    info, rounded = torch.finfo(found.dtype), exact.to(found.dtype)
    spacing = torch.ldexp(torch.full_like(exact, info.eps / 2), exact.abs().clamp(info.tiny, info.max).frexp()[1])
    agree = (found == rounded) & found.isinf() | (found.isnan() & exact.isnan())
    return ((found.double() - exact).abs() / spacing).nan_to_num(math.inf).masked_fill(agree, 0)


def across_hardware(fn, cases, way="reference"):
    """Entering the mode takes longer than a case does."""
    with overridden(across="hardware") as ran, by(way) as device:
        results = {name: fn(name, [x.to(device) for x in inputs]) for name, inputs in cases.items()}
    assert sum(count for key, count in ran.items() if key.endswith("/formula")) >= len(cases)
    return results


def value(name, inputs):
    return FUNCTIONS[name](*inputs)


def assert_within(most, cases, way):
    for name, found in across_hardware(value, cases, way).items():
        pieces = zip(*(x.split(2**14) for x in (found, *cases[name])), strict=True)
        worst, at = torch.cat([ulps(ours, EXACT[name](*(x.double() for x in given))) for ours, *given in pieces]).max(0)
        print(f"{name}: {worst:.2f} ulps")
        assert worst <= most, f"{name} is {worst:.2f} ulps off at {[x[at].item() for x in cases[name]]}"


def test_within_two_ulps():
    assert_within(2, {name: operands(name, 400) for name in FUNCTIONS}, "reference")


@pytest.mark.thorough
@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_two_ulps_on_many_numbers(name):
    assert_within(2, {name: operands(name, 2**20)}, "C")


def error_in_ulps(found, exact):
    power = (maximum(abs(exact), 2.0**-126).bits() & -(1 << 52)).as_real()
    return abs(found - exact) / power * 2.0**23


@pytest.mark.thorough
def test_sigmoid_which_comes_closest_to_two_ulps_on_every_number_that_matters():
    worst, steps = 0, torch.arange(2**17, dtype=torch.int32)
    first, last = torch.tensor([2.0**-28, 128]).view(torch.int32).tolist()
    for start in range(first, last, len(steps)):
        for x in ((steps + start).view(F32), -(steps + start).view(F32)):
            errors = apply(error_in_ulps, apply(functions.sigmoid, x), x.double().sigmoid_(), dtype=F32, wide=True)
            worst = max(worst, errors.max().item())
    print(f"sigmoid: {worst:.2f} ulps")
    assert worst <= 2


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_every_half_is_rounded_once(dtype):
    assert_within(0.51, {name: [torch.arange(2**16).short().view(dtype)] for name in OF_ONE}, "C")


def with_edges(name, dtype):
    return [torch.cat(x).to(dtype) for x in zip(operands(name, 200), edges(name, F32), strict=True)]


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_edge_values_and_float64_are_pytorchs(dtype):
    cases, info = {name: with_edges(name, dtype) for name in FUNCTIONS}, torch.finfo(dtype)
    for name, found in across_hardware(value, cases).items():
        exact = EXACT[name](*(x.double() for x in cases[name]))
        # PyTorch's own float64 loses digits near some zeros, and far out in the tails.
        rtol, atol = max(4 * info.eps, 1e-12), 1e-15 if name.startswith("logaddexp") else max(info.tiny, 1e-299)
        assert torch.allclose(found, exact.to(dtype), rtol=rtol, atol=atol, equal_nan=True), name
        # The oracle of these two has no one sign for zero.
        if name not in ("sinc", "softshrink"):
            assert torch.equal(found[exact == 0].signbit(), exact[exact == 0].signbit()), name


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_whole_powers_and_their_logarithms_are_exact(dtype):
    places = torch.arange(11 if dtype == F32 else 23, dtype=dtype)
    tens = torch.tensor([float(10 ** int(n)) for n in places], dtype=dtype)
    exponents = torch.arange(-149, 128, dtype=dtype)
    twos = torch.tensor([math.ldexp(1, int(n)) for n in exponents], dtype=dtype)
    with overridden(across="hardware"), by("reference"):
        found = 10**places, tens.log10(), 2**exponents, exponents.exp2(), twos.log2(), torch.pow(-3, places)
    threes = torch.tensor([(-3) ** int(n) for n in places], dtype=dtype)
    for ours, exact in zip(found, (tens, places, twos, twos, exponents, threes), strict=True):
        assert_same_bits(ours, exact)


def with_gradients(name, inputs):
    leaves = [x.clone().requires_grad_(name != "trigamma") for x in inputs]
    result = FUNCTIONS[name](*leaves)
    return result, *(torch.autograd.grad(result, leaves, torch.ones_like(result)) if result.requires_grad else ())


def test_gradients_are_as_accurate_as_pytorchs():
    first, second = Draw("gradients").between(-6, 6, 2, 500)
    cases = {name: [first] if name in OF_ONE else [first, second] for name in FUNCTIONS}
    for name, found in across_hardware(with_gradients, cases).items():
        stock, exact = with_gradients(name, cases[name]), with_gradients(name, [x.double() for x in cases[name]])
        for ours, theirs, best in [*zip(found, stock, exact, strict=True)][1:]:
            assert torch.equal(ours.isfinite(), theirs.isfinite()), name
            errors = [((x - best) / (best.abs() + 1e-2))[theirs.isfinite()].abs().mean() for x in (ours, theirs)]
            assert errors[0] <= 2 * errors[1] + 1e-8, name


@pytest.mark.parametrize("dtype", [F32, F64, BF16], ids=str)
@pytest.mark.parametrize(
    "way",
    [pytest.param("C", marks=THOROUGH), pytest.param("Triton", marks=[THOROUGH, INTERPRETED]), *OTHER_SETS, WAYS[-1]],
)
def test_every_implementation_gives_the_references_bits(way, dtype):
    cases = {name: [x[::3] if way == "Triton" else x for x in with_edges(name, dtype)] for name in FUNCTIONS}
    expected = across_hardware(with_gradients, cases)
    for name, found in across_hardware(with_gradients, cases, way).items():
        for ours, theirs in zip(found, expected[name], strict=True):
            assert_same_bits(ours, theirs)
