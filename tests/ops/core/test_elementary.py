"""The elementary functions: accurate, and the same in plain torch, in C on each instruction set, and in Triton."""

import os
from functools import cache

import numpy as np
import pytest
import torch

from samebits.ops._core.cpu.launch import CpuKernel
from samebits.ops._core.draws import Draw
from samebits.ops._core.reference import elementary as reference
from tests.harness import assert_same_bits, instruction_sets, using_instructions

EXACT = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


@cache
def inputs(dtype):
    draw, info = Draw("elementary"), torch.finfo(dtype)
    any_bits = draw.index(4000 * dtype.itemsize, size=256, skewed=False).to(torch.uint8).view(dtype)
    ends = torch.tensor([info.max, info.tiny, info.tiny * info.eps], dtype=dtype)
    ranges = [draw.between(-end, end, 4000, dtype=dtype) * 1.0000001 for end in (1, 3, 20, 110, 750)]
    x = torch.cat([any_bits, *ranges, ends, ends.log(), torch.tensor([0, 1, torch.inf, torch.nan])])
    return torch.cat([x, -x])


@cache
def expected(dtype):
    return torch.stack([getattr(reference, name)(inputs(dtype)) for name in EXACT])


@each_dtype
@pytest.mark.parametrize("name", EXACT)
def test_within_two_ulps(name, dtype):
    if np.finfo(np.longdouble).eps >= torch.finfo(dtype).eps:
        pytest.skip("needs a wider type to compare with")
    found = expected(dtype)[[*EXACT].index(name)].numpy()
    with np.errstate(all="ignore"):
        exact = EXACT[name](inputs(dtype).numpy().astype(np.longdouble))
        rounded = exact.astype(found.dtype)
        ordinary = np.isfinite(rounded) & (exact != 0)
        assert (abs(found - exact) / np.spacing(abs(rounded)))[ordinary].max() <= 2
    assert_same_bits(torch.from_numpy(found[~ordinary]), torch.from_numpy(rounded[~ordinary]))


@each_dtype
@pytest.mark.parametrize("instructions", instruction_sets())
def test_in_c(instructions, dtype):
    x = inputs(dtype)
    with using_instructions(instructions):
        CpuKernel(__file__, "every_function")(1, out := x.new_empty(len(EXACT), len(x)), x, len(x))
    assert_same_bits(out, expected(dtype))


def in_triton(x):
    from tests.ops.core.elementary_kernel import every_function

    every_function(-(-len(x) // 2048), 4, out := x.new_empty(len(EXACT), len(x)), x, len(x), 2048)
    return out


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="the GPU runs this kernel instead")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the infinities that we feed it
@each_dtype
def test_interpreted(dtype):
    pytest.importorskip("triton")
    from tests.interpreter import fused_multiply_adds

    with fused_multiply_adds():
        assert_same_bits(in_triton(inputs(dtype)[::25].contiguous()), expected(dtype)[:, ::25])


@pytest.mark.gpu
@each_dtype
def test_on_a_gpu(dtype):
    x = inputs(dtype).cuda()
    assert_same_bits(in_triton(x), expected(dtype))
    assert_same_bits(torch.stack([getattr(reference, name)(x) for name in EXACT]), expected(dtype))
