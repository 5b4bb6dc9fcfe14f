"""The backward of torchvision's ops: against its CPU kernels in float64, and our kernels against the references."""

import pytest
import torch

from samebits.ops.sampling import deform, roi
from samebits.ops.sampling.reference import roi as reference
from samebits.ops.sampling.reference.roi import Alignment
from tests.harness import assert_same_bits, kernels_on_cpu, overridden
from tests.ops.sampling.test_sampling import assert_all_same, interpreted, pytestmark, seeded  # noqa: F401
from tests.ops.test_opinfo import assert_close, evaluate

vision = pytest.importorskip("torchvision.ops")
raw = torch.ops.torchvision

POOLS = [
    *(("roi_align", {"sampling_ratio": n, "aligned": on}) for n in (-1, 0, 1, 3, 5) for on in (False, True)),
    *(("ps_roi_align", {"sampling_ratio": n}) for n in (-1, 2)),
    ("roi_pool", {}),
    ("ps_roi_pool", {}),
]
each_op = pytest.mark.parametrize("op", ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"])


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=torch.float64).to(dtype)


def boxes(count, dtype=torch.float64):
    """Of every size, inside and outside a 9 x 12 image at half scale. Some are empty, some inside out."""
    corner = randn(count, 2) * 8 + 6
    edges = torch.cat([corner, corner + (randn(count, 2) * 1.5 + 2).exp()], 1)
    edges[::2] = edges[::2].round()
    edges[0], edges[1], edges[2] = edges[0].roll(2), edges[1, :2].repeat(2), torch.tensor([-90, -50, 200, 300])
    return torch.cat([torch.randint(2, (count, 1)), edges], 1).to(dtype)


def ours(op, *args, **options):
    with overridden(fill_memory=True) as ran:
        found = evaluate(getattr(vision, op), args, options)[1:]
    assert ran[f"{op}_backward"] == 1
    assert all(x.is_contiguous() for x in found)
    return found


def exact(op, *args, **options):
    return evaluate(getattr(vision, op), args, options, wide=True)[1:]


