import gc
import importlib.util
import os
import signal
import traceback
from pathlib import Path
from types import SimpleNamespace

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
PATHS = [str(ROOT / "src"), os.environ.get("PYTHONPATH"), str(ROOT / "tests" / "startup")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, PATHS))

# As in those processes.
gc.set_threshold(200_000)

# A shell starts a background job with Ctrl-C ignored, which they would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# PyTorch Geometric 2.8 needs this name, which torch 2.16 dropped.
vars(torch.jit).setdefault("script", lambda code: code)

# With each seed, torch formats the whole stack once for every kind of GPU, and pytest's is deep.
for backend in (torch.cuda, torch.xpu, torch.mtia):
    backend.traceback = SimpleNamespace(**vars(traceback) | {"format_stack": lambda: traceback.format_stack(limit=2)})


def pytest_addoption(parser):
    parser.addoption("--fresh-processes", action="store_true", help="Start every run of `samebits check` afresh.")
    parser.addoption("--every-launch", action="store_true", help="Compile every launch of the cases for every GPU.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() and importlib.util.find_spec("triton")):
        pytest.skip("needs a CUDA GPU and Triton; `make gpu` runs these")


@pytest.fixture(autouse=True, scope="session")
def mended_interpreter():
    if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
        from tests.interpreter import keep_comparisons_boolean

        keep_comparisons_boolean()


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
