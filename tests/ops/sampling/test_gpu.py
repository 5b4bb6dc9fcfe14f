"""Tier 4: full-size backward passes of sampling ops repeat on a busy GPU, where stock PyTorch's do not."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import samebits
from samebits.runtime import replay
from tests.harness import assert_same_bits, counting, overridden
from tests.ops.gpu_checks import assert_a_graph_replays, assert_no_host_sync, assert_repeats_where_pytorch_varies

pytestmark = pytest.mark.gpu


def randn(*shape):
    return torch.randn(*shape, device="cuda")


def torchvision(name):
    return getattr(pytest.importorskip("torchvision.ops"), name)


def sampling(shape, points, spread=0.6, layout=torch.contiguous_format, align_corners=False, **options):
    def call(x, grid):
        return F.grid_sample(x, grid, align_corners=align_corners, **options)

    # On a lattice that float32 holds exactly and that avoids pixels, so that float64 picks the same ones.
    grid = ((randn(shape[0], *points, len(points)) * spread * 2048).floor() + 0.5) / 2048
    return call, [randn(*shape).contiguous(memory_format=layout), grid], []


def pooling(op, shape=(2, 64, 50, 68), count=300, side=40, bins=7, **options):
    corner, extent = (torch.randint(1, most * 4, (count, 2), device="cuda") / 4 for most in (20, side))
    rois = torch.cat([torch.randint(shape[0], (count, 1), device="cuda"), corner, corner + extent], 1)
    pool = torchvision(op)
    return lambda x, rois: pool(x, rois, bins, **options), [randn(*shape)], [rois]


def deforming(groups, shared):
    def call(x, offset, weight, bias, mask):
        return torchvision("deform_conv2d")(x, offset, weight, bias, padding=1, mask=mask)

    offset = ((randn(4, 18 * shared, 40, 48) * 512).floor() + 0.5) / 256
    return call, [randn(4, 64, 40, 48), offset, randn(32, 64 // groups, 3, 3), randn(32), offset[:, ::2].cos()], []


CALLS = {
    "grid_sample_backward/segment": lambda: sampling((4, 64, 64, 64), (96, 96)),
    "grid_sample_backward/segment channels last": lambda: sampling((4, 70, 32, 32), (96, 96), 1, torch.channels_last),
    "grid_sample_backward/segment cuDNN": lambda: sampling((4, 16, 33, 33), (96, 96), align_corners=True),
    "grid_sample_backward/segment 3-D": lambda: sampling((2, 16, 32, 32, 32), (40, 40, 40), padding_mode="border"),
    "grid_sample_backward/segment nearest": lambda: sampling((4, 16, 16, 16), (96, 96), mode="nearest"),
    "grid_sample_backward/segment bicubic": lambda: sampling(
        (4, 16, 32, 32), (96, 96), 2, mode="bicubic", padding_mode="reflection"
    ),
    "grid_sample_backward/segment huge grid": lambda: sampling((2, 3, 512, 512), (2100, 2100)),
    "grid_sample_backward/segment attention": lambda: sampling((256, 32, 64, 64), (300, 4), 0.2),
    "grid_sample_backward/segment one place": lambda: sampling((2, 16, 64, 64), (300, 300), 0),
    "roi_align_backward/segment": lambda: pooling("roi_align", (2, 256, 200, 272), 1000, sampling_ratio=2),
    "roi_align_backward/segment one place": lambda: pooling("roi_align", spatial_scale=2**-6, sampling_ratio=2),
    "roi_align_backward/gather": lambda: pooling("roi_align", (2, 40, 150, 130), side=140, aligned=True),
    "roi_pool_backward/gather": lambda: pooling("roi_pool"),
    "ps_roi_align_backward/gather": lambda: pooling("ps_roi_align", (2, 49 * 10, 50, 68), sampling_ratio=2),
    "ps_roi_pool_backward/gather": lambda: pooling("ps_roi_pool", bins=4),
    "deform_conv2d_backward/segment": lambda: deforming(1, 1),
    "deform_conv2d_backward/segment groups": lambda: deforming(2, 4),
}
each_call = pytest.mark.parametrize("name", CALLS)


def build(name):
    """A function that returns every gradient, and its arguments."""
    torch.manual_seed(0)
    forward, inputs, constants = CALLS[name]()

    def gradients(upstream, *args):
        leaves = [x.detach().requires_grad_() for x in args[: len(inputs)]]
        return torch.autograd.grad(forward(*leaves, *args[len(inputs) :]), leaves, upstream)

    return gradients, torch.randn_like(forward(*inputs, *constants)), *inputs, *constants


@each_call
def test_one_output_where_pytorch_has_many(name):
    assert_repeats_where_pytorch_varies(name.split()[0], *build(name))


@each_call
def test_as_accurate_as_pytorch(name):
    fn, *args = build(name)
    with samebits.reproducible(fill_memory=True):
        found = fn(*args)
    for ours, stock, exact in zip(found, fn(*args), fn(*(x.double() for x in args)), strict=True):
        assert ours.is_contiguous()
        assert (ours - exact).norm() <= max(2 * (stock - exact).norm(), 4 * 2**-23 * exact.norm())


@pytest.mark.parametrize("name", [name for name in CALLS if "deform" not in name and "huge" not in name])
def test_the_same_bits_as_on_the_cpu(name):
    fn, *args = build(name)
    # The reference gather passes over a whole image for each bin.
    if "gather" in name:
        args[0], args[2] = args[0][:20], args[2][:20]
    with overridden():
        for ours, expected in zip(fn(*args), fn(*(x.cpu() for x in args)), strict=True):
            assert_same_bits(ours, expected)


@each_call
def test_no_host_sync_and_graph_capture(name):
    call = build(name)
    assert_no_host_sync(*call)
    # In some releases these forward passes wait for the device or leave the stream, and cannot be captured.
    if not name.startswith(("ps_roi_align", "deform")):
        assert_a_graph_replays(*call)


@each_call
def test_scratch_memory(name):
    fn, *args = build(name)

    def peak():
        fn(*args), fn(*args)
        torch.cuda.reset_peak_memory_stats()
        fn(*args)
        return torch.cuda.max_memory_allocated()

    stock = peak()
    with samebits.reproducible():
        assert peak() - stock < (512 if "huge" in name else 256) << 20


def test_a_replayed_call_reads_its_own_arguments():
    from samebits.ops._core.kernels.launch import Kernel

    fn, *args = build("grid_sample_backward/segment")
    negated = [-x for x in args]
    launches = mock.patch.object(Kernel, "__call__", autospec=True, side_effect=Kernel.__call__)
    with samebits.reproducible():
        with mock.patch.object(replay, "current_device", lambda: -1), launches as in_full:
            expected = fn(*negated)
        fn(*args), fn(*args)
        with launches as replayed:
            found = fn(*negated)
    for ours, theirs in zip(found, expected, strict=True):
        assert_same_bits(ours, theirs)
    assert in_full.called and not replayed.called


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("align_corners", [False, True])
def test_a_tie_sends_its_gradient_to_the_pixel_that_was_read(dtype, align_corners):
    for width in (41, 50, 100):
        ties = torch.arange(width, device="cuda", dtype=torch.float64) + 0.5
        places = (ties * 2 / (width - 1) if align_corners else (ties * 2 + 1) / width).sub(1).to(dtype)
        places = torch.cat([places, places.nextafter(places + 1), places.nextafter(places - 1)])
        grid = torch.stack([places, places * 0], 1).view(1, 1, -1, 2)
        x = torch.arange(width, device="cuda").to(dtype).view(1, 1, 1, -1).requires_grad_()
        with samebits.reproducible():
            read = F.grid_sample(x, grid, "nearest", "border", align_corners)
            read.sum().backward()
        assert torch.equal(x.grad.flatten().long(), read.detach().flatten().long().bincount(minlength=width))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_roi_align_keeps_the_native_forwards_bits(compiled, autocast):
    pool, (x,), (rois,) = pooling("roi_align", sampling_ratio=2)
    x = x.to(torch.bfloat16 if autocast else torch.float32).requires_grad_()
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        expected = pool(x, rois)
        with samebits.reproducible(), counting() as ran:
            found = (torch.compile(pool, fullgraph=True) if compiled else pool)(x, rois)
            found.sum().backward()
    assert_same_bits(found, expected)
    assert ran["roi_align_backward/segment"] == 1


def test_a_box_in_no_image_is_an_error():
    pytest.importorskip("torchvision")
    script = (
        "import torch, torchvision, samebits; samebits.set_seed(0); torch.set_default_device('cuda'); "
        "torch.ops.torchvision._roi_align_backward("
        "torch.ones(1, 1, 2, 2), torch.tensor([[3.0, 0, 0, 2, 2]]), 1, 2, 2, 3, 1, 4, 4, 2, False); "
        "torch.cuda.synchronize()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode != 0 and "samebits: index out of bounds" in done.stdout + done.stderr, done.stderr
