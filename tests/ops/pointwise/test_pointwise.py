"""Elementwise ops on a CPU across batches: no position matters, and all else is as in PyTorch."""

import contextlib
import itertools
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import samebits
from samebits.errors import UnsupportedError
from samebits.ops._core.draws import BF16, C64, F16, F32, F64, Draw
from samebits.runtime import dispatch
from tests.harness import assert_same_bits, canonical, counting, references_on_cpu

ACTIVATIONS = {
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu by tanh": partial(F.gelu, approximate="tanh"),
    "mish": F.mish,
    "softplus": partial(F.softplus, beta=2, threshold=9),
    "selu": F.selu,
    "glu": lambda x: F.glu(torch.stack([x.flip(0), x]), 0)[0],
}
SPECIAL = [0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-40, -1e-40, 1e30, -1e30, 1.0, -200.0]


def across_batches():
    return samebits.reproducible(across="batches")


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, F32) for name in ACTIVATIONS), ("silu", BF16), ("glu", F16)], ids=str
)
def test_an_activation_against_its_reference_and_float64(name, dtype):
    fn, draw = ACTIVATIONS[name], Draw(name)
    x = torch.cat([draw.between(-12, 12, 9000), draw.values(2000), torch.tensor(SPECIAL)]).to(dtype)
    exact = fn(x.double())
    with across_batches(), counting() as ran:
        ours = fn(x)
        with references_on_cpu():
            assert_same_bits(ours, fn(x))
    assert ran["activation/elementary"] == 2
    info = torch.finfo(dtype)
    # In float64 too, PyTorch's GELU cancels in the left tail. Its form by tanh magnifies the argument's rounding.
    slack = {"gelu": 1e-15, "gelu by tanh": 1e-8}.get(name, info.tiny * info.eps * 4)
    rtol = max(info.eps / 2, 4 * torch.finfo(F32).eps) * 1.001
    torch.testing.assert_close(ours.double(), exact, rtol=rtol, atol=slack, equal_nan=True)
    zero = x == 0
    assert torch.equal(ours[zero].signbit(), exact[zero].signbit())


def test_gradients_flow():
    x = Draw("gradients").between(0.1, 3, 50).requires_grad_()

    def gradient():
        return torch.autograd.grad((F.gelu(x) * torch.sigmoid(x) ** 0.3 + F.silu(x * 2, inplace=True)).sum(), x)

    with across_batches():
        ours = gradient()
    torch.testing.assert_close(ours, gradient())


def outcomes():
    """What each of many calls gives, in all its forms, or its error."""
    draw = Draw("forms")
    x, y = draw.between(0.5, 3, 2, 3, 4, 5), draw.between(0.5, 3, 2, 3, 4, 5)
    last, whole = x.contiguous(memory_format=torch.channels_last), (x * 100).to(torch.int16)
    ones = [x, last, x.mT, x[..., ::2], x[:, :1].expand(2, 3, 4, 5), x[0, 0, 0, 0], x[:0], x.double(), whole, x.to(C64)]
    calls = [partial(fn, a) for fn in (torch.sigmoid, F.silu, F.gelu, F.glu, torch.sinh, torch.abs) for a in ones]
    others = [y, y[0, :, :1], y[0, 0, 0, 0].double(), y[:, :2], y.bfloat16(), y.to(C64).conj(), 0.3, 3, 2j, True]
    for fn in (torch.pow, torch.mul, torch.remainder, partial(torch.add, alpha=3), torch.floor_divide):
        calls += [partial(fn, a, b) for a in (last, x.bfloat16(), x[0, 0, 0, 0].half(), whole) for b in others]
    calls += [partial(torch.pow, 2, x), partial(torch.clamp, x, None, y), partial(torch.rsub, x.half(), 1, alpha=2)]
    calls += [partial(F.gelu, x, approximate="other"), partial(F.softplus, x, 1e300), partial(F.glu, x, 7)]
    for fn in (torch.sigmoid, torch._C._nn.gelu, torch.sinh, torch.rsqrt, partial(torch.atan2, other=y)):
        for out in (x[:0], x[0], x.mT.contiguous().mT, x.double(), whole):
            calls.append(lambda fn=fn, out=out: fn(last, out=out.clone()))
        calls += [lambda fn=fn: fn(a := x.clone(), out=a), lambda fn=fn: fn(a := x.clone(), out=a.view(a.shape))]
        calls += [lambda fn=fn: fn(x, out=x[:1].clone().expand(x.shape))]
    for name, a, b in itertools.product(("pow_", "mul_"), (x, x[0], x.to(C64), whole), (y.double(), 0.3, 2j)):
        calls.append(lambda name=name, a=a, b=b: getattr(a.clone(), name)(b))
    calls += [lambda: F.silu(x.clone()[..., ::2], inplace=True), lambda: whole.clone().sigmoid_()]
    calls += [lambda: torch.sigmoid((a := x.flatten().clone())[1:], out=a[:-1])]
    for call in calls:
        try:
            yield call, call()
        except (RuntimeError, TypeError, IndexError) as error:
            yield call, type(error)


