import ctypes
import os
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
