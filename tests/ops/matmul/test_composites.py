"""The composites that we replace across batches mean what PyTorch's do, gradients and strides included."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, unpack_sequence
from torch.utils._pytree import tree_leaves

from tests.harness import DEVICES, assert_same_bits, counting, overridden

each_device = pytest.mark.parametrize("device", DEVICES)


def einsum(equation, *shapes):
    return partial(torch.einsum, equation), *shapes


def chained(*factors):
    return torch.linalg.multi_dot(factors)


CALLS = {
    "rows with gaps": (lambda a, b: a[:, :2] @ b, (3, 4, 5), (5, 6)),
    "rows with gaps, by a vector": (lambda a, b: a[:, :2] @ b, (3, 4, 5), (5,)),
    "a vector by a batch": (torch.matmul, (5,), (2, 3, 5, 6)),
    "a matrix by a batch": (torch.matmul, (4, 5), (2, 3, 5, 6)),
    "one matrix on the left": (torch.matmul, (1, 4, 5), (3, 5, 6)),
    "one matrix on the right": (torch.matmul, (3, 4, 5), (1, 5, 6)),
    "linear": einsum("btd,fd->btf", (2, 3, 5), (6, 5)),
    "weight first": einsum("df,btd->btf", (5, 6), (2, 3, 5)),
    "heads": einsum("bthd,hdf->bft", (2, 3, 4, 5), (4, 5, 6)),
    "implicit result": einsum("jB, aj", (5, 2), (3, 5)),
    "ellipsis": einsum("...d,df->...f", (2, 3, 5), (5, 6)),
    "implicit ellipsis": einsum("fd,d...", (6, 5), (5, 2, 3)),
    "empty ellipsis": einsum("...d,df->f...", (5,), (5, 6)),
    "one number": einsum("ij,ji->", (2, 3), (3, 2)),
    "a path": (lambda *x: torch.ops.aten.einsum("ab,bc,cd", x, path=[1, 2, 0, 1]), (2, 3), (3, 4), (4, 5)),
    "tensordot to one number": (lambda a, b: torch.tensordot(a, b, ([0, -1], [-1, 1])), (2, 3), (1, 3, 2)),
    "vecdot": (torch.linalg.vecdot, (5,), (5,)),
    "multi_dot": (chained, (3,), (3, 4), (4, 5), (5,)),
}


@pytest.mark.parametrize("name", CALLS)
def test_means_what_pytorchs_does(name):
    fn, *shapes = CALLS[name]
    torch.manual_seed(0)
    args = [torch.randn(shape, requires_grad=True) for shape in shapes]
    expected = fn(*args)
    with overridden(across="batches") as ran:
        ours = fn(*args)
    assert ran["matmul"] and ours.stride() == expected.stride()
    torch.testing.assert_close(ours, expected)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, args, upstream) for x in (ours, expected)))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [("bij,bjk->bik", [(2, 3, 4), (2, 4, 5)]), ("ii,ij->j", [(3, 3), (3, 4)]), ("ij,jk->ik", [(3, 1), (4, 5)])],
)
def test_other_equations_are_left_to_pytorchs_einsum(equation, shapes):
    args = [torch.randn(shape, generator=torch.Generator().manual_seed(0)) for shape in shapes]
    with overridden(across="batches") as ran:
        ours = torch.einsum(equation, *args)
    assert not ran["matmul"]
    torch.testing.assert_close(ours, torch.einsum(equation, *args))


LAYERS = {
    "lstm": partial(nn.LSTM, num_layers=2, bidirectional=True, batch_first=True),
    "projected lstm": partial(nn.LSTM, proj_size=5, bias=False),
    "gru": partial(nn.GRU, num_layers=2, bidirectional=True),
    "tanh": nn.RNN,
    "relu": partial(nn.RNN, nonlinearity="relu", num_layers=2),
}


@each_device
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_recurrent_layers_match_pytorchs_and_keep_a_sequence(name, device):
    torch.manual_seed(0)
    layer = LAYERS[name](20, 24, device=device, dtype=torch.float64)
    sequences = [torch.randn(length, 20, device=device, dtype=torch.float64) for length in (3, 6, 1, 4)]

    def run():
        packed, state = layer(pack_sequence(sequences, enforce_sorted=False))
        found = [*unpack_sequence(packed), *tree_leaves([state, layer(torch.stack([x[:1] for x in sequences]))])]
        return *found, *torch.autograd.grad(sum(x.square().sum() for x in found), list(layer.parameters()))

    expected = run()
    with overridden(across="batches") as ran:
        ours = run()
        for x, together in zip(sequences, ours, strict=False):
            assert_same_bits(layer(x)[0], together)
    assert ran["rnn"]
    torch.testing.assert_close(ours, expected)


def test_dropout_acts_between_layers_in_training_only():
    torch.manual_seed(0)
    layer, x = nn.GRU(4, 4, num_layers=2, dropout=0.5), torch.randn(3, 2, 4)
    with overridden(across="batches"):
        (output, state), (plain, plain_state) = layer(x), layer.eval()(x)
    assert torch.equal(state[0], plain_state[0]) and not torch.equal(output, plain) and output.all()


def test_only_the_ranks_choose_between_mm_and_bmm():
    def kernels(left, right):
        found = set()
        for sizes, gaps, learns in itertools.product(itertools.product((1, 2), repeat=3), (1, 2), range(3)):
            batch, other, rows = sizes
            a = torch.ones([(4,), (rows, 4), (batch, rows * gaps, 4), (batch, 1, rows * gaps, 4)][left - 1])
            b = torch.ones([(4,), (4, rows), (other, 4, rows), (other, 1, 4, rows)][right - 1])
            a = a[..., :rows, :] if left > 2 else a
            with counting() as ran:
                a.requires_grad_(learns == 1) @ b.requires_grad_(learns == 2)
            found |= {op for op in ("mm", "bmm") if ran[op]}
        return found

    with overridden(across="batches"):
        for left, right in itertools.product(range(1, 5), repeat=2):
            assert kernels(left, right) == {"bmm" if min(left, right) > 2 else "mm"}, (left, right)


@pytest.mark.parametrize("name", ["gru", "tanh"])
def test_under_autocast_the_state_has_pytorchs_dtype(name):
    torch.manual_seed(0)
    layer, x = LAYERS[name](4, 6), torch.randn(5, 2, 4)
    with torch.autocast("cpu"):
        expected = layer(x)
        with overridden(across="batches"):
            torch.testing.assert_close(layer(x), expected, rtol=0, atol=0.02)
