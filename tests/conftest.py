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

import samebits

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Without a GPU, kernels run in Triton's interpreter. This must be set before anything imports Triton.
if not torch.cuda.device_count():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Tests share the cores, so a thread that spins while it waits holds the others up.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

# Child processes import the same samebits as this one: the checkout's, or else the installed one.
TESTS = Path(__file__).parent
SOURCE = TESTS.parent / "src"
FROM_CHECKOUT = Path(samebits.__file__).resolve().is_relative_to(SOURCE.resolve())
PATHS = [FROM_CHECKOUT and str(SOURCE), os.environ.get("PYTHONPATH"), str(TESTS / "startup")]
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


# Workers take whole files, the slow ones first, so that none is left alone with a long one at the end.
SLOW = (
    *("tools/bench/", "tools/check/", "ops/test_compiled_", "launcher/", "tools/diff/", "integrations/"),
    *("distributed/", "ops/", "docs/", "examples/", "runtime/", "endurance/", "mode/", "tools/"),
)
# A benchmark removes and restores every override, which is slow once the hardware level has added its own.
LAST = ("tools/bench/test_hardware",)
NO_BROWSER = (
    "NOT TESTED: the HTML page of `samebits diff`, whose tests need a browser. "
    "Install Chromium (on Debian: apt-get install chromium) and run them again."
)


def pytest_addoption(parser):
    parser.addoption("--installed", action="store_true", help="Fail if samebits is imported from the checkout.")
    parser.addoption("--fresh-processes", action="store_true", help="Start every run of `samebits check` afresh.")
    parser.addoption("--every-launch", action="store_true", help="Compile every launch of the samples for every GPU.")


def pytest_configure(config):
    if config.getoption("--installed") and FROM_CHECKOUT:
        raise pytest.UsageError(f"--installed is given, but samebits comes from {SOURCE}. Use `make test`.")


def pytest_collection_modifyitems(config, items):
    def rank(item):
        path = item.nodeid.removeprefix("tests/")
        if path.startswith(LAST):
            return len(SLOW)
        return next((at for at, prefix in enumerate(SLOW) if path.startswith(prefix)), len(SLOW))

    if hasattr(config, "workerinput"):
        items.sort(key=rank)


def pytest_unconfigure(config):
    """Writes after pytest's own last line. In the list of skipped tests nobody would see it."""
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if terminal and any("Chromium" in str(report.longrepr) for report in terminal.stats.get("skipped", ())):
        terminal.write_line(NO_BROWSER, yellow=True, bold=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() and importlib.util.find_spec("triton")):
        pytest.skip("needs a CUDA GPU and Triton; `make gpu` runs these")


@pytest.fixture(autouse=True, scope="session")
def mended_interpreter():
    if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
        from tests.interpreter import keep_comparisons_boolean

        keep_comparisons_boolean()


@pytest.fixture(autouse=True)
def fresh_plans(request):
    """A plan would go past a test's mocks. So plans are on in GPU tests that have none, and on request."""
    from samebits.runtime.plans import launcher

    mocks = "monkeypatch" in request.fixturenames or hasattr(request.module, "mock")
    wanted = "plans" in request.fixturenames or bool(request.node.get_closest_marker("gpu") and not mocks)
    launcher.reset(enabled=wanted)
    if wanted:
        assert launcher.attach_all(build=True) is None


@pytest.fixture
def plans():
    """What has been planned, by op and by why Python still serves it."""
    from samebits.runtime import dispatch
    from samebits.runtime.plans import launcher

    # The layers that an earlier test's audit or spy left for good would keep their ops in Python.
    whole = {place: [*stack.layers] for place, stack in dispatch._stacks.items() if any(map(_watches, stack.layers))}
    for place, layers in whole.items():
        dispatch._stacks[place].layers[:] = [layer for layer in layers if not _watches(layer)]
        dispatch._rebuild(*place)
    yield launcher.made
    for place, layers in whole.items():
        dispatch._stacks[place].layers.extend(filter(_watches, layers))
        dispatch._stacks[place].layers.sort(key=dispatch._depth)
        dispatch._rebuild(*place)


def _watches(layer):
    return layer.owner == "audit" or getattr(layer.wrap, "__name__", "") == "spied"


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
