"""Convolutions' gradients across hardware: right, and with the reference's bits in every kernel."""

import os
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

from samebits import ops
from samebits.errors import UnsupportedError
from samebits.ops._core.draws import Draw
from samebits.ops.conv.cpu import filters as cpu_kernels
from tests.harness import instruction_sets, kernels_on_cpu, overridden, references_on_cpu, using_instructions
from tests.ops.conv.calls import drawn, moved
from tests.ops.portable import assert_all_same, assert_right, with_gradients

interpreted = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="the GPU runs these kernels instead")


def convolution(args):
    return lambda *tensors: torch.convolution(*tensors, *args[3:]), *args[:3]


def small_calls(seeds, most, **options):
    found = (drawn(seed, **options) for seed in seeds)
    return [convolution(args) for args in found if args[1].numel() <= most]


def check_against_references(calls):
    for call in calls:
        found = assert_right(*call, ran="convolution_backward", ulps=16)
        with overridden(across="hardware"), references_on_cpu():
            assert_all_same(found, with_gradients(*call))


def test_any_call_is_right_and_has_the_references_bits():
    check_against_references(small_calls(range(12), 500))


@pytest.mark.thorough
@pytest.mark.parametrize("instructions", instruction_sets())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_every_type_and_instruction_set(dtype, instructions):
    with using_instructions(instructions), ExitStack() as fresh:
        for kernel in (cpu_kernels._by_products, cpu_kernels._by_lanes, cpu_kernels._add_segments):
            fresh.enter_context(mock.patch.object(kernel, "_loaded", {}))
        check_against_references(small_calls(range(30), 6000, dtype=dtype, widths=(1, 3, 4, 19, 70)))


def in_segments(outputs, channels_last=False):
    """With several segments, of which some begin inside a sample."""
    draw, format = Draw("segments"), torch.channels_last if channels_last else torch.contiguous_format
    x, weight = draw.values(3, 4, 10 if outputs > 3 else 70, 37), draw.values(outputs, 4, 2, 1)
    return F.conv2d, x.contiguous(memory_format=format), weight.contiguous(memory_format=format)


@pytest.mark.parametrize("outputs", [1, 5])
def test_segments_in_either_memory_format(outputs):
    check_against_references([in_segments(outputs)])
    with overridden(across="hardware"):
        first, last = (with_gradients(*in_segments(outputs, each)) for each in (False, True))
    assert_all_same(first, last)
    assert all(x.is_contiguous(memory_format=torch.channels_last) for x in last)


@interpreted
@pytest.mark.thorough
def test_interpreted_kernels_have_the_cpus_bits():
    from samebits.ops.conv.kernels import filters, implicit
    from tests.interpreter import fused_multiply_adds

    calls = [in_segments(5), in_segments(5, True), in_segments(1, True), *small_calls(range(24), 150)]
    for at, call in enumerate([*calls, *small_calls(range(5), 60, dtype=torch.float64)]):
        in_64_bits = mock.patch.object(filters, "NARROW", 0 if at % 2 else filters.NARROW)
        with overridden(across="hardware", fill_memory=True), in_64_bits:
            expected = with_gradients(*call)
            with kernels_on_cpu(), fused_multiply_adds(), mock.patch.object(implicit, "MOST_PACKED_BYTES", 8000):
                assert_all_same(with_gradients(*call), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_gpu_has_the_cpus_bits_and_strides(dtype):
    calls = [in_segments(1), in_segments(5, True), *small_calls(range(24), 10**6, widths=(1, 3, 4, 19, 70, 130))]
    for fn, *tensors in calls:
        with overridden(across="hardware"):
            on_cpu, on_gpu = (with_gradients(fn, *moved(tensors, device, dtype)) for device in ("cpu", "cuda"))
        assert_all_same(on_gpu, on_cpu)
        assert [x.is_contiguous() for x in on_gpu] == [x.is_contiguous() for x in on_cpu]


def test_output_padding_that_no_input_feeds():
    draw = Draw("padding")
    x, weight = draw.values(2, 4, 5), draw.values(4, 4, 1)
    assert_right(lambda *args: F.conv_transpose1d(*args, None, 1, 0, 1, 1, 2), x, weight, ran="convolution_backward")


def test_second_derivatives():
    def penalty(x, weight):
        result = F.conv2d(x, weight, stride=2, padding=1, groups=2)
        to_input, to_weight = torch.autograd.grad(result, (x, weight), result, create_graph=True)
        return torch.cat([to_input.flatten(), to_weight.flatten()])

    draw = Draw("second")
    assert_right(penalty, draw.values(2, 4, 6, 5), draw.values(8, 2, 3, 3), ran="convolution_backward")


def test_an_infinity_reaches_only_its_own_channels():
    x, weight = torch.ones(1, 5, 70), torch.ones(6, 5, 1)
    x[0, 2, 69] = torch.inf
    *_, to_weight = assert_right(F.conv1d, x, weight, ran="convolution_backward")
    assert to_weight.isinf().nonzero()[:, 1].tolist() == [2] * 6


def test_empty_bad_and_unknown_calls():
    x, weight = torch.ones(2, 3, 5), torch.ones(4, 3, 2)
    with overridden(across="hardware"):
        assert not with_gradients(F.conv1d, x[:0], weight)[2].any()
        with pytest.raises(RuntimeError, match="to have 3 channels"):
            F.conv1d(x[:, :2], weight)
        with pytest.raises(UnsupportedError, match="slow_conv_dilated2d"):
            torch.ops.aten.slow_conv_dilated2d(x[..., None], weight[..., None], (2, 1))


@pytest.mark.parametrize("bounds", [None, torch.tensor([0, 2, 2, 9])])
def test_the_causal_convolution_is_a_depthwise_one(bounds):
    draw, fn = Draw("causal"), partial(ops.causal_conv1d, activation="silu", cu_seqlens=bounds)
    assert_right(fn, draw.values(1, 3, 9), draw.values(3, 4), draw.values(3), ran="convolution_backward")
