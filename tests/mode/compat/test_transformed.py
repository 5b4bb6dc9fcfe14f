"""Across hardware, `torch.func` reaches our composite ops, and not PyTorch's ways for each device."""

import pytest
import torch
from torch.func import jvp, vjp, vmap
from torch.nn import functional as F

import samebits
from tests.harness import DEVICES, assert_same_bits, counting

CALLS = {
    "dropout": lambda x, w: F.dropout(x, 0.3),
    "dropout in place": lambda x, w: F.dropout(x * 1, 0.3, inplace=True),
    "linear": lambda x, w: F.linear(x.transpose(0, 1), w, w[0]),
    "binary loss": lambda x, w: F.binary_cross_entropy_with_logits(x, w.sigmoid().expand_as(x), reduction="none"),
}


@pytest.fixture(autouse=True, scope="module")
def hardware():
    with samebits.reproducible(across="hardware"):
        yield


def operands(device, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return torch.randn(3, 2, 8, 8, dtype=dtype).to(device), torch.randn(8, 8, dtype=dtype).to(device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CALLS)
def test_a_transform_gives_the_bits_of_a_plain_call_on_a_cpu(name, device):
    call = CALLS[name]
    expected = call(*operands("cpu"))
    x, w = operands(device)
    assert_same_bits(vjp(lambda x: call(x, w), x)[0], expected)


@pytest.mark.parametrize("device", DEVICES)
def test_mapped_dropout_is_that_of_the_whole_tensor(device):
    expected = F.dropout(operands("cpu")[0], 0.3)
    assert_same_bits(vmap(lambda x: F.dropout(x, 0.3), randomness="different")(operands(device)[0]), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_mapped_attention_scales_what_dropout_keeps_as_a_plain_call_does(device):
    def attend(x):
        # For this chance, 1 / (1 - p) in float32 depends on when it is rounded.
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.15)

    expected = vjp(attend, operands("cpu", torch.float32)[0])[0]
    assert_same_bits(vmap(attend, randomness="different")(operands(device, torch.float32)[0]), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_mapped_rms_norm_is_our_formula(device):
    x, w = operands(device, torch.float32)
    expected = vjp(lambda x: F.rms_norm(x, [8], w[0].cpu()), x.cpu())[0]
    assert_same_bits(vmap(lambda x: F.rms_norm(x, [8], w[0]))(x), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("op", [torch.softmax, torch.log_softmax])
def test_softmax_widens_before_its_forward_mode_derivative(op, device):
    x = operands(device, torch.float16)[0]
    with counting() as ran:
        found = jvp(lambda x: op(x, -1, torch.float32), (x,), (x.flip(0),))[1]
        op(x, -1, torch.float32)
    wide = x.cpu().float()
    assert_same_bits(found, jvp(lambda x: op(x, -1), (wide,), (wide.flip(0),))[1])
    assert f"{op.__name__}/widened" in ran
