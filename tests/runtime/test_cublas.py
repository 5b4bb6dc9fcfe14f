from unittest import mock

import pytest
import torch

import samebits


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
