"""A fixture that runs a test on the references, on the kernels in Triton's interpreter, and on a GPU."""

import os
import warnings

import pytest

from tests.harness import kernels_on_cpu


@pytest.fixture(params=["reference", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param != "interpreter":
        yield "cuda" if request.param == "cuda" else "cpu"
        return
    pytest.importorskip("triton")
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("the GPU runs these kernels instead")
    with kernels_on_cpu(), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about the infinities that we feed it
        yield "cpu"
