"""Across batches, a recurrence may be cut anywhere, and every kernel has the reference's bits."""

import os

import pytest
import torch

import samebits
from samebits import ops
from samebits.ops._core import backend
from samebits.ops._core.draws import Draw
from samebits.ops._core.native import native
from samebits.ops.sequence.reference import stepwise as reference
from tests.harness import DEVICES, assert_same_bits, kernels_on_cpu

each_rule = pytest.mark.parametrize("delta", [True, False])


def operands(device, time=70):
    draw = Draw("stepwise", device)
    q, k, v = (draw.between(-1, 1, 1, time, heads, width) for heads, width in ((2, 20), (2, 20), (4, 12)))
    return q, k, v, draw.between(-0.5, 0, 1, time, 4), draw.between(0, 1, 1, time, 4)


def run(delta, q, k, v, gate, beta, **options):
    if delta:
        return ops.gated_delta_rule(q, k, v, gate, beta, normalize_qk=True, **options)
    return ops.mamba2_scan(v, beta, gate.new_full((4,), -0.5), k, q, D=gate.new_ones(4), **options)


@each_rule
@pytest.mark.parametrize("device", DEVICES)
def test_cuts_and_packing_move_no_bit(delta, device):
    def in_pieces():
        state, outputs = None, []
        for piece in zip(*(x.split([3, 65, 1, 1], 1) for x in operands(device)), strict=True):
            out, state = run(delta, *piece, initial_state=state)
            outputs.append(out)
        return torch.cat(outputs, 1), state

    assert not torch.equal(in_pieces()[0], run(delta, *operands(device))[0])
    with samebits.reproducible(across="batches"):
        (out, state), cut = run(delta, *operands(device)), in_pieces()
        joined = (torch.cat([x[:, 5:12], x], 1) for x in operands(device))
        packed = run(delta, *joined, cu_seqlens=torch.tensor([0, 7, 7, 77], device=device))
    for actual, expected in ((cut[0], out), (cut[1], state), (packed[0][:, 7:], out), (packed[1][2:], state)):
        assert_same_bits(actual, expected)
    exact = run(delta, *(x.double() for x in operands("cpu")))
    torch.testing.assert_close((out.cpu().double(), state.cpu().double()), exact, rtol=0, atol=1e-5)


@each_rule
def test_gradients_are_those_of_the_chunked_form(delta):
    def gradients():
        q, k, v, gate, beta = (x.requires_grad_() for x in operands("cpu"))
        return torch.autograd.grad(sum(x.square().sum() for x in run(delta, q, k, v, gate, beta)), (q, k, v, beta))

    with samebits.reproducible(across="batches"):
        ours = gradients()
    torch.testing.assert_close(ours, gradients(), rtol=1e-4, atol=1e-4)


@each_rule
@pytest.mark.parametrize("device", [*DEVICES, "interpreter"])
def test_kernels_have_the_references_bits(delta, device):
    def advanced(advance, device):
        draw = Draw("bits", device)
        q, k, v = (draw.between(-1, 1, 6, heads, width) for heads, width in ((1, 24), (1, 24), (2, 40)))
        tokens = reference.Tokens(q, k, v, draw.between(0, 1, 6, 2), draw.between(0, 1, 6, 2), draw.values(2))
        initial = draw.values(2, 2, 24, 40) if delta else draw.values(2, 2, 40, 24).mT
        out, final = torch.empty_like(v), torch.empty_like(initial)
        advance(out, final, initial, tokens, torch.tensor([0, 2, 6], device=device), 0.3, delta)
        return torch.cat([out.flatten(), final.flatten()])

    expected = advanced(lambda *args: native(reference.advance, *args), "cpu")
    if device != "interpreter":
        return assert_same_bits(
            advanced(backend.pick(reference.advance, torch.ones(1, device=device)), device), expected
        )
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("the GPU runs these kernels instead")
    with kernels_on_cpu():
        # The interpreter rounds the product in a multiply-add.
        return torch.testing.assert_close(advanced(backend.pick(reference.advance, expected), "cpu"), expected)
