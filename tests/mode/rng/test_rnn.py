"""The dropout between the layers of a cuDNN RNN."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import samebits
from samebits import digest

pytestmark = pytest.mark.gpu
KINDS = {
    "lstm": lambda: nn.LSTM(32, 32, 3, dropout=0.3),
    "projected": lambda: nn.LSTM(32, 32, 2, dropout=0.3, proj_size=16, bidirectional=True, batch_first=True),
    "gru": lambda: nn.GRU(32, 32, 2, dropout=0.3, bias=False),
    "tanh": lambda: nn.RNN(32, 32, 2, dropout=0.3, bidirectional=True),
    "relu": lambda: nn.RNN(32, 32, 2, dropout=0.3, nonlinearity="relu"),
}


@pytest.mark.parametrize("form", ["padded", "packed", "autocast", "inference"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_step_draws_what_the_unbroken_run_drew(kind, form):
    model, x = KINDS[kind]().cuda(), torch.randn(8, 8, 32, device="cuda")
    given = pack_padded_sequence(x, range(8, 0, -1)) if form == "packed" else x

    def step():
        with torch.autocast("cuda", enabled=form == "autocast"), torch.inference_mode(form == "inference"):
            return digest([model(given)[0].data, torch.rand(1, device="cuda")])

    def resumes():
        first, state, second = step(), samebits.rng_state(), step()
        samebits.set_rng_state(state)
        assert first != second
        return step() == second

    assert not resumes()
    with samebits.reproducible():
        assert resumes()


def test_an_activation_checkpoint_recomputes_with_the_same_masks():
    model, x = KINDS["lstm"]().cuda(), torch.randn(8, 8, 32, device="cuda", requires_grad=True)

    def gradient(run):
        torch.manual_seed(1)
        model(x)
        return digest(torch.autograd.grad(run(lambda x: model(x)[0], x).sum(), [x, *model.parameters()]))

    for context, same in ((nullcontext(), False), (samebits.reproducible(), True)):
        with context:
            checkpointed = gradient(lambda f, x: checkpoint(f, x, use_reentrant=False))
            assert (checkpointed == gradient(lambda f, x: f(x))) == same


def test_masks_are_fresh_and_unbiased_and_evaluation_is_untouched():
    model = nn.RNN(64, 64, 2, nonlinearity="relu", bias=False, dropout=0.25).cuda().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.copy_(torch.eye(64) * ("_ih" in name))
    x = torch.ones(50, 16, 64, device="cuda")
    with samebits.reproducible(precision="ieee"):
        first, second = model(x)[0], model(x)[0]
        state = torch.cuda.get_rng_state()
        assert torch.equal(model.eval()(x)[0], x) and torch.equal(torch.cuda.get_rng_state(), state)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(1 / 16, abs=0.005)


def test_it_can_still_be_captured_in_a_graph():
    model, x, graph = KINDS["lstm"]().cuda(), torch.randn(8, 8, 32, device="cuda"), torch.cuda.CUDAGraph()
    with samebits.reproducible():
        model(x)
        with torch.cuda.graph(graph):
            out = model(x)[0]
        assert len({graph.replay() or digest(out) for _ in range(3)}) == 3