@pytest.mark.parametrize(("op", "options"), POOLS, ids=str)
def test_boxes_match_torchvision(op, options):
    for bins, size, scale in (((2, 3), (9, 12), 0.5), ((3, 1), (1, 5), 0.21), ((1, 1), (20, 1), 1)):
        args = randn(2, 12, *size).requires_grad_(), boxes(16), bins, scale
        torch.testing.assert_close(ours(op, *args, **options), exact(op, *args, **options), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_ps_roi_pool_rounds_its_bins_as_the_forward_pass_does(dtype):
    lengths = torch.arange(1, 64).view(-1, 1)
    rois = torch.cat([lengths * 0, lengths * 0, lengths * 0, lengths, lengths * 0 + 1], 1).to(dtype)
    x = randn(1, 7, 2, 66, dtype=dtype).requires_grad_()
    for box in rois.split(1):
        expected = evaluate(vision.ps_roi_pool, (x, box, (1, 7)), {})[1:]
        torch.testing.assert_close(ours("ps_roi_pool", x, box, (1, 7)), expected)


def test_an_enormous_box_takes_no_longer_than_its_pixels():
    rois = torch.tensor([[0, -5e8, -5e8, 5e8, 5e8]], dtype=torch.float64)
    with overridden():
        found = raw._roi_align_backward(rois.new_ones(1, 1, 1, 1), rois, 1, 1, 1, 1, 1, 5, 5, -1, True)
    torch.testing.assert_close(found[0, 0, 1:4, 1:4] * 1e18, rois.new_ones(3, 3))


@pytest.mark.parametrize("ratio", [2, -1])
def test_an_infinite_gradient_stays_in_its_bin(ratio):
    grad, rois = randn(1, 2, 2, 2), torch.tensor([[0, 0.3, 0.4, 6.2, 6.1]], dtype=torch.float64)
    grad[0, 1, 0, 1] = torch.inf
    args = grad, rois, 1, 2, 2, 1, 2, 9, 9, ratio, False
    with overridden():
        found = raw._roi_align_backward(*args)
    torch.testing.assert_close(found, raw._roi_align_backward(*args))


@each_op
def test_no_boxes(op):
    x = randn(2, 4, 3, 3).requires_grad_()
    assert_all_same(ours(op, x, randn(0, 5), 2), [torch.zeros_like(x)])


@each_op
def test_bad_calls_raise(op):
    grad, rois, saved = randn(3, 2, 2, 2), boxes(3), torch.zeros(3, 2, 2, 2, dtype=torch.int32)

    def call(grad=grad, rois=rois, saved=saved, channels=None):
        shape = 2, channels or (8 if op.startswith("ps_") else 2), 4, 4
        rest = {"roi_align": (1, 2, 2, *shape, 2, False), "ps_roi_align": (saved, 1, 2, 2, 2, *shape)}
        with overridden():
            return getattr(raw, f"_{op}_backward")(grad, rois, *rest.get(op, (saved, 1, 2, 2, *shape)))

    assert call().shape[2:] == (4, 4)
    bad = [{"grad": grad[1:]}, {"grad": grad[..., :1]}, {"rois": rois[:, :4]}, {"rois": rois.float()}, {"channels": 9}]
    for change in bad + ([] if op == "roi_align" else [{"saved": saved[1:]}, {"saved": saved.long()}]):
        with pytest.raises(RuntimeError, match=f"^{op}: "):
            call(**change)
    for image in (2, -1):
        with pytest.raises(IndexError, match="out of bounds"):
            call(rois=rois.index_fill(1, torch.tensor(0), image))


def test_many_samples_are_merged_into_tables(monkeypatch):
    monkeypatch.setattr(roi, "_MOST_SAMPLES", 10)
    args = randn(2, 3, 9, 12).requires_grad_(), boxes(5), 2, 0.5, 2
    with overridden() as ran:
        found = evaluate(vision.roi_align, args, {})[1:]
    assert ran["roi_align_backward/gather"]
    torch.testing.assert_close(found, exact("roi_align", *args))


@interpreted
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
@pytest.mark.parametrize("aligned", [False, True])
def test_kernels_sample_where_the_references_do(dtype, aligned):
    from samebits.ops.sampling.kernels import roi as kernels

    rois = boxes(10, dtype)
    rois[3, 1], rois[4, 4], rois[5, 3], rois[6, 2] = torch.nan, torch.inf, 6e4, -torch.inf
    args = rois, (3, 2), (2, 1, 6, 7), Alignment(0.3, 2, aligned)
    assert_all_same(kernels.locate(*args), reference.locate(*args))
    for axis, ratio in ((0, -1), (1, 3)):
        args = rois, axis, 3, 8, Alignment(0.3, ratio, aligned)
        assert_same_bits(kernels.tabulate(*args), reference.tabulate(*args))


@interpreted
def test_the_gather_goes_through_boxes_and_channels_in_blocks(monkeypatch):
    monkeypatch.setattr("samebits.ops.sampling.kernels.roi_gather.BOXES", 2)
    rois = boxes(5, torch.float32)
    rois[:, 0] = 0
    grad = randn(5, 33, 1, 3, dtype=torch.float32).contiguous(memory_format=torch.channels_last)
    args = grad, rois, 0.25, 1, 3, 1, 33, 3, 7, -1, False
    with overridden(fill_memory=True):
        expected = raw._roi_align_backward(*args)
        with kernels_on_cpu():
            assert_same_bits(raw._roi_align_backward(*args), expected)


def convolution(images=2, channels=6, taps=(3, 2), groups=1, shared=1, masked=True, dtype=torch.float64, **options):
    x, weight = randn(images, channels, 5, 6), randn(6, channels // groups, *taps)
    size = torch.conv2d(x, weight, groups=groups, **options).shape[2:]
    count = shared * taps[0] * taps[1]
    tensors = {"input": x, "offset": randn(images, 2 * count, *size) * 2, "weight": weight, "bias": randn(6)}
    # Offsets start as zeros, which puts points on pixels and on the edge of the padding.
    tensors["offset"][:1].round_()
    if masked:
        tensors["mask"] = randn(images, count, *size)
    return {**{name: x.to(dtype).requires_grad_() for name, x in tensors.items()}, **options}


@pytest.mark.parametrize(
    "options",
    [
        {"masked": False, "padding": 1},
        {"groups": 3, "shared": 2, "stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)},
        {"groups": 6, "shared": 6, "taps": (1, 1)},
        {"channels": 18, "groups": 2, "taps": (1, 3), "stride": 3, "images": 1},
        {"images": 0},
    ],
    ids=str,
)
def test_deform_conv2d_matches_torchvision(options):
    call = convolution(**options)
    torch.testing.assert_close(ours("deform_conv2d", **call), exact("deform_conv2d", **call), rtol=1e-11, atol=1e-11)


def test_deform_conv2d_in_slabs_and_half_precision(monkeypatch):
    monkeypatch.setattr(deform, "_MOST_POINTS", 400)
    call = convolution(images=5, groups=2, dtype=torch.float16, padding=1)
    assert_close(ours("deform_conv2d", **call), exact("deform_conv2d", **call))


def test_deform_conv2d_ignores_strides_and_autocast():
    call = convolution(dtype=torch.float32)
    expected = ours("deform_conv2d", **call)
    call = {name: x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for name, x in call.items()}
    result = vision.deform_conv2d(**call)
    upstream = (torch.arange(result.numel()) % 7 - 3.0).view(result.shape).contiguous(memory_format=torch.channels_last)
    with overridden(), torch.autocast("cpu"):
        assert_all_same(torch.autograd.grad(result, list(call.values()), upstream, create_graph=True), expected)


def test_bad_deform_conv2d_calls_raise():
    x, offset, weight, bias, mask = (x.detach() for x in convolution().values())
    good = [randn(2, 6, 3, 5), x, weight, offset, mask, bias, 1, 1, 0, 0, 1, 1, 1, 1, True]
    smaller = [(at, good[at][1:]) for at in range(6)]
    for at, bad in (*smaller, (1, x[0]), (3, offset.float()), (6, 0), (8, -1), (10, 2), (12, 4), (13, 0), (13, 2)):
        with overridden(), pytest.raises(RuntimeError, match=r"^deform_conv2d: "):
            raw._deform_conv2d_backward(*good[:at], bad, *good[at + 1 :])


@interpreted
@pytest.mark.parametrize(("dtype", "masked"), [(torch.float16, True), (torch.float64, False)], ids=str)
def test_deform_conv2d_kernels_give_the_references_bits(dtype, masked):
    call = convolution(1, 2, (2, 2), shared=2, masked=masked, dtype=dtype, stride=(3, 2), dilation=(2, 1), padding=1)
    call["offset"].detach()[0, :3, 0, 0] = torch.tensor([torch.inf, 3e4, -torch.inf])
    expected = ours("deform_conv2d", **call)
    assert all(x.isfinite().all() for x in expected)
    with kernels_on_cpu():
        assert_all_same(ours("deform_conv2d", **call), expected)
