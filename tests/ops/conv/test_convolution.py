"""Convolutions across batches: right, in PyTorch's memory format, and with the reference's bits in every kernel."""

import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import samebits
from samebits.ops.conv.cpu import convolution as cpu_kernels
from tests.harness import (
    DEVICES,
    assert_same_bits,
    counting,
    instruction_sets,
    kernels_on_cpu,
    references_on_cpu,
    using_instructions,
)
from tests.ops.conv.calls import drawn, moved

aten = torch.ops.aten
SHAPES = int(os.environ.get("SHAPES", "60"))
each_device = pytest.mark.parametrize("device", DEVICES)


def across_batches():
    return samebits.reproducible(across="batches")


def assert_near_float64(actual, args):
    exact = torch.convolution(*moved(args, "cpu", torch.float64))
    lost = 16 * min(torch.finfo(actual.dtype).eps, 2**-23) * float(exact.abs().max())
    torch.testing.assert_close(actual.cpu().double(), exact, rtol=torch.finfo(actual.dtype).eps / 2, atol=lost)


def test_any_call_is_right_and_has_the_references_bits():
    for seed in range(SHAPES):
        args = drawn(seed)
        with across_batches(), counting() as ran:
            ours = torch.convolution(*args)
            with references_on_cpu():
                assert_same_bits(ours, torch.convolution(*args))
        assert ran["convolution"] == 2
        assert_near_float64(ours, args)
        if ours.dim() < 5:  # In 3-D, PyTorch's own format depends on the size.
            assert torch.convolution(*args).is_contiguous() == ours.is_contiguous(), seed


