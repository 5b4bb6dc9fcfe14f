"""Compares a call across hardware, and its gradients, with stock PyTorch in float64."""

import torch

from samebits.ops._core.draws import Draw
from tests.harness import assert_same_bits, overridden


def with_gradients(fn, *inputs):
    """The result, then each input's gradient. The result's own is drawn in bfloat16, which every dtype holds."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = fn(*inputs)
    upstream = Draw("upstream").between(-1, 1, *result.shape, dtype=torch.bfloat16).to(result)
    return result.detach(), *torch.autograd.grad(result, inputs, upstream)


def assert_right(fn, *inputs, ran, ulps=8):
    """Returns our results. `ran` is an op of the catalog that must serve the call."""
    with overridden(across="hardware") as counted:
        found = with_gradients(fn, *inputs)
    assert counted[ran], counted
    for ours, exact in zip(found, with_gradients(fn, *(x.double() for x in inputs)), strict=True):
        ours, exact = (x.to_dense() for x in (ours, exact))
        eps, finite = torch.finfo(ours.dtype).eps, exact[exact.isfinite()].abs()
        lost = ulps * min(eps, torch.finfo(torch.float32).eps) * float(finite.max()) if finite.numel() else 0
        torch.testing.assert_close(ours.double(), exact, rtol=eps, atol=lost, equal_nan=True)
    return found


def assert_all_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert_same_bits(ours, theirs)
