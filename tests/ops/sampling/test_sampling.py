"""The backward of grid_sample: against PyTorch in float64, and the kernels against the references."""

import itertools
import os
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from samebits.ops.sampling import grid_sample, splat
from samebits.ops.sampling.reference import grid_sample as reference
from samebits.ops.sampling.reference.grid_sample import MODES, PADDINGS, Sampling
from tests.harness import assert_same_bits, kernels_on_cpu, overridden
from tests.ops.test_opinfo import assert_close, evaluate, info, samples

aten = torch.ops.aten
# Axes, then ATen's mode, padding and align_corners.
OPTIONS = [x for x in itertools.product((2, 3), range(3), range(3), (False, True)) if x[:2] != (3, 2)]
ODD = [torch.nan, torch.inf, -torch.inf, 1e30, -3e9, 1e-42, -0.0, 1.0, -1.0]

interpreted = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1" or not find_spec("triton"), reason="needs Triton's interpreter"
)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the infinities that we feed it


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def draw(size, points, images=2, channels=3, dtype=torch.float64):
    """A gradient, an input and a grid."""
    shapes = (images, channels, *points), (images, channels, *size), (images, *points, len(size))
    return [torch.randn(shape, dtype=torch.float64).to(dtype) for shape in shapes]


def backward(grad, x, grid, *options, wanted=(True, True)):
    op = aten.grid_sampler_2d_backward if x.dim() == 4 else aten.grid_sampler_3d_backward
    return op(grad, x, grid, *(options or (0, 0, False)), wanted)


def ours(*args, **options):
    with overridden(fill_memory=True) as ran:
        found = backward(*args, **options)
    assert ran["grid_sample_backward"] == 1
    return found


def assert_all_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_same_bits(a, b)