@pytest.mark.filterwarnings("ignore:An output with one or more", "ignore:.*support is experimental")
def test_dtypes_layouts_outputs_and_errors_are_pytorchs():
    with across_batches(), counting() as ran:
        ours = [*outcomes()]
    below = [*outcomes()]
    with dispatch.overrides_removed():
        stock = [*outcomes()]
    assert ran["activation"] > 20 and ran["elementwise"] > 100
    for at, ((call, found), (_, passed_on), (_, expected)) in enumerate(zip(ours, below, stock, strict=True)):
        if isinstance(expected, type):
            assert found is passed_on is expected, (at, call)
            continue
        assert_same_bits(passed_on, expected)
        assert isinstance(found, torch.Tensor), (at, call)
        loose = {"rtol": 0.02, "atol": 0} if expected.dtype in (BF16, F16, torch.complex32) else {}
        torch.testing.assert_close(found, expected, equal_nan=True, **loose, msg=lambda text, at=at: f"{at}: {text}")
        assert found.squeeze().stride() == expected.squeeze().stride() or not found.numel(), (at, call)


def test_numbers_pass_through_outside_the_level():
    def results():
        numbers = 0.0, -0.0, 1, 1.0, True, 0.3, 300, 2**63
        tensors = [torch.ones(shape, dtype=dtype) for shape in ((), (2,)) for dtype in (torch.uint8, BF16, F64)]
        return [fn(x, n) for fn in (torch.mul, torch.add, torch.div) for x in tensors for n in numbers] + [
            tensors[0] * 1j
        ]

    with across_batches():
        pass
    with torch.inference_mode():
        passed_on = results()
    with dispatch.overrides_removed():
        for found, expected in zip(passed_on, results(), strict=True):
            assert_same_bits(found, expected)


def test_a_complex_lerp_is_refused():
    x = torch.ones(3, dtype=C64)
    with across_batches(), pytest.raises(UnsupportedError, match="lerp with complex weights"):
        torch.lerp(x, x, x)


def elementwise_ops():
    """Each overload that PyTorch marks so, with values for its arguments. None stands for a tensor."""
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if not name.startswith("aten::") or any(word in name for word in ("backward", "polynomial", "zeta")):
            continue
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        kinds = {x.name: str(x.type) for x in op._schema.arguments if x.name == "alpha" or not x.has_default_value()}
        if torch.Tag.pointwise in op.tags and not op._schema.is_mutable and {*kinds.values()} <= {"Tensor", "number"}:
            yield op, {name: None if kind == "Tensor" else 0.3 for name, kind in kinds.items()}


def dependent_on_position():
    draw, found = Draw("positions"), set()
    special = torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2).T
    operands = {
        dtype: [draw.between(-4, 4, 1024, dtype=dtype.to_real()).to(dtype) for _ in range(3)]
        for dtype in (F32, F64, BF16, F16, C64)
    }
    for dtype, tensors in operands.items():
        for x, values in zip(tensors, special, strict=False):
            x[: len(values)] = x[: len(values)] if dtype == C64 else values
            x += 1j * x.flip(0) if dtype == C64 else -0.0
    for (op, arguments), tensors in itertools.product(elementwise_ops(), operands.values()):
        results = []
        # Whole vectors, a scalar loop over strides, and rows that are shorter than a vector.
        for width, gap in ((1024, 0), (1, 1), (4, 1)):
            laid = (F.pad(x.view(-1, width), (0, gap))[:, :width] for x in tensors)
            with contextlib.suppress(RuntimeError, TypeError, StopIteration):
                result = op(**{name: value or next(laid) for name, value in arguments.items()})
                results.append(canonical(torch.as_tensor(result[0] if isinstance(result, tuple) else result)))
        if not all(torch.equal(result, results[0]) for result in results):
            found.add(f"{op} in {tensors[0].dtype}")
    return found


def test_no_elementwise_op_depends_on_position():
    with warnings.catch_warnings(action="ignore"):
        stock = dependent_on_position()
        with across_batches():
            assert not dependent_on_position()
    assert len(stock) > 20 or torch.backends.cpu.get_cpu_capability() == "DEFAULT"
