"""Reductions of integers whose sums and counts wrap around, against PyTorch."""

from contextlib import nullcontext

import pytest
import torch

from samebits import ops
from samebits.ops._core.draws import Draw
from tests.harness import kernels_on_cpu

WAYS = ["reference", "interpreted", pytest.param("cuda", marks=pytest.mark.gpu)]
# Counts that wrap to a negative number, to -1, to 0 and to a positive one, with and without the old value.
COUNTS = {torch.int8: [0, 3, 127, 128, 200, 254, 255, 256, 300], torch.uint8: [0, 3, 200, 255, 256, 300]}
COUNTS[torch.int16] = [3, 32_768, 40_000]


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("dtype", COUNTS, ids=str)
@pytest.mark.parametrize("way", WAYS)
def test_a_mean_is_pytorchs(way, dtype, include_self):
    if way == "interpreted" and (dtype == torch.int16 or torch.cuda.is_available()):
        pytest.skip("the interpreter serves short inputs, on a machine with no GPU")
    if way == "interpreted":
        pytest.importorskip("triton")
    draw, device = Draw("narrow"), "cuda" if way == "cuda" else "cpu"
    index = torch.repeat_interleave(torch.tensor(COUNTS[dtype]))
    old, terms = (draw.index(n, 3, size=2**16, skewed=False).to(dtype) for n in (len(COUNTS[dtype]), len(index)))
    for name, at in (("index_reduce", index), ("scatter_reduce", index[:, None].expand_as(terms))):
        expected = getattr(torch, name)(old, 0, at, terms, "mean", include_self=include_self)
        with kernels_on_cpu() if way == "interpreted" else nullcontext():
            ours = getattr(ops, name)(
                old.to(device), 0, at.to(device), terms.to(device), "mean", include_self=include_self
            )
        assert torch.equal(ours.cpu(), expected)
