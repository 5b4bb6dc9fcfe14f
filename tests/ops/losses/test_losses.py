"""CTC and spatial NLL loss against PyTorch in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.ops._core.draws import Draw
from tests.harness import DEVICES, assert_same_bits, overridden

each_device = pytest.mark.parametrize("device", DEVICES)


@each_device
@settings(max_examples=60)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 20), st.integers(0, 6)), min_size=1, max_size=4),
    blank=st.integers(0, 3), joined=st.booleans(), as_tensors=st.booleans(), zero_infinity=st.booleans(),
    reduction=st.sampled_from(["none", "mean"]),
)  # fmt: skip
def test_ctc(device, lengths, blank, joined, as_tensors, zero_infinity, reduction):
    draw, (heard, said) = Draw(str(lengths)), map(list, zip(*lengths, strict=True))
    scores = draw.values(len(heard), 21, 4, dtype=torch.float64) * 3
    labels = (draw.index(len(said), 7, size=3) + blank + 1) % 4
    used = torch.arange(7) < torch.tensor(said)[:, None]
    targets = labels[used] if joined else labels.masked_fill(~used, -100)

    def gradient(device):
        x = scores.to(device).requires_grad_()
        counts = (torch.tensor(heard), torch.tensor(said)) if as_tensors else (heard, said)
        loss = F.ctc_loss(
            x.log_softmax(2).transpose(0, 1), targets.to(device), *counts, blank, reduction, zero_infinity
        )
        return torch.autograd.grad(loss, x, torch.arange(1, loss.numel() + 1).view(loss.shape).to(x))[0].cpu()

    with overridden(fill_memory=True) as ran:
        ours = gradient(device)
    assert ran["ctc_loss_backward"] == 1
    torch.testing.assert_close(ours, gradient("cpu"), rtol=1e-10, atol=1e-12, equal_nan=True)


@each_device
def test_ctc_refuses_targets_that_the_forward_pass_misreads(device):
    x = Draw("strided", device).values(7, 2, 5).log_softmax(2).requires_grad_()
    targets = torch.tensor([1, 1, 2, 2, 3, 3, 4, 4], device=device)[::2]
    with overridden(), pytest.raises(RuntimeError, match=r"stride 2; pass targets.contiguous\(\)"):
        F.ctc_loss(x, targets, [7, 7], [2, 2]).backward()


@each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("weighted", [False, True])
def test_spatial_nll_rounds_once(device, dtype, weighted):
    draw = Draw("nll")
    scores, weight = -draw.values(2, 5, 70, 90, dtype=dtype).abs(), draw.values(5, dtype=dtype, near_one=True)
    target = draw.index(2, 70, 90, size=6)
    target[target == 5] = 255

    def loss(device, dtype):
        x = scores.to(device, dtype).requires_grad_()
        out = F.nll_loss(x, target.to(device), weight.to(x) if weighted else None, ignore_index=255)
        return out.cpu().double(), torch.autograd.grad(out, x, out.new_tensor(1024))[0].cpu().double()

    with overridden() as ran:
        ours = loss(device, dtype)
    exact, eps = loss("cpu", torch.float64), torch.finfo(dtype).eps
    assert ran["nll_loss2d/sum"] == 1
    torch.testing.assert_close(ours[0], exact[0], rtol=eps / 2 + 2**-21, atol=0)
    torch.testing.assert_close(ours[1], exact[1], rtol=2 * eps, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_spatial_nll_of_more_blocks_than_lanes(layout):
    draw = Draw("many")
    scores, target = draw.values(3, 3, 601, 701).contiguous(memory_format=layout), draw.index(3, 601, 701, size=3)
    with overridden() as ran:
        both = [torch.ops.aten.nll_loss2d_forward(scores.to(on), target.to(on), None, 1, 2) for on in ("cuda", "cpu")]
    assert ran["nll_loss2d"] == 2 and both[0][1] == (target != 2).sum()
    assert_same_bits(both[0][0], both[1][0])


@each_device
def test_an_ignored_pixel_may_hold_anything(device):
    x, target = torch.ones(1, 2, 2, 2, device=device), torch.tensor([[[0, 1], [1, 1]]], device=device)
    x[0, :, 0, 0] = torch.nan
    with overridden() as ran:
        assert F.nll_loss(x, target, x.new_tensor([torch.inf, 2]), ignore_index=0) == -1
    assert ran["nll_loss2d"] == 1


@each_device
def test_spatial_nll_of_nothing(device):
    x, target = torch.ones(1, 2, 3, 3, device=device), torch.full((1, 3, 3), -100, device=device)
    with overridden() as ran:
        assert F.nll_loss(x, target).isnan() and F.nll_loss(x[:0], target[:0], reduction="sum") == 0
        with pytest.raises(RuntimeError, match="all or no classes"):
            F.nll_loss(x, target, x.new_ones(3))
    assert ran["nll_loss2d"] == 2


@each_device
@pytest.mark.parametrize(("side", "weight"), [(256, None), (256, 0.5), (300, 1), (16, 30_000)])
def test_a_total_weight_past_float16_gives_a_sound_loss_and_gradient(device, side, weight):
    draw = Draw("overflow")
    scores, target = -draw.values(2, 3, side, side, dtype=torch.float16).abs(), draw.index(2, side, side, size=4)

    def loss(device, dtype):
        x = scores.to(device, dtype).requires_grad_()
        weights = None if weight is None else x.new_tensor([1, 1.5, 2]).half().mul(weight).to(dtype)
        out = F.nll_loss(x, target.to(device), weights, ignore_index=3)
        return out.cpu().double(), torch.autograd.grad(out, x, out.new_tensor(64))[0].cpu().double()

    with overridden() as ran:
        ours = loss(device, torch.float16)
    assert ran["nll_loss2d/sum"] == ran["nll_loss2d/backward"] == 1
    torch.testing.assert_close(ours, loss("cpu", torch.float64), rtol=2**-11 + 2**-21, atol=0)


@each_device
@pytest.mark.parametrize("weighted", [False, True])
def test_a_finite_total_keeps_pytorchs_gradient(device, weighted):
    draw = Draw("finite", device)
    x, target = draw.values(1, 3, 256, 256, dtype=torch.float16), draw.index(1, 256, 256, size=4)
    weight = draw.values(3, dtype=torch.float16, near_one=True) if weighted else None
    args = x.new_tensor(1000), x, target, weight, 1, 3, x.new_tensor(49_000)
    with overridden() as ran:
        ours = torch.ops.aten.nll_loss2d_backward(*args)
    assert ran["nll_loss2d/backward"] == 1
    assert_same_bits(ours, torch.ops.aten.nll_loss2d_backward(*args))
