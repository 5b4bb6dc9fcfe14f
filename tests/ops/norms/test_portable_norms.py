"""Softmax and the norms across hardware, with their backward passes."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from samebits.errors import UnsupportedError
from samebits.mode import portable
from samebits.ops._core.draws import BF16, F16, F32, F64, Draw
from samebits.ops.norms import gradients, layers
from tests.harness import assert_same_bits, overridden
from tests.ops.portable import assert_all_same, assert_right, with_gradients
from tests.ops.reductions.ways import each_way, thorough


def layer(x, weight=None, bias=None):
    return F.layer_norm(x, x.shape[1:2], weight, bias)


def rms(x, weight=None):
    return F.rms_norm(x, x.shape[1:2], weight, 1e-6)


def group(x, weight=None, bias=None):
    return F.group_norm(x, 2, weight, bias)


def batch(x, weight=None, bias=None):
    return F.batch_norm(x, None, None, weight, bias, True)


def stored(x, weight, bias):
    return F.batch_norm(x, bias.detach(), weight.detach().abs(), weight, bias)


def instance(x, weight, bias):
    return F.instance_norm(x, None, None, weight, bias)


def drawn(shape, parameters, dtype=F32):
    draw = Draw("norms")
    return draw.between(-2, 3, *shape, dtype=dtype), *draw.between(0.5, 2, parameters, shape[1], dtype=dtype)


# The op, the call, a shape that leaves a tile or an accumulator partly filled, and the number of parameters.
CASES = [
    ("softmax", partial(torch.softmax, dim=1), (3, 300), 0),
    ("log_softmax", partial(torch.log_softmax, dim=1), (2, 19, 3), 0),
    ("layer_norm", layer, (34, 7), 2),
    ("rms_norm", rms, (3, 130), 1),
    ("group_norm", group, (2, 4, 5, 7), 2),
    ("batch_norm", batch, (2, 2, 4100), 2),
]
MORE = [
    *(("layer_norm", layer, (3, width), 0) for width in (3, 16, 17, 128, 256, 257, 1024)),
    ("rms_norm", rms, (70, 12), 0),
    ("group_norm", group, (2, 4, 4104), 0),
    ("group_norm", group, (3, 8), 2),
    ("batch_norm", batch, (70, 260), 2),
    ("batch_norm", batch, (5, 3, 2, 2), 0),
    ("batch_norm", stored, (9, 40), 2),
    ("batch_norm", instance, (2, 3, 40), 2),
]
ALL = [
    *((*case, F32) for case in CASES),
    *(thorough(*case, F32) for case in MORE),
    *(thorough(*case, dtype) for case in CASES + MORE[-4:] for dtype in (BF16, F16, F64)),
]


@each_way
@pytest.mark.parametrize(("op", "fn", "shape", "parameters", "dtype"), ALL)
def test_each_way_gives_the_same_right_bits(op, fn, shape, parameters, dtype, way):
    inputs = drawn(shape, parameters, dtype)
    # A half softmax's gradient starts from its rounded result, as in PyTorch.
    ulps = 2**16 if "softmax" in op and dtype.itemsize == 2 else 16
    expected = assert_right(fn, *inputs, ran=op, ulps=ulps)
    with overridden(across="hardware"), way() as device:
        assert_all_same(with_gradients(fn, *(x.to(device) for x in inputs)), expected)


@pytest.mark.parametrize(
    ("fn", "parameters"), [(group, 2), (batch, 2), thorough(stored, 2), (partial(torch.softmax, dim=1), 0)]
)
def test_the_memory_format_moves_no_bit(fn, parameters):
    x, *others = drawn((5, 18, 9, 7), parameters)
    last = x.contiguous(memory_format=torch.channels_last)
    with overridden(across="hardware"):
        found = with_gradients(fn, last, *others)
        assert_all_same(found, with_gradients(fn, x, *others))
    if parameters:
        assert found[0].stride() == found[1].stride() == last.stride()


def test_the_memory_format_moves_pytorchs_gradient():
    x, *others = drawn((5, 18, 9, 7), 2)
    last = x.contiguous(memory_format=torch.channels_last)
    assert not torch.equal(with_gradients(batch, x, *others)[1], with_gradients(batch, last, *others)[1])


def test_running_statistics_follow_pytorchs():
    ours, theirs, x = torch.nn.BatchNorm1d(6), torch.nn.BatchNorm1d(6), drawn((35, 6), 0)[0]
    ours.running_mean = torch.zeros(12)[::2]
    for momentum in (0.1, None):
        ours.momentum = theirs.momentum = momentum
        theirs(x)
        with overridden(across="hardware") as ran:
            ours(x)
    assert ran["batch_norm"]
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-6, atol=1e-7)


def test_cudnns_ops_end_in_the_same_function():
    """A CPU lacks those ops, so this calls their overrides."""
    x, weight, bias = drawn((3, 4, 4, 5), 2)
    aten, grad = torch.ops.aten, x.flip(0)
    with overridden(across="hardware"):
        out, *saved, reserve = layers.cudnn_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)[0]
        assert_all_same((out, *saved), aten.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5))
        assert_all_same(
            gradients.cudnn_batch_norm_backward(x, grad, weight, None, None, *saved, 1e-5, reserve)[0],
            aten.native_batch_norm_backward(grad, x, weight, None, None, *saved, True, 1e-5, [True] * 3),
        )


@pytest.mark.thorough
def test_half_inputs_keep_float32_statistics_as_on_a_gpu():
    x, weight, bias = drawn((3, 4, 5), 2, BF16)
    with overridden(across="hardware"):
        assert torch.native_layer_norm(x, (5,), None, None, 1e-5)[1].dtype == F32
        assert torch.native_group_norm(x, weight, bias, 3, 4, 5, 2, 1e-5)[1].dtype == F32
        assert torch.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)[1].dtype == F32


@pytest.mark.thorough
def test_a_gpus_widening_softmax_has_the_gradient_of_a_cast():
    x = drawn((3, 40), 0, F16)[0]
    with overridden(across="hardware"):
        y = x.float().softmax(1)
        backward = partial(torch.ops.aten._softmax_backward_data, y.flip(0), y, 1)
        assert_same_bits(backward(F16), backward(F32).half())


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("fn", "parameters"),
    [(layer, 2), (rms, 1), (group, 2), (batch, 2), (partial(torch.renorm, p=2, dim=0, maxnorm=3), 0)],
)
def test_second_derivatives(fn, parameters):
    inputs = [x.clone().requires_grad_() for x in drawn((3, 4), parameters, F64)]
    with overridden(across="hardware"):
        assert torch.autograd.gradcheck(fn, inputs, check_forward_ad=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(fn, inputs)


def test_statistics_across_ranks_are_refused():
    for op in ("batch_norm_stats", "batch_norm_gather_stats_with_counts", "batch_norm_elemt"):
        assert portable.group_of(op, "CUDA").verdict == "refused"


def test_bad_calls_get_pytorchs_errors():
    x = torch.ones(3, 4)
    with overridden(across="hardware"):
        for call in (
            lambda: F.rms_norm(x, (5,)),
            lambda: F.rms_norm(x, (4,), x),
            lambda: F.layer_norm(x, (4,), x.double()[0]),
            lambda: F.batch_norm(x, None, None),
            lambda: x.renorm(0, 0, 1),
        ):
            with pytest.raises((RuntimeError, ValueError)) as caught:
                call()
            assert not isinstance(caught.value, UnsupportedError)
