"""Softmax, the normalisation layers and the losses across batches: what the samples leave out."""

import copy
import math
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from samebits import ops
from samebits.ops._core.draws import BF16, F32, F64, Draw
from samebits.ops._core.native import native
from samebits.ops.norms.cpu import layers, softmax
from tests.harness import DEVICES, assert_same_bits, instruction_sets, overridden, references_on_cpu, using_instructions

INF, NAN = math.inf, math.nan
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the infinities that we feed it
each_device = pytest.mark.parametrize("device", DEVICES)


@pytest.mark.parametrize("op", [torch.softmax, torch.log_softmax, torch.ops.aten._safe_softmax])
def test_softmax_edges_are_pytorchs(op, implementation):
    most = torch.finfo(F32).max
    rows = [[-INF] * 3, [-most] * 3, [-INF, 0, -most], [INF, 0, 1], [NAN, 0, 1], [most, -most, 0], [0, -90, -103.5]]
    x = torch.tensor(rows)
    expected = native(op, x, 1)
    torch.testing.assert_close(op(x.to(implementation), 1).cpu(), expected, rtol=2**-22, atol=0, equal_nan=True)


def test_each_share_is_accurate_however_small(implementation):
    x = Draw("shares").between(-60, 0, 2, 5000)
    x[:, 0] = 0
    expected = native(torch.softmax, x.double(), 1)
    torch.testing.assert_close(x.to(implementation).softmax(1).cpu().double(), expected, rtol=2**-22, atol=0)


def test_layer_norm_edges(implementation):
    x = torch.tensor([[3.3] * 4, [1e6, 1e6 + 1, 1e6 + 2, 1e6 + 3], [1e30, -1e30, 0, 1], [INF, 0, 1, 2], [NAN, 0, 1, 2]])
    expected = native(F.layer_norm, x.double(), (4,)).float()
    torch.testing.assert_close(F.layer_norm(x.to(implementation), (4,)).cpu(), expected, equal_nan=True)


LAYERS = {
    "layer_norm": partial(nn.LayerNorm, (5, 12)),
    "rms_norm": partial(nn.RMSNorm, 12),
    "group_norm": partial(nn.GroupNorm, 4, 16),
    "batch_norm": lambda: nn.BatchNorm2d(16).eval(),
    "instance_norm": partial(nn.InstanceNorm2d, 16, affine=True, track_running_stats=True),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(12, 12)),
}


@each_device
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("dtype", [F32, BF16, F64])
@pytest.mark.parametrize("name", LAYERS)
def test_pytorchs_backward_takes_our_statistics(name, dtype, device):
    """bfloat16 is under autocast, with float32 parameters."""
    draw, kept = Draw(name, device), F32 if dtype == BF16 else dtype
    layer = LAYERS[name]().to(device, kept)
    for parameter in layer.parameters():
        parameter.data = draw.between(0.5, 2, *parameter.shape, dtype=kept)
    x, upstream = draw.between(-1, 3, 2, 3, 16, 5, 12, dtype=dtype)

    def run(x):
        own, x = copy.deepcopy(layer), x.detach().requires_grad_()
        with torch.autocast(device, BF16, enabled=dtype == BF16):
            y = own(x)
        return y, *torch.autograd.grad(y, [x, *own.parameters()], upstream.to(y.dtype)), *own.buffers()

    # PyTorch's GPU kernel takes a float64 weight's root in float32.
    eps = torch.finfo(F32 if (name, dtype, device) == ("weight_norm", F64, "cuda") else dtype).eps
    for layout in x, x.contiguous(memory_format=torch.channels_last):
        expected = run(layout)
        with overridden(across="batches") as ran:
            found = run(layout)
        assert ran and found[0].stride() == expected[0].stride()
        for ours, theirs in zip(found, expected, strict=True):
            room = eps * (2 if dtype == BF16 else 32) * theirs.abs().max().item()
            torch.testing.assert_close(ours, theirs, rtol=0, atol=room)


@each_device
def test_batch_norm_in_training_stays_pytorchs(device):
    x = Draw("training", device).values(3, 4, 5)
    with overridden(across="batches") as ran:
        found = F.batch_norm(x, None, None, training=True)
    assert not ran
    assert_same_bits(found, F.batch_norm(x, None, None, training=True))


