"""Tiers 2 and 4: each kernel gives its reference's bits, in Triton's interpreter and on a GPU."""

import os
from contextlib import nullcontext

import pytest
import torch

from tests.harness import assert_same_bits, digest, kernels_on_cpu, overridden
from tests.samples import SMALL, family, golden, is_portable, label, path, run

pytest.importorskip("triton")
each_sample = pytest.mark.parametrize("sample", SMALL, ids=label)


def assert_matches(sample, actual, expected):
    if is_portable(sample):
        return assert_same_bits(actual, expected)
    # The same order of operations, with another library's exp, log or matrix product.
    eps, scale = torch.finfo(expected.dtype).eps, float(expected[expected.isfinite()].abs().max())
    lost = 16 * min(eps, torch.finfo(torch.float32).eps) * scale
    torch.testing.assert_close(actual.cpu(), expected, rtol=eps, atol=lost, equal_nan=True)


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="the GPU runs these kernels instead")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the infinities that we feed it
@each_sample
def test_interpreted(sample):
    from tests.interpreter import fused_multiply_adds

    with overridden(across=sample.across):
        expected = run(sample)
    # Memory is filled so that reading unwritten scratch shows.
    rounding = fused_multiply_adds() if is_portable(sample) else nullcontext()
    with overridden(across=sample.across, fill_memory=True) as ran, kernels_on_cpu(), rounding:
        actual = run(sample)
    assert ran[path(sample)]
    assert_matches(sample, actual, expected)


@pytest.mark.gpu
@each_sample
def test_on_gpu(sample):
    if (family(sample), sample.across) == ("pointwise", "batches"):
        pytest.skip("only the CPU's elementwise kernels are replaced")
    with overridden(across=sample.across):
        expected = run(sample)
    digests = set()
    for _ in range(3):
        with overridden(across=sample.across, fill_memory=True) as ran:
            actual = run(sample, "cuda")
        assert ran[path(sample)]
        assert_matches(sample, actual, expected)
        digests.add(digest(actual))
    assert digests == {golden(sample) if is_portable(sample) else digest(actual)}
