import ctypes
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import samebits
from samebits.mode import nvml
from samebits.runtime import cublas


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::samebits.SamebitsWarning")
@pytest.mark.skipif(hasattr(torch.backends.cuda, "cublas_workspace_size"), reason="this torch resizes its workspaces")
@pytest.mark.parametrize(("capability", "dropped"), [((8, 0), True), ((9, 0), False)])
def test_a_late_default_drops_workspaces_of_the_old_size(capability, dropped, monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    x = torch.ones(64, 64, device="cuda")
    expected = x @ x
    held = torch.cuda.memory_allocated()
    with mock.patch("torch.cuda.get_device_capability", lambda device: capability), samebits.reproducible():
        assert (torch.cuda.memory_allocated() < held) == dropped
        assert torch.equal(x @ x, expected)


@pytest.mark.filterwarnings("ignore::samebits.SamebitsWarning")
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build")
@pytest.mark.parametrize(
    ("majors", "value", "hidden"), [([9, 9], ":4096:8", True), ([9, 8], ":4096:8", False), ([9], ":16:8", False)]
)
def test_native_code_misses_only_a_value_that_changes_nothing(majors, value, hidden, monkeypatch):
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    monkeypatch.setattr(nvml, "driver", lambda: nvml.Driver("1", tuple(nvml.Gpu("", (major, 0)) for major in majors)))
    monkeypatch.setattr(cublas, "_reads_on_every_call", lambda: True)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", value)
    with samebits.reproducible():
        with samebits.reproducible():
            pass
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == value
        assert getenv(b"CUBLAS_WORKSPACE_CONFIG") == (None if hidden else value.encode())
    assert getenv(b"CUBLAS_WORKSPACE_CONFIG") == value.encode()


@pytest.mark.parametrize(("size", "warns"), [(None, False), (32 << 20, False), (8320 << 10, True)])
def test_a_late_default_warns_only_if_workspaces_keep_another_size(size, warns, monkeypatch, recwarn):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    monkeypatch.setattr("samebits.mode.findings._said", set())
    backend = SimpleNamespace() if size is None else SimpleNamespace(cublas_workspace_size=lambda: size)
    started = mock.Mock(**{"backends.cuda": backend, "version.hip": None, "cuda.device_count.return_value": 0})
    monkeypatch.setattr(cublas, "torch", started)
    with samebits.reproducible():
        assert any("CUBLAS_WORKSPACE_CONFIG comes too late" in str(each.message) for each in recwarn) == warns


LATE = """
import sys, torch, samebits
if sys.argv[1]:
    torch.eye(64, device="cuda") @ torch.eye(64, device="cuda")
with samebits.reproducible():
    x = torch.randn(64, 100_000, device="cuda")
    print(samebits.digest([x @ x.T, x.half() @ x.half().T]))
"""


@pytest.mark.gpu
def test_entering_after_a_product_gives_the_same_bits_or_a_warning():
    environ = {name: value for name, value in os.environ.items() if name != "CUBLAS_WORKSPACE_CONFIG"}
    early, late = (
        subprocess.run([sys.executable, "-c", LATE, when], env=environ, capture_output=True, text=True, check=True)
        for when in ("", "late")
    )
    if "too late" in late.stderr:
        assert torch.cuda.get_device_capability()[0] != 9
    else:
        assert early.stdout == late.stdout
