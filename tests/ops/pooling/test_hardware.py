"""Pooling, resizing, padding and sampling across hardware: right, and with one result from every kernel."""

import os
from functools import partial
from itertools import product

import pytest
import torch
from torch.nn import functional as F

from samebits.ops._core.draws import Draw
from tests.harness import assert_same_bits, kernels_on_cpu, overridden, references_on_cpu
from tests.ops.portable import assert_all_same, assert_right, with_gradients

interpreted = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="the GPU runs these kernels instead")
LINE, IMAGE, VOLUME = (2, 3, 11), (2, 3, 7, 9), (1, 2, 4, 5, 6)


def resize(*args, **options):
    return "interpolate", lambda x: F.interpolate(x, *args, **options)


def warp(mode, padding):
    def fn(x):
        grid = Draw("grid").between(-1.3, 1.3, len(x), *[3] * (x.dim() - 2), x.dim() - 2, dtype=torch.bfloat16)
        return F.grid_sample(x, grid.to(x), mode, padding, False)

    return "grid_sample", fn


CALLS = {
    "max 1d": (LINE, "max_pool", lambda x: F.max_pool1d(x, 3, 2, 1)),
    "max 2d, dilated": (IMAGE, "max_pool", lambda x: F.max_pool2d(x, (3, 2), (2, 1), 1, 2, True)),
    "max 2d, no batch": (LINE, "max_pool", lambda x: F.max_pool2d(x, 2)),
    "max 3d": (VOLUME, "max_pool", lambda x: F.max_pool3d(x, 3, 2, 1)),
    "adaptive max": (IMAGE, "max_pool", lambda x: F.adaptive_max_pool2d(x, (3, 11))),
    "average": (IMAGE, "avg_pool", lambda x: F.avg_pool2d(x, 3, 1, 1)),
    "average, overhanging": (IMAGE, "avg_pool", lambda x: F.avg_pool2d(x, (2, 3), (2, 4), (0, 1), True)),
    "average 3d, inside": (VOLUME, "avg_pool", lambda x: F.avg_pool3d(x, 3, 2, 1, count_include_pad=False)),
    "average, divisor": (IMAGE, "avg_pool", lambda x: F.avg_pool2d(x, 2, divisor_override=-3)),
    "area": (VOLUME, "avg_pool", lambda x: F.interpolate(x, (3, 2, 7), mode="area")),
    "nearest, doubled": (IMAGE, *resize(scale_factor=2)),
    "nearest": (VOLUME, *resize((3, 8, 7))),
    "nearest exact": (LINE, *resize(5, mode="nearest-exact")),
    "linear": (LINE, *resize(30, mode="linear", align_corners=True)),
    "bilinear": (IMAGE, *resize(scale_factor=(1.7, 0.6), mode="bilinear")),
    "trilinear": (VOLUME, *resize((4, 7, 3), mode="trilinear")),
    "bicubic": (IMAGE, *resize((12, 4), mode="bicubic")),
    "antialiased": (IMAGE, *resize((2, 13), mode="bilinear", antialias=True)),
    "reflect": (IMAGE, "pad_backward", partial(F.pad, pad=(8, 7, -2, 3), mode="reflect")),
    "replicate": (VOLUME, "pad_backward", partial(F.pad, pad=(2, -1, 0, 3, 1, 1), mode="replicate")),
    "sample": (VOLUME, *warp("bilinear", "border")),
    "sample nearest": (IMAGE, *warp("nearest", "zeros")),
    "sample bicubic": (IMAGE, *warp("bicubic", "reflection")),
}
each_call = pytest.mark.parametrize("name", CALLS)
each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@each_call
def test_right_in_any_memory_format_and_on_the_slow_path(name):
    shape, op, fn = CALLS[name]
    x = Draw(name).between(-1, 1, *shape)
    found = assert_right(fn, x, ran=op, ulps=32)
    with overridden(across="hardware"):
        assert_all_same(with_gradients(fn, channels_last(x)), found)
        with references_on_cpu():
            assert_all_same(with_gradients(fn, x), found)


def with_special_values(name, dtype):
    shape, _, fn = CALLS[name]
    x = Draw(name).values(*shape, dtype=dtype, special=60)
    return [(fn, x), (fn, channels_last(x))]


@interpreted
@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@each_type
@each_call
def test_interpreted_kernels_and_references_have_the_bits_of_c(name, dtype):
    for call in with_special_values(name, dtype):
        with overridden(across="hardware", fill_memory=True):
            expected = with_gradients(*call)
            for way in (kernels_on_cpu, references_on_cpu):
                with way():
                    assert_all_same(with_gradients(*call), expected)


@pytest.mark.gpu
@each_type
@each_call
def test_a_gpu_has_the_cpus_bits_and_strides(name, dtype):
    for fn, x in with_special_values(name, dtype):
        with overridden(across="hardware"):
            on_cpu, on_gpu = with_gradients(fn, x), with_gradients(fn, x.cuda())
        assert_all_same(on_gpu, on_cpu)
        assert [each.is_contiguous() for each in on_gpu] == [each.is_contiguous() for each in on_cpu]


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.thorough)])
def test_any_grid_has_the_references_bits(dtype):
    draw = Draw("grid")
    x, grid = draw.values(2, 2, 1, 6, dtype=dtype), draw.values(2, 20, 15, 2, dtype=dtype, special=200)
    for modes in product(("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection"), (False, True)):
        with overridden(across="hardware"):
            found = F.grid_sample(x, grid, *modes)
            with references_on_cpu():
                assert_same_bits(found, F.grid_sample(x, grid, *modes))


def test_the_first_of_the_largest_wins_or_the_last_nan():
    nan, inf = torch.nan, torch.inf
    x = torch.tensor([[[1, 3, 3, -0.0, 0.0, -1, nan, 9, nan, -inf, -inf, -inf]]])
    with overridden(across="hardware") as ran:
        values, winners = F.max_pool1d(x, 3, return_indices=True)
        assert_same_bits(F.max_pool1d(x, 3), values)
    assert ran["max_pool"] == 2 and winners.flatten().tolist() == [1, 3, 8, 9]
    assert_same_bits(values, x.gather(2, winners))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_bytes_are_resized_as_floats_and_rounded(mode):
    image, fn = (
        Draw(mode).index(*IMAGE, size=256).byte(),
        partial(F.interpolate, size=(5, 12), mode=mode, antialias=True),
    )
    with overridden(across="hardware"):
        ours, floats = fn(image), fn(image.float())
    assert_same_bits(ours, floats.clamp(0, 255).round().byte())


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: F.max_pool2d(x, 2, padding=2), "pad should be at most half"),
        (lambda x: F.avg_pool2d(x, 20), "too small"),
        (lambda x: F.interpolate(x, (0, 3), mode="bilinear"), "should be greater than 0"),
    ],
)
def test_bad_calls_raise_pytorchs_errors(fn, message):
    with overridden(across="hardware"), pytest.raises(RuntimeError, match=message):
        fn(torch.ones(IMAGE))
