"""The implementations that must give a C kernel's bits across hardware. Each yields the device for its tensors."""

import os
from contextlib import contextmanager

import pytest

from samebits.ops._core.cpu.launch import CpuKernel
from tests.harness import kernels_on_cpu, references_on_cpu, using_instructions


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@contextmanager
def _reference():
    with references_on_cpu():
        yield "cpu"


@contextmanager
def _interpreter():
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("the GPU runs these kernels instead")
    from tests.interpreter import fused_multiply_adds

    with kernels_on_cpu(), fused_multiply_adds():
        yield "cpu"


@contextmanager
def _plain_c():
    """With 16-byte vectors. The variants that each kernel has loaded are put aside meanwhile."""
    variant, loaded = CpuKernel.variant, {}

    def plain(kernel, args):
        kept, kernel._loaded = kernel._loaded, loaded.setdefault(kernel, {})
        try:
            return variant(kernel, args)
        finally:
            kernel._loaded = kept

    with pytest.MonkeyPatch.context() as patch, using_instructions("DEFAULT"):
        patch.setattr(CpuKernel, "variant", plain)
        yield "cpu"


@contextmanager
def _gpu():
    yield "cuda"


_QUIET = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about infinities
each_way = pytest.mark.parametrize(
    "way",
    [
        pytest.param(_reference, id="reference"),
        pytest.param(_interpreter, id="Triton", marks=[pytest.mark.thorough, _QUIET]),
        pytest.param(_plain_c, id="plain C", marks=pytest.mark.thorough),
        pytest.param(_gpu, id="cuda", marks=pytest.mark.gpu),
    ],
)