@each_device
def test_masked_softmax_takes_each_kind_of_mask(device):
    x = Draw("masked", device).values(2, 2, 4, 4)
    for kind, shape in enumerate([(4, 4), (2, 4), x.shape]):
        mask = (torch.arange(math.prod(shape), device=device) % 3 == 1).view(shape)
        with overridden(across="batches") as ran:
            found = torch._masked_softmax(x, mask, 3, kind)
        assert ran["softmax"]
        torch.testing.assert_close(found, torch._masked_softmax(x, mask, 3, kind))


@pytest.mark.parametrize("instructions", instruction_sets())
def test_c_gives_the_bits_of_the_reference(instructions):
    x = Draw("C").values(5, 19, 37, special=9000) * 16

    def run():
        return x.softmax(2), x.softmax(1), F.layer_norm(x, (37,), *x[0, :2])

    with overridden(across="batches"), references_on_cpu():
        expected = run()
    with (
        overridden(across="batches"),
        using_instructions(instructions),
        mock.patch.object(softmax._softmax, "_loaded", {}),
        mock.patch.object(layers._normalise, "_loaded", {}),
    ):
        for ours, theirs in zip(run(), expected, strict=True):
            assert_same_bits(ours, theirs)


def test_the_slow_path_gives_the_bits_of_c():
    draw = Draw("slow")
    x, positive = draw.values(3, 6, 5, 4), draw.between(0.5, 2, 6)

    def run():
        return (
            x.log_softmax(2),
            F.group_norm(x, 2, positive, positive),
            F.instance_norm(x, None, None, positive, positive),
            F.batch_norm(x.contiguous(memory_format=torch.channels_last), *[positive] * 4),
        )

    with overridden(across="batches"):
        expected = run()
        with references_on_cpu():
            for slow, quick in zip(run(), expected, strict=True):
                assert_same_bits(slow, quick)


def test_a_fused_loss_is_one_with_and_without_its_gradient(implementation):
    draw = Draw("fused", implementation)
    logits, target = draw.between(-4, 4, 3, 9000), draw.index(3, size=9000)
    for row, label in zip(logits[:, None], target[:, None], strict=True):
        loss = ops.fused_cross_entropy(row.clone().requires_grad_() + 0, label, overwrite_logits=True)
        assert_same_bits(loss, ops.fused_cross_entropy(row, label))


def test_a_fused_loss_depends_on_no_threads():
    draw, before = Draw("threads"), torch.get_num_threads()
    logits, target = draw.between(-1, 1, 16, 150_000), draw.index(16, size=150_000)

    def alone_and_together():
        losses = partial(ops.fused_cross_entropy, reduction="none")
        return torch.cat([*map(losses, logits[:, None], target[:, None])]), losses(logits, target)

    torch.set_num_threads(3)
    try:
        assert not torch.equal(*alone_and_together())
        with overridden(across="batches"):
            assert_same_bits(*alone_and_together())
    finally:
        torch.set_num_threads(before)


@each_device
def test_rms_norm_of_a_lone_image_equals_that_in_a_channels_last_batch(device):
    draw = Draw("images", device)
    x, weight = draw.values(3, 8, 6, 40).contiguous(memory_format=torch.channels_last), draw.values(40)
    # On a CPU, only inference reaches the fused op's override.
    with overridden(across="batches"), torch.inference_mode(device == "cpu"):
        whole = F.rms_norm(x, (40,), weight)
        assert_same_bits(F.rms_norm(x[1][None], (40,), weight), whole[1:2])
    torch.testing.assert_close(whole, F.rms_norm(x, (40,), weight), check_stride=True)


@pytest.mark.parametrize("layer", [partial(nn.BatchNorm2d, 4), partial(nn.GroupNorm, 2, 4)])
@pytest.mark.parametrize("order", [(0, 3, 2, 1), (0, 3, 1, 2), (2, 3, 0, 1)])
def test_a_permuted_input_gives_pytorchs_strides(layer, order):
    x, layer = Draw("permuted").values(2, 3, 5, 4).permute(order), layer().eval()
    with overridden(across="batches"):
        ours = layer(x)
    torch.testing.assert_close(ours, layer(x), check_stride=True)
