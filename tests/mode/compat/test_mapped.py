"""`torch.func.vmap` at `across="batches"`: each slice has the bits of a call of its own."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacrev, vmap

import samebits
from tests.harness import DEVICES, assert_same_bits

# Of rows [9, 64], weights [16, 64] and a bias [16].
CALLS = {
    "linear": F.linear,
    "linear of a vector": lambda x, w, b: F.linear(x[0], w, b),
    "addmm": lambda x, w, b: torch.addmm(b, x, w.T, beta=0.5),
    "addmm with a matrix": lambda x, w, b: torch.addmm(w[:9, :16], x, w.T),
    "addmv": lambda x, w, b: torch.addmv(b, w, x[0]),
    "baddbmm": lambda x, w, b: torch.baddbmm(b, x[None], w.T[None]),
    "products": lambda x, w, b: w @ x.T @ x + w @ x[0] @ b + x[0] @ x[1],
    "convolution": lambda x, w, b: F.conv1d(x.T, w[:, :, None].expand(-1, -1, 3), b),
    "layer norm": lambda x, w, b: F.layer_norm(x, (64,), w[0], w[1]),
    "RMS norm": lambda x, w, b: F.rms_norm(x, (64,), w[0]),
    "group norm": lambda x, w, b: F.group_norm(x.T[None], 4, w[0], w[1]),
    "instance norm": lambda x, w, b: F.instance_norm(x.T[None], weight=w[0], bias=w[1]),
    "batch norm": lambda x, w, b: F.batch_norm(x, w[0], w[1].abs(), w[2], w[3]),
    "attention": lambda x, w, b: F.scaled_dot_product_attention(*(y[None, None] for y in (x, w, w))),
}


def inputs(device, dtype):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(6, *shape, generator=generator).to(device, dtype) for shape in ((9, 64), (16, 64), (16,))]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_slice_has_the_bits_of_its_own_call(name, device):
    call, (x, w, b) = CALLS[name], inputs(device, torch.bfloat16)
    with samebits.reproducible(across="batches"):
        shared = torch.stack([call(each, w[0], b[0]) for each in x])
        assert_same_bits(vmap(call, (1, None, None))(x.transpose(0, 1), w[0], b[0]), shared)
        nested = vmap(vmap(lambda x: call(x, w[0], b[0])))(x.unflatten(0, (2, 3)))
        assert_same_bits(nested.flatten(0, 1), shared)
        assert_same_bits(vmap(call)(x, w, b), torch.stack(list(map(call, x, w, b))))


def test_below_the_level_it_does_not():
    x, w, b = inputs("cpu", torch.bfloat16)
    with samebits.reproducible():
        assert not torch.equal(vmap(F.linear, (0, None, None))(x, w[0], b[0])[0], F.linear(x[0], w[0], b[0]))


@pytest.mark.parametrize("name", ["linear", "convolution", "layer norm", "group norm"])
def test_gradients_through_and_inside_vmap_and_an_empty_batch(name):
    def loss(w, x):
        return CALLS[name](x, w, w[:, 0]).sin().sum()

    def gradients(x, w):
        inside = vmap(grad(loss), (None, 0))(w[0], x)
        return inside, grad(lambda w: vmap(loss)(w, x).sum())(w), jacrev(lambda w: vmap(loss, (None, 0))(w, x))(w[0])

    x, w, _ = inputs("cpu", torch.float32)
    expected = gradients(x.double(), w.double() / 8)
    with samebits.reproducible(across="batches"):
        found = gradients(x, w / 8)
        assert vmap(F.linear)(x[:0], w[:0]).shape == (0, 9, 16)
    torch.testing.assert_close([each.double() for each in found], list(expected), atol=2e-4, rtol=1e-4)
