import os
from contextlib import nullcontext

import pytest

from tests.harness import DEVICES, kernels_on_cpu, overridden, references_on_cpu

INTERPRETED = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="the GPU runs these kernels instead")


@pytest.fixture(params=["C", "reference", pytest.param("Triton", marks=INTERPRETED), DEVICES[1]])
def implementation(request):
    """Where to put tensors, with each implementation in turn serving them across batches."""
    way = {"reference": references_on_cpu, "Triton": kernels_on_cpu}.get(request.param, nullcontext)
    with overridden(across="batches"), way():
        yield "cuda" if request.param == "cuda" else "cpu"
