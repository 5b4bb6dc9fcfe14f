"""Resizing, pooling and padding on random geometry: against PyTorch in float64, and kernels against references."""

import importlib.util
import os
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from samebits.ops._core.draws import Draw
from tests.harness import assert_same_bits, kernels_on_cpu, overridden

aten = torch.ops.aten
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton")
EXAMPLES = int(os.environ.get("SAMEBITS_EXAMPLES", 5))
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in masked lanes


def sizes(rank, most=None):
    return st.tuples(*[st.integers(1, most or (40, 12, 6)[rank - 1])] * rank)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def check(op, fn, spatial, data, tolerance=4):
    leading = data.draw(st.sampled_from([(1, 1), (2, 3), (3, 3)]))
    arrange = data.draw(st.sampled_from([torch.clone, channels_last, lambda x: x.mT.contiguous().mT]))
    draw = Draw("windows")
    x = draw.index(*leading, *spatial, size=50, skewed=False).float()
    try:
        upstream = draw.values(*fn(x).shape)
    except RuntimeError:
        assume(False)

    def gradient(dtype=torch.float32, arrange=torch.clone):
        leaf = arrange(x.to(dtype)).requires_grad_()
        return torch.autograd.grad(fn(leaf), leaf, arrange(upstream.to(dtype)))[0]

    with overridden() as ran:
        ours, wide = gradient(), gradient(torch.float64)
    assert ran[op] == 2
    exact = gradient(torch.float64)
    torch.testing.assert_close(wide, exact, rtol=1e-12, atol=1e-12)
    assert (ours - exact).norm() <= 2 * (gradient() - exact).norm() + tolerance * 2**-23 * upstream.norm()
    with overridden(fill_memory=True), kernels_on_cpu() if INTERPRETED else nullcontext():
        assert_same_bits(gradient(arrange=arrange), ours)


@pytest.mark.parametrize(
    ("mode", "rank", "antialias"),
    [
        ("linear", 1, False),
        ("trilinear", 3, False),
        *((m, 2, a) for m in ("bilinear", "bicubic") for a in (False, True)),
    ],
)
@settings(max_examples=EXAMPLES)
@given(data=st.data(), corners=st.booleans(), by_factor=st.booleans())
def test_interpolate(mode, rank, antialias, data, corners, by_factor):
    spatial = data.draw(sizes(rank))
    if by_factor:
        factors = data.draw(st.tuples(*[st.sampled_from([0.3, 0.5, 1.0, 1.7, 2.5])] * rank))
        # Where a size stays although its factor is not 1, PyTorch's CPU and GPU kernels differ. Ours follows the GPU.
        assume(all(int(n * factor) != n or factor == 1 for n, factor in zip(spatial, factors, strict=True)))
    to = {"scale_factor": factors} if by_factor else {"size": data.draw(sizes(rank))}
    options = {"mode": mode, "align_corners": corners, "antialias": antialias}
    check("interpolate_backward", lambda x: F.interpolate(x, **to, **options), spatial, data, tolerance=32)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@settings(max_examples=2 * EXAMPLES)
