"""The table of what `across="batches"` leaves to PyTorch or refuses, against the dispatcher."""

import pytest
import torch

from samebits import catalog
from samebits.catalog.grouping import DEVICES, UNLISTED, group_of, stem
from samebits.mode import fail_closed
from samebits.ops._core.calls import Axis, forward
from samebits.ops._core.draws import Draw
from samebits.runtime import operators
from samebits.tools.probe.survey.rows import differences
from tests import harness
from tests.catalog import regenerate

# A newer release may add ops, which are refused until they are listed, and drop others.
as_classified = pytest.mark.skipif(not torch.__version__.startswith("2.14."), reason="the table follows torch 2.14")


@as_classified
def test_every_kernel_of_aten_has_a_verdict():
    ours = {stem(name.removeprefix("aten.")) for entry in catalog.entries("batches") for name in entry.reached_as}
    refused = (kernel for device in DEVICES for kernel in fail_closed.refused(device))
    unlisted = (kernel for kernel in refused if group_of(kernel.schema, *kernel[2:]) is UNLISTED)
    # What remains is the rare forms of ops that we override.
    assert sorted({stem(kernel.schema) for kernel in unlisted} - ours) == []


def test_every_op_of_samebits_has_a_verdict():
    own = [name for name in operators.other_libraries() if name.startswith("samebits::")]
    assert own and [name for name in own if group_of(name) is UNLISTED] == []


@as_classified
@pytest.mark.parametrize(("across", "gone"), [("batches", {"cholesky"}), ("hardware", set())])
def test_no_name_is_misspelt(across, gone):
    real = {stem(name) for name in torch._C._dispatch_get_all_op_names()}
    groups = catalog.groups(None, across)
    listed = {op.partition(".")[0] for group in groups for op in group.ops if not {"*", ":"} & set(op)}
    assert listed - real == gone  # since torch 2.13


@pytest.mark.parametrize(
    ("call", "verdict"),
    [
        (("brand_new_op",), "refused"),
        (("brand_new_op_backward",), "outside"),
        (("other::flash_backward",), "refused"),
        (("scatter_.src",), "safe"),
        (("_softmax", "CPU", "sparse"), "refused"),
        (("cumsum", "CPU"), "safe"),
        (("cumsum", "CUDA"), "refused"),
        (("sum", "CPU", "dense", True), "safe"),
        (("sum.dim_IntList", "CPU", "dense", False), "refused"),
    ],
)
def test_a_verdict_is_for_one_kernel(call, verdict):
    assert group_of(*call).verdict == verdict


@pytest.mark.parametrize("device", harness.DEVICES)
def test_torchvisions_ops_keep_the_promise(device):
    """OpInfo has no samples of them."""
    vision = pytest.importorskip("torchvision").ops
    draw = Draw("vision", device)
    image, corners = draw.values(5, 12, 9, 11), draw.between(0, 4, 5, 3, 2)
    boxes, offsets, weight = torch.cat([corners, corners + 4], 2), draw.values(5, 18, 7, 9), draw.values(6, 12, 3, 3)

    def pooled(op):
        return lambda image, boxes: op(image, list(boxes), 2).unflatten(0, (-1, 3))

    calls = [forward(pooled(op), image, boxes) for op in (vision.roi_align, vision.ps_roi_align, vision.ps_roi_pool)]
    for call in (*calls, forward(vision.deform_conv2d, image, offsets, weight)):
        call.rows = Axis((0, 0), 0)
        with harness.overridden(across="batches"):
            assert differences(call) == []


@pytest.mark.parametrize("across", regenerate.GROUPED_PAGES)
def test_the_page_is_current(across):
    page = regenerate.GROUPED_PAGES[across].read_text()
    assert page == regenerate.grouped_page(across), "run `python -m tests.catalog.regenerate`"