def test_opinfo_samples():
    name = "nn.functional.grid_sample"
    for args, kwargs in samples(name, "cpu", torch.float64, grad=True):
        with overridden() as ran:
            found = evaluate(info(name).op, args, kwargs)
        assert ran["grid_sample_backward"]
        torch.testing.assert_close(found, evaluate(info(name).op, args, kwargs), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_matches_pytorch(options):
    axes, *options = options
    for on_lattice in (False, True):
        size, points = torch.randint(1, 6, (2, axes)).tolist()
        grad, x, grid = draw(size, points, channels=int(torch.randint(1, 20, ())))
        # Quarters land on pixels, on the borders between them and on the image's edges.
        grid = (grid * 6).round() / 4 if on_lattice else grid * 2
        expected = backward(grad, x, grid, *options)
        torch.testing.assert_close(ours(grad, x, grid, *options), expected, rtol=1e-12, atol=1e-12)


def tricubic(x, grid, padding, align):
    """Bicubic in each slice, then along the depth. PyTorch's own came with 2.16."""
    (images, channels, depth), places = x.shape[:3], grid.flatten(1, -2)
    sample = partial(F.grid_sample, mode="bicubic", padding_mode=PADDINGS[padding], align_corners=align)
    slices = sample(x.flatten(1, 2), places[:, None, :, :2]).view(images, channels, depth, -1)
    columns = slices.movedim(3, 1).reshape(-1, channels, depth, 1)
    found = sample(columns, F.pad(places[..., 2:], (1, 0)).view(-1, 1, 1, 2))
    return found.view(images, -1, channels).mT.reshape(images, channels, *grid.shape[1:-1])


@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize("padding", range(3))
def test_cubic_in_three_dimensions(padding, align):
    grad, x, grid = draw((4, 3, 5), (2, 3, 4))
    inputs = x.clone().requires_grad_(), grid.clone().requires_grad_()
    expected = torch.autograd.grad(tricubic(*inputs, padding, align), inputs, grad)
    torch.testing.assert_close(ours(grad, x, grid, 2, padding, align), expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_cubic_kernels_in_three_dimensions_give_the_references_bits(device):
    args = draw((4, 3, 5), (1, 2, 3) if device == "cpu" else (9, 7, 11), dtype=torch.float32)
    expected = ours(*args, 2, 1, False)
    with kernels_on_cpu() if device == "cpu" else nullcontext():
        assert_all_same([x.cpu() for x in ours(*(x.to(device) for x in args), 2, 1, False)], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_thousands_of_points_in_one_place_round_once(dtype):
    grad, x, grid = draw((4, 4), (30, 50), channels=9, dtype=dtype)
    args = grad.abs(), x, grid[:, :1, :1].clamp(-0.7, 0.7).expand_as(grid)
    assert_close(ours(*args), backward(*(x.double() for x in args)))


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("padding", range(3))
def test_a_nan_place_gets_and_gives_no_gradient(mode, padding):
    grad, x, grid = draw((3, 4), (1, 5))
    grid[:, 0, 0, 1], grad[..., 0] = torch.nan, torch.inf
    for_input, for_grid = ours(grad, x, grid, mode, padding, False)
    expected = backward(grad[..., 1:], x, grid[:, :, 1:], mode, padding, False)
    torch.testing.assert_close((for_input, for_grid[:, :, 1:]), expected)
    assert not for_grid[:, :, 0].any()


def test_an_infinite_gradient_reaches_its_own_corners_only():
    grad, x, grid = draw((4, 4), (2, 3), images=1)
    grad[0, 1, 0], grid[0, 0] = torch.inf, torch.tensor([[0.1, 0.1], [0.9, -0.4], [5, 0]])
    torch.testing.assert_close(ours(grad, x, grid)[0], backward(grad, x, grid)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_places_are_rounded_as_a_fused_multiply_add_rounds_them(dtype):
    from fractions import Fraction

    values = torch.cat([torch.arange(1, 41, dtype=dtype) / 20.5 - 1, torch.rand(50, dtype=dtype) * 2 - 1])
    exact = [float((Fraction(x) * 41 - 1) / 2) for x in (values + 1).tolist()]
    assert_same_bits(reference._in_pixels(values, 41, False), torch.tensor(exact, dtype=torch.float64).to(dtype))


def test_only_what_is_wanted_is_computed():
    args = draw((3, 4), (2, 5))
    for_input, for_grid = ours(*args)
    with mock.patch.object(grid_sample, "splat", None):
        missing, alone = ours(*args, wanted=(False, True))
    assert missing is None
    assert_same_bits(alone, for_grid)
    assert_all_same(ours(*args, wanted=(True, False)), (for_input, torch.zeros_like(for_grid)))


def test_strides_change_no_bits_and_results_are_contiguous():
    grad, x, grid = draw((3, 4), (2, 5), channels=9, dtype=torch.float32)
    grad = grad[:1, :1, :1, :1].expand_as(grad)
    expected = ours(grad.contiguous(), x, grid)
    for change in (lambda x: x, lambda x: x.mT.contiguous().mT, lambda x: x.movedim(1, 3).contiguous().movedim(3, 1)):
        found = ours(change(grad), change(x), change(grid))
        assert all(x.is_contiguous() for x in found)
        assert_all_same(found, expected)


def test_slabs_of_images_and_channels_change_no_bits(monkeypatch):
    args = draw((3, 4), (6, 5), images=5, channels=7, dtype=torch.float32)
    expected = ours(*args)
    monkeypatch.setattr(grid_sample, "_MOST_POINTS", 60)
    monkeypatch.setattr(splat, "_SCRATCH", 1)
    monkeypatch.setattr(splat, "_FEWEST_CHANNELS", 3)
    assert_all_same(ours(*args), expected)
    assert_all_same(ours(args[0].contiguous(memory_format=torch.channels_last), *args[1:]), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_slabs_of_one_images_points(dtype, monkeypatch):
    args = draw((3, 4), (6, 5), dtype=dtype)
    monkeypatch.setattr(grid_sample, "_MOST_POINTS", 7)
    assert_close(ours(*args), backward(*(x.double() for x in args)))


@pytest.mark.parametrize("empty", [{"images": 0}, {"channels": 0}, {"points": (0, 2)}], ids=str)
def test_empty(empty):
    grad, x, grid = draw(**{"size": (3, 4), "points": (2, 2), **empty})
    assert_all_same(ours(grad, x, grid), (torch.zeros_like(x), torch.zeros_like(grid)))


def test_out_form_and_cudnn_route():
    grad, x, grid = draw((3, 4), (2, 5))
    expected, outs = ours(grad, x, grid, 0, 0, True), {"out0": x.new_empty(0), "out1": x.new_empty(0)}
    with overridden() as ran:
        assert_all_same(aten.grid_sampler_2d_backward.out(grad, x, grid, 0, 0, True, [True, True], **outs), expected)
    assert ran["grid_sample_backward"]
    assert_all_same(grid_sample.cudnn_backward(x, grid, grad)[0], expected)


def test_bad_calls_are_left_to_pytorch():
    grad, x, grid = draw((3, 4), (2, 5))
    good = {"axes": 2, "grad": grad, "input": x, "grid": grid, "mode": 0, "padding": 0}
    volumes = dict(zip(("grad", "input", "grid"), draw((2, 2, 2), (1, 1, 1)), strict=True))
    for bad in (
        {"axes": 3}, {"grad": grad[..., 1:]}, {"grad": grad[:, 1:]}, {"grid": grid[:1]}, {"grid": grid[..., :1]},
        {"grid": grid[0]}, {"grid": grid.float()}, {"grid": grid.to("meta")}, {"input": x[:, :, :0]}, {"mode": 3},
        {"padding": -1}, {**volumes, "axes": 3, "mode": 3},
    ):  # fmt: skip
        assert grid_sample.backward(**good | bad, align_corners=False, wanted=(True, True)) is None, bad


@pytest.mark.parametrize(("size", "mode"), [((3, 4), "bilinear"), ((3, 4), "bicubic"), ((2, 3, 2), "bilinear")])
def test_second_derivatives(size, mode):
    _, x, grid = draw(size, size, images=1, channels=2)
    inputs = x.requires_grad_(), (grid / 2).requires_grad_()

    def call(x, grid):
        return F.grid_sample(x, grid, mode, align_corners=False)

    try:
        torch.autograd.grad(torch.autograd.grad(call(*inputs).sum(), inputs, create_graph=True)[1].sum(), inputs)
    except RuntimeError as error:
        assert "not implemented" in str(error)
        pytest.skip("this PyTorch has no second derivative")
    with overridden() as ran:
        assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)
    assert ran["grid_sample_backward"]


@interpreted
@pytest.mark.parametrize("options", [x for x in OPTIONS if x[0] == 2 or x[2:] == (2, False)], ids=str)
def test_kernels_read_where_the_references_do(options):
    from samebits.ops.sampling.kernels import grid_sample as kernels

    axes, mode, padding, align = options
    how, size = Sampling(MODES[mode], PADDINGS[padding], align), (2, 1, 3)[-axes:] if align else (2, 3, 5)[-axes:]
    dtype = (torch.float32, torch.float64, torch.float16)[(mode + padding + align) % 3]
    grad, x, grid = draw(size, (1,) * (axes - 1) + (30,), dtype=dtype)
    grad, grid = grad.flatten(2), grid.flatten(1, -2) * 2
    grid[0] = (grid[0] * 5).round() / 5
    grid[1, : len(ODD), 0] = grid[1, -len(ODD) :, 1] = torch.tensor(ODD)
    found, expected = kernels.locate(grid, size, how), reference.locate(grid, size, how)
    assert [x is None for x in found] == [x is None for x in expected]
    assert_all_same([x for x in found if x is not None], [x for x in expected if x is not None])
    if how.mode != "nearest":
        found, expected = torch.empty_like(grid), torch.empty_like(grid)
        kernels.grid_gradient(found, grad, x, grid, how)
        reference.grid_gradient(expected, grad, x, grid, how)
        assert_same_bits(found, expected)


@interpreted
@pytest.mark.parametrize("mode", [0, 1])
def test_kernels_with_several_blocks_chunks_and_slabs(mode, monkeypatch):
    monkeypatch.setattr("samebits.ops._core.reference.order.CHUNK", 4)
    monkeypatch.setattr("samebits.ops.sampling.kernels.splat.BLOCK", 4)
    monkeypatch.setattr(splat, "_SCRATCH", 1)
    monkeypatch.setattr(splat, "_FEWEST_CHANNELS", 8)
    grad, x, grid = draw((1, 2), (1, 12), images=1, channels=9, dtype=torch.float32)
    grid[:, :, 5:] /= 9
    args = grad, x, grid, mode, 0, False
    expected = ours(*args)
    with kernels_on_cpu():
        assert_all_same(ours(*args), expected)
