"""Scatters of whole rows take one launch, give the references' bits, and refuse what PyTorch refuses."""

import os
from contextlib import nullcontext

import pytest
import torch

from tests.harness import DEVICES, assert_same_bits, kernels_on_cpu, overridden


def wide(index, src):
    return index.view(-1, *[1] * (src.dim() - 1)).expand_as(src)


CALLS = {
    "index_add": lambda out, index, src: out.index_add_(-out.dim(), index, src),
    "index_copy": lambda out, index, src: out.index_copy_(0, index, src),
    "index_reduce": lambda out, index, src: out.index_reduce_(0, index.int(), src, "mean", include_self=False),
    "scatter": lambda out, index, src: out.scatter_(0, wide(index, src), src),
    "scatter_add": lambda out, index, src: out.scatter_add_(0, wide(index, src), src),
    "scatter_reduce": lambda out, index, src: out.scatter_reduce_(0, wide(index, src), src, "amax"),
    "index_put": lambda out, index, src: out.index_put_((index - len(out),), src),
    "embedding_backward": lambda out, index, src: torch.ops.aten.embedding_dense_backward(
        src.view(len(src), -1), index, len(out), 2, True
    ),
}


def kernels(device):
    if device == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("the GPU runs these kernels instead")
    return kernels_on_cpu() if device == "cpu" else nullcontext()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CALLS)
def test_rows_get_the_references_bits(name, device):
    torch.manual_seed(0)
    for row, dtype in ((), torch.float32), ((2, 4), torch.bfloat16):
        out, index, src = torch.randn(9, *row).to(dtype), torch.randint(7, (80,)), torch.randn(40, *row).to(dtype)
        with overridden():
            expected = CALLS[name](out.clone(), index[::2], src)
        with kernels(device), overridden() as ran:
            found = CALLS[name](out.to(device), index.to(device)[::2], src.to(device))
        assert ran[f"{name}/small"] == 1 or name == "embedding_backward"
        assert_same_bits(found, expected)


@pytest.mark.parametrize("device", DEVICES)
def test_bad_calls_still_raise_pytorchs_errors(device):
    out, index = torch.zeros(4, 2, device=device), torch.tensor([0, 1], device=device)
    src = torch.ones(2, 2, device=device)
    with kernels(device), overridden() as ran:
        for bad in (
            (index, src.double()),
            (index, out[1:3]),
            (index[:1], src),
            (index.float(), src),
            (index, src[:, :1]),
        ):
            with pytest.raises((RuntimeError, IndexError)):
                out.index_add_(0, *bad)
        with pytest.raises(RuntimeError):
            out.index_copy_(0, index.int(), src)
    assert not ran and not out.any()
