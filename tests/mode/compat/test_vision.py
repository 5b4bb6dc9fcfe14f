"""torchvision's Python code treats GPU tensors differently under PyTorch's flag. Fake ones show that without a GPU."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import samebits

ops = pytest.importorskip("torchvision.ops")
pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of PyTorch")


class Reached(Exception):
    pass


def rewrite(x, *args):
    return x.sum()


@pytest.fixture
def flagged(monkeypatch):
    """PyTorch's flag alone, on a machine where torchvision could compile its rewrite."""
    monkeypatch.setattr("torch._dynamo.utils.has_triton", lambda: True)
    monkeypatch.setattr(sys.modules["torchvision.ops.roi_align"], "_roi_align", rewrite)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def on_gpu(*shape):
    return torch.empty(shape, device="cuda")


@pytest.mark.parametrize("compiled", [False, True])
def test_roi_align_keeps_its_native_forward_under_the_mode_only(flagged, compiled):
    pool = ops.RoIAlign(2, 1.0, 2)
    with FakeTensorMode():
        args = on_gpu(1, 3, 4, 4), on_gpu(5, 5)
    # torchvision's own check breaks the graph.
    inside, outside = (torch.compile(pool, backend="eager", fullgraph=on) if compiled else pool for on in (True, False))
    with samebits.reproducible():
        assert inside(*args).shape == (5, 3, 2, 2)
    assert outside(*args).shape == ()
    with samebits.reproducible():
        assert outside(*args).shape == (5, 3, 2, 2)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this release has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_roi_align_can_still_be_scripted(flagged):
    x, rois = torch.randn(1, 2, 4, 4), torch.tensor([[0, 0, 0, 3.0, 3]])
    assert torch.equal(torch.jit.script(ops.roi_align)(x, rois, 2), ops.roi_align(x, rois, 2))


@pytest.mark.parametrize("op", ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d"])
def test_backward_formulas_refuse_outside_the_mode_only(flagged, op):
    formulas = pytest.importorskip("torchvision._autograd_registrations", reason="this release refuses in its kernels")
    formula = getattr(formulas, f"_{op}_backward")
    with FakeTensorMode():
        grads = [on_gpu(1)] * (1 if op in ("roi_align", "deform_conv2d") else 2)
    # A formula refuses before it unpacks what was saved.
    context = mock.Mock()
    type(context).saved_tensors = mock.PropertyMock(side_effect=Reached)
    with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
        formula(context, *grads)
    with samebits.reproducible():
        with pytest.raises(Reached):
            formula(context, *grads)
        with pytest.raises(RuntimeError, match="another op does not have"):
            torch._prims_common.alert_not_deterministic("another op")


LATE_IMPORT = """
import sys, torch, samebits
samebits.set_seed(0)
assert "torchvision" not in sys.modules
from torchvision.ops import roi_align
torch._dynamo.utils.has_triton = lambda: True
sys.modules["torchvision.ops.roi_align"]._roi_align = None
with torch._subclasses.fake_tensor.FakeTensorMode():
    print(list(roi_align(torch.empty(1, 3, 4, 4, device="cuda"), torch.empty(5, 5, device="cuda"), 2).shape))
print(sum(schema.startswith("torchvision::") for schema, _ in samebits.runtime.dispatch._stacks))
"""


def test_torchvision_may_be_imported_after_the_mode_starts():
    done = subprocess.run([sys.executable, "-c", LATE_IMPORT], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[5, 3, 2, 2]", "5"], done.stderr


def test_batched_nms_shifts_no_box_across_hardware():
    """Shifted by 2^25, the two small boxes would become one. PyTorch shifts on a GPU where a CPU doesn't."""
    boxes = torch.tensor([[0, 0, 2.0**25, 1], [0, 0, 4, 4], [1, 1, 5, 5]])
    given = boxes, torch.tensor([3.0, 2.0, 1.0]), torch.tensor([0, 1, 1]), 0.5
    with samebits.reproducible(across="hardware"):
        assert ops.batched_nms(*given).tolist() == [0, 1, 2]
    assert ops.batched_nms(*given).tolist() == [0, 1]
