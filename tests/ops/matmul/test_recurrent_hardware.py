"""Recurrent layers and cells across hardware."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, unpack_sequence
from torch.utils._pytree import tree_leaves, tree_map

from tests.harness import DEVICES, assert_same_bits, overridden
from tests.ops.matmul.test_composites import LAYERS

hardware = partial(overridden, across="hardware")
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def results(layer, sequences):
    packed, state = layer(pack_sequence(sequences, enforce_sorted=False))
    # The second call starts from the first one's state.
    x = torch.stack([x[:2] for x in sequences], 0 if layer.batch_first else 1)
    found = [*unpack_sequence(packed), *tree_leaves([state, layer(x, state)])]
    return *found, *torch.autograd.grad(sum((x * x).sum() for x in found), [*layer.parameters(), *sequences])


def sequences_for(layer, lengths=(3, 5, 2, 4)):
    like = layer.weight_ih_l0
    return [torch.randn(length, layer.input_size).to(like).requires_grad_() for length in lengths]


@pytest.mark.parametrize("name", LAYERS)
def test_layers_match_pytorchs_and_keep_a_sequence(name):
    torch.manual_seed(0)
    layer = LAYERS[name](10, 12)
    sequences = sequences_for(layer)
    expected = results(layer, sequences)
    with hardware() as ran:
        ours = results(layer, sequences)
        with torch.no_grad():
            for x, together in zip(sequences, ours, strict=False):
                assert_same_bits(layer(x)[0], together)
    assert ran["rnn"]
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_gpu_gives_the_cpus_bits(name, half):
    found = []
    for device in ("cpu", "cuda"):
        with hardware(), torch.autocast(device, torch.bfloat16, half):
            torch.manual_seed(0)
            layer = LAYERS[name](10, 12).to(device)
            layer.dropout = 0.3
            found.append(results(layer, sequences_for(layer)))
    for on_cpu, on_gpu in zip(*found, strict=True):
        assert_same_bits(on_gpu, on_cpu)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_a_cell_and_a_call_for_each_step_give_the_layers_bits(kind, half, device):
    torch.manual_seed(0)
    layer, cell, x = getattr(nn, kind)(5, 6), getattr(nn, f"{kind}Cell")(5, 6), torch.randn(4, 3, 5)
    cell.load_state_dict({name.removesuffix("_l0"): value for name, value in layer.state_dict().items()})
    expected, state, own = layer(x)[0], None, None
    layer, cell, x = (each.to(device) for each in (layer, cell, x))
    with hardware(), torch.autocast(device, torch.bfloat16, half):
        whole = layer(x)[0]
        for step, wanted in zip(x, whole, strict=True):
            (output, state), own = layer(step[None], state), cell(step, own)
            assert_same_bits(output[0], wanted)
            assert_same_bits(tree_leaves(own)[0], wanted)
    assert whole.dtype == (torch.bfloat16 if half else torch.float32)
    torch.testing.assert_close(whole.float().cpu(), expected, rtol=0, atol=0.01 if half else 1e-6)


def test_an_lstm_has_second_derivatives():
    torch.manual_seed(0)
    layer, x = nn.LSTM(3, 4), torch.randn(3, 2, 3, requires_grad=True)

    def penalty():
        (slope,) = torch.autograd.grad(layer(x, layer(x)[1])[0].sum(), x, create_graph=True)
        return torch.autograd.grad((slope * slope).sum(), [*layer.parameters()])

    expected, (plain,) = penalty(), torch.autograd.grad(layer(x)[0].sum(), x)
    with hardware():
        torch.testing.assert_close(penalty(), expected)
        torch.testing.assert_close(torch.autograd.grad(layer(x)[0].sum(), x)[0], plain)


def test_dropout_acts_between_layers_and_follows_the_seed():
    layer, x, found = nn.LSTM(4, 4, num_layers=2, dropout=0.5), torch.ones(3, 2, 4), []
    with hardware():
        for seed in (0, 0, 1):
            torch.manual_seed(seed)
            found.append(layer(x))
    same, other = (tree_leaves(tree_map(torch.equal, found[0], each)) for each in found[1:])
    assert all(same) and not any(other) and torch.equal(found[0][1][0][0], found[2][1][0][0])


def test_bad_calls_raise():
    with hardware():
        with pytest.raises(RuntimeError, match="batch size"):
            nn.GRUCell(3, 4)(torch.ones(2, 3), torch.ones(1, 4))
        with pytest.raises(RuntimeError, match="one floating-point dtype"):
            nn.GRU(3, 4)(torch.ones(2, 1, 3), torch.ones(1, 1, 4, dtype=torch.float64))
        assert nn.LSTM(3, 4)(torch.ones(2, 0, 3))[0].shape == (2, 0, 4)