@pytest.mark.parametrize(
    ("dtype", "instructions"),
    [
        (torch.float64, instruction_sets()[-1]),
        *zip((torch.float16, torch.bfloat16), instruction_sets()[:2], strict=False),
    ],
)
def test_other_types_and_instruction_sets_have_the_references_bits(dtype, instructions):
    with using_instructions(instructions), mock.patch.object(cpu_kernels._by_positions, "_loaded", {}):
        for seed in (seed for seed in range(SHAPES // 3) if seed % 4):
            args = drawn(seed, dtype, widths=(2, 7, 19), transposes=False)
            with across_batches():
                ours = torch.convolution(*args)
                with references_on_cpu():
                    assert_same_bits(ours, torch.convolution(*args))
            assert_near_float64(ours, args)


@pytest.mark.parametrize("device", DEVICES)
def test_long_sums_restart_their_chains(device):
    for channels, groups, transposed in ((150, 1, False), (19, 3, False), (70, 1, True), (5, 1, False)):
        x = torch.randn(1, groups * channels, 40).relu()
        weight = torch.randn(channels, 6, 7) if transposed else torch.randn(6, channels, 300 // channels + 1)
        args = x.repeat(1, 1, 2), weight, None, [2], [1], [1], transposed, [0], groups
        with across_batches():
            ours = aten._convolution(*moved(args, device), False, True, True, False)
            with references_on_cpu():
                assert_same_bits(ours, torch.convolution(*args))
        assert_near_float64(ours, args)
    x, weight = torch.randn(2, 512, 3, 3).relu(), torch.randn(64, 512, 3, 3)
    exact = F.conv2d(x.double(), weight.double())
    with across_batches():
        assert (F.conv2d(x, weight) - exact).norm() < 3.5e-7 * exact.norm()


def test_more_channels_than_one_program_holds():
    args = torch.randn(2, 300, 600), torch.randn(800, 300, 2), torch.randn(800), [1], [1], [1], False, [0], 1
    with across_batches():
        ours, corner = torch.convolution(*args), F.conv1d(args[0][1:, :, :3], args[1][790:], args[2][790:])
    assert_near_float64(ours, args)
    assert_same_bits(corner, ours[1:, 790:, 1:3])


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="the GPU runs these kernels instead")
def test_interpreted_kernels():
    from samebits.ops.conv.kernels import convolution, implicit

    for seed in range(SHAPES // 3):
        args = drawn(seed, (torch.float32, torch.bfloat16, torch.float64)[seed % 3], widths=(1, 3, 9))
        if args[-1] > 5 or (args[6] and args[0].dim() > 3 and args[-1] > 1):
            continue  # Too many programs to interpret.
        with (
            samebits.reproducible(across="batches", fill_memory=True),
            kernels_on_cpu(),
            mock.patch.object(implicit, "MOST_PACKED_BYTES", 2000),
            mock.patch.object(convolution, "NARROW", 0 if seed % 2 else 2**28),
        ):
            ours = torch.convolution(*args)
        assert_near_float64(ours, args)


@pytest.mark.gpu
def test_without_tensor_cores_the_gpu_has_the_cpus_bits():
    for seed in range(6):
        args = drawn(seed, torch.float64 if seed == 1 else torch.float32)
        with across_batches():
            ours = aten._convolution(*moved(args, "cuda"), False, True, True, False)
            assert_same_bits(ours, torch.convolution(*args))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_tensor_cores_are_as_accurate_as_cudnn_and_blind_to_the_tile(dtype):
    x, weight = (torch.randn(shape, device="cuda").to(dtype) for shape in ((96, 96, 14, 14), (160, 96, 3, 3)))
    exact, stock = F.conv2d(x.double(), weight.double()), F.conv2d(x, weight)
    with across_batches():
        ours = F.conv2d(x, weight)
        assert_same_bits(F.conv2d(x[5:6, :, 2:7], weight), ours[5:6, :, 2:5])
        assert_same_bits(F.conv2d(x.contiguous(memory_format=torch.channels_last), weight), ours)
        single = weight[..., :1, :1].contiguous()
        assert_same_bits(F.conv2d(x[:1, :, :3, :3], single), F.conv2d(x, single)[:1, :, :3, :3])
    assert ours.stride() == stock.stride()
    assert (ours - exact).norm() < 1.5 * (stock - exact).norm()


@each_device
def test_padding_is_zeros_even_beside_infinite_weights(device):
    x, weight, bias = (torch.randn(shape, device=device) for shape in ((2, 5, 6, 7), (4, 5, 3, 3), (4,)))
    x[0], bias[1], weight[1], weight[2, 0, 0, 0] = 0, -0.0, -weight[1].abs(), torch.inf
    with across_batches():
        ours = F.conv2d(x, weight, bias, padding=2)
        assert_same_bits(ours, F.conv2d(F.pad(x, (2,) * 4), weight, bias))
    assert ours[0, 2].isnan().all() and not ours[0, 1].signbit().any()


@each_device
def test_each_backends_own_op_gives_the_same_bits(device):
    x, weight, bias = (torch.randn(shape, device=device) for shape in ((2, 6, 7, 8), (6, 6, 3, 3), (6,)))
    one, two, taps, deep = [1, 1], [2, 2], [3, 3], (x[:, :, None], weight[:, :, None], [1, 3, 3], bias)
    with across_batches(), counting() as ran:
        plain, transposed = F.conv2d(x, weight, bias, 2, 1), F.conv_transpose2d(x, weight, bias, 2, 1)
        pairs = [
            (aten.thnn_conv2d(x, weight, taps, bias, two, one), plain),
            (aten.slow_conv_dilated2d(x[0], weight, taps, bias, two, one), plain[0]),
            (aten.slow_conv_dilated3d(*deep, [1, 2, 2], [0, 1, 1])[:, :, 0], plain),
            (aten.slow_conv_transpose2d(x, weight, taps, bias, two, one), transposed),
            (aten.slow_conv_transpose3d(*deep, [1, 2, 2], [0, 1, 1])[:, :, 0], transposed),
            (
                torch.conv_tbc(x[..., 0].permute(2, 0, 1), weight[..., 0].permute(2, 1, 0), bias, 1).permute(1, 2, 0),
                F.conv1d(x[..., 0], weight[..., 0], bias, padding=1),
            ),
        ]
        if device == "cpu":
            pairs += [
                (aten.mkldnn_convolution(x, weight, bias, one, two, one, 1), plain),
                (aten._nnpack_spatial_convolution(x, weight, bias, one, two), plain),
                (aten.slow_conv3d(*deep, [1, 2, 2], [0, 1, 1])[:, :, 0], plain),
            ]
        else:
            tf32, single = torch.backends.cudnn.allow_tf32, weight[:, :1]
            pairs += [
                (
                    torch.cudnn_convolution(x, weight, one, two, one, 1, False, True, tf32),
                    F.conv2d(x, weight, None, 2, 1),
                ),
                (torch.cudnn_convolution_relu(x, weight, bias, two, one, one, 1), plain.relu()),
                (aten._conv_depthwise2d(x, single, taps, bias, two, one, one), F.conv2d(x, single, bias, 2, 1, 1, 6)),
            ]
    assert ran["convolution"] >= len(pairs) + 3
    for actual, expected in pairs:
        assert_same_bits(actual, expected)


@each_device
def test_gradients_and_autocast(device):
    layer, x = torch.nn.Conv2d(4, 6, 3, padding="same", device=device), torch.randn(3, 4, 8, 8, device=device)

    def step():
        with torch.autocast(device, torch.bfloat16):
            y = layer(x.requires_grad_())
        return y, *torch.autograd.grad(y.float().square().sum(), (x, *layer.parameters()))

    with across_batches(), counting() as ran:
        ours = step()
    assert ran["convolution"] == 1
    torch.testing.assert_close(ours, step(), rtol=0.03, atol=0.1)


@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((1, 3, 5), (4, 2, 3), {}),
        ((1, 2, 2), (4, 2, 3), {}),
        ((1, 4, 5), (3, 2, 3), {"groups": 2}),
        ((1, 2, 5), (4, 2, 3), {"stride": 0}),
        ((1, 2, 5), (4, 2, 3), {"padding": -1}),
        ((1, 2, 5), (4, 2, 3), {"bias": torch.ones(3)}),
        ((1, 2, 5), (4, 2, 3), {"bias": torch.ones(4).double()}),
    ],
)
def test_bad_calls_get_pytorchs_error(x, weight, options):
    with pytest.raises(RuntimeError) as stock:
        F.conv1d(torch.ones(x), torch.ones(weight), **options)
    with across_batches(), pytest.raises(RuntimeError) as ours:
        F.conv1d(torch.ones(x), torch.ones(weight), **options)
    assert str(ours.value) == str(stock.value)


def test_empty_and_integer_calls_are_pytorchs():
    with across_batches():
        assert F.conv1d(torch.ones(0, 2, 5), torch.ones(4, 2, 3)).shape == (0, 4, 3)
        assert F.conv1d(torch.ones(1, 2, 3).long(), torch.ones(1, 2, 3).long()).item() == 6