@given(data=st.data(), rank=st.integers(1, 3))
def test_pad(mode, data, rank):
    spatial = data.draw(sizes(rank))
    # PyTorch's CPU kernels go wrong if cropping leaves nothing of the input.
    pads = [
        data.draw(st.integers(-((n - 1) // 2), n - 1 if mode == "reflect" else 4)) for n in spatial[::-1] for _ in "lr"
    ]
    check("pad_backward", lambda x: F.pad(x, pads, mode), spatial, data)


@pytest.mark.parametrize("how", ["avg", "max"])
@settings(max_examples=2 * EXAMPLES)
@given(data=st.data(), rank=st.integers(2, 3))
def test_adaptive_pool(how, data, rank):
    to = data.draw(sizes(rank, 5 if rank == 3 else 9))
    pool = getattr(aten, f"_adaptive_avg_pool{rank}d" if how == "avg" else f"adaptive_max_pool{rank}d")
    fn = (lambda x: pool(x, to)) if how == "avg" else (lambda x: pool(x, to)[0])
    check(f"adaptive_{how}_pool_backward", fn, data.draw(sizes(rank)), data)


@pytest.mark.parametrize("how", ["avg", "max"])
@settings(max_examples=2 * EXAMPLES)
@given(data=st.data(), kernel=sizes(3, 3), stride=sizes(3, 3), ceil_mode=st.booleans())
def test_sliding_pool(how, data, kernel, stride, ceil_mode):
    padding = [data.draw(st.integers(0, k // 2)) for k in kernel]
    if how == "avg":
        options = {
            "count_include_pad": data.draw(st.booleans()),
            "divisor_override": data.draw(st.sampled_from([None, 3])),
        }
    else:
        options = {"dilation": [data.draw(st.integers(1, 2)) for _ in kernel]}
    pool = getattr(F, f"{how}_pool3d")
    spatial = [n + 2 for n in data.draw(sizes(3, 5))]
    check(
        f"{how}_pool3d_backward",
        lambda x: pool(x, kernel, stride, padding, ceil_mode=ceil_mode, **options),
        spatial,
        data,
    )


@settings(max_examples=2 * EXAMPLES)
@given(data=st.data(), rank=st.integers(2, 3), shift=st.sampled_from([0, 0.25, 0.75, 1 - 2**-10]))
def test_fractional_pool(data, rank, shift):
    kernel, to = data.draw(sizes(rank, 3)), data.draw(sizes(rank, 5))
    # Steps that floats hold exactly, so that float32 and float64 lay the same windows.
    spatial = [
        k + max(1, (n - 1) * data.draw(st.sampled_from([2, 3, 5])) // 2 + 1) for k, n in zip(kernel, to, strict=True)
    ]
    to = [n if n != 4 else 3 for n in to]
    pool = getattr(F, f"fractional_max_pool{rank}d")

    def fn(x):
        return pool(x, kernel, to, _random_samples=x.new_full((*x.shape[:2], rank), shift))

    check("fractional_max_pool_backward", fn, spatial, data)


def backward_calls(grad_last, input_last, device):
    def make(size, rank, last, dtype=torch.float32):
        x = torch.zeros(2, 3, *[size] * rank, dtype=dtype, device=device)
        return channels_last(x) if last else x

    for rank in (2, 3):
        grad, x = make(6, rank, grad_last), make(8, rank, input_last)
        winners = make(6, rank, grad_last, torch.int64)
        resizes = ["upsample_bilinear2d", "upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"]
        for name in resizes if rank == 2 else ["upsample_trilinear3d"]:
            yield name, grad, [6] * rank, list(x.shape), False
        for name in ("reflection", "replication"):
            yield f"{name}_pad{rank}d", grad, x, [-1] * 2 * rank
        yield f"_adaptive_avg_pool{rank}d", grad, x
        yield f"adaptive_max_pool{rank}d", grad, x, winners
        if rank == 2:
            yield "fractional_max_pool2d", grad, x, [2, 2], [6, 6], winners
    yield "avg_pool3d", grad, x, [3] * 3, [1] * 3, [0] * 3, False, True, None
    yield "max_pool3d_with_indices", grad, x, [3] * 3, [1] * 3, [0] * 3, [1] * 3, False, winners


@pytest.mark.parametrize(("grad_last", "input_last"), [(True, False), (False, True)])
def test_memory_formats_are_those_that_compiled_code_expects_of_a_gpu(grad_last, input_last):
    def strides(device):
        calls = backward_calls(grad_last, input_last, device)
        return {name: getattr(aten, f"{name}_backward")(*args).stride() for name, *args in calls}

    if not torch.backends.cuda.is_built():
        pytest.skip("fake CUDA tensors need a CUDA build")
    with FakeTensorMode():
        expected = strides("cuda")
    with overridden() as ran:
        assert strides("cpu") == expected
    assert ran.total() == 2 * len(expected)


def test_out_forms_give_the_same_bits():
    for name, grad, *args in backward_calls(False, False, "cpu"):
        grad, op = Draw(name).values(*grad.shape), getattr(aten, f"{name}_backward")
        out = torch.empty(0)
        with overridden() as ran:
            expected = op(grad, *args)
            if name.startswith("_adaptive"):
                assert op.out(grad, *args, out=out) is out
            else:
                assert op.grad_input(grad, *args, grad_input=out) is out
        assert ran.total() == 4, name
        assert_same_bits(out, expected)


def test_a_gradient_of_the_wrong_shape_is_pytorchs_to_refuse():
    for name, grad, *args in backward_calls(False, False, "cpu"):
        if "adaptive" not in name and name != "fractional_max_pool2d":
            with overridden() as ran, pytest.raises(RuntimeError):
                getattr(aten, f"{name}_backward")(grad[..., 1:], *args)
            assert not ran


@pytest.mark.parametrize("width", [3, 9], ids=["neighbours", "scatter"])
def test_a_winner_in_the_padding_gets_nothing(width):
    """Compiled code gives such a one, as a flat position that may be negative or lie in another window."""
    x, window = Draw("padding").values(1, 1, 5, 5, 6), ([width] * 3, [1] * 3, [width // 2] * 3, [1] * 3, False)
    out, winners = aten.max_pool3d_with_indices(x, *window)
    grad = Draw("strays").index(*out.shape, size=9).float() + 1
    strays = winners.clone()
    strays[..., 0, 0, 0], strays[..., 0, 1, 0], strays[..., 4, 4, 5] = -43, 5, 150
    expected = aten.max_pool3d_with_indices_backward(grad * (strays == winners), x, *window, winners)
    for code in (nullcontext(), kernels_on_cpu() if INTERPRETED and width == 3 else nullcontext()):
        with overridden() as ran, code:
            assert_same_bits(aten.max_pool3d_with_indices_backward(grad, x, *window, strays), expected)
        assert bool(ran["max_pool3d_backward/gather"]) == (width == 3)


def test_a_winner_outside_the_plane_is_an_error():
    x, grad = torch.zeros(1, 1, 4, 4), torch.ones(1, 1, 2, 2)
    with overridden(), pytest.raises(IndexError, match="16 is out of bounds"):
        aten.adaptive_max_pool2d_backward(grad, x, torch.full(grad.shape, 16))
