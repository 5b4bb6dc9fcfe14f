"""Tiers 2 and 4: each kernel gives its reference's bits, in Triton's interpreter and on a GPU."""

import os

import pytest
import torch

from tests.cases import CASES
from tests.harness import assert_same_bits, digest, kernels_on_cpu, overridden
from tests.ops.test_references import GOLDEN

pytest.importorskip("triton")
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def assert_matches(case, actual, expected):
    if case.portable:
        return assert_same_bits(actual, expected)
    # The same order of operations, with another library's exp, log or matrix product.
    eps, scale = torch.finfo(expected.dtype).eps, float(expected[expected.isfinite()].abs().max())
    lost = 16 * min(eps, torch.finfo(torch.float32).eps) * scale
    torch.testing.assert_close(actual.cpu(), expected, rtol=eps, atol=lost, equal_nan=True)


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="the GPU runs these kernels instead")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the infinities that we feed it
@each_case
def test_interpreted(case):
    with overridden():
        expected = case()
    with overridden(fill_memory=True) as ran, kernels_on_cpu():  # so that reading unwritten scratch shows
        actual = case()
    assert ran[case.path]
    assert_matches(case, actual, expected)


@pytest.mark.gpu
@each_case
def test_on_gpu(case):
    with overridden():
        expected = case()
    # Triton launches the first call, we launch the second, and the third is replayed.
    digests = set()
    for _ in range(3):
        with overridden(fill_memory=True) as ran:
            actual = case("cuda")
        assert ran[case.path]
        assert_matches(case, actual, expected)
        digests.add(digest(actual))
    assert digests == {GOLDEN["digests"][case.name] if case.portable else digest(actual)}
