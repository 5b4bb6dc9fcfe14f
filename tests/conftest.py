import importlib.util
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Without a GPU, kernels run in Triton's interpreter. This must be set before anything imports Triton.
if not torch.cuda.device_count():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Tests share the cores, so a thread that spins while it waits holds the others up.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# Child processes import this checkout, installed or not.
ROOT = Path(__file__).parents[1]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() and importlib.util.find_spec("triton")):
        pytest.skip("needs a CUDA GPU and Triton; `make gpu` runs these")


@pytest.fixture
def restored_precision():
    from samebits.runtime import tf32

    before = tf32.State.current()
    yield
    before.restore()


@pytest.fixture(autouse=True)
def stock_functions():
    """Importing PyTorch Geometric replaces these, with ones that refuse 0-dim tensors."""
    before = torch.index_select, torch.select
    yield
    torch.index_select, torch.select = before
