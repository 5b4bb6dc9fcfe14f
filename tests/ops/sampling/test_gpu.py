"""Tier 4 for sampling ops, beyond what test_full_size.py asks of every op."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import samebits
from tests.harness import assert_same_bits, counting, overridden
from tests.samples import full_sized, on_gpu

pytestmark = pytest.mark.gpu

SAMPLES = full_sized("sampling")


@pytest.mark.parametrize("name", [name for name in SAMPLES if "deform" not in name and "huge" not in name])
def test_the_same_bits_as_on_the_cpu(name):
    fn, *args = on_gpu(SAMPLES[name])
    # The reference gather passes over a whole image for each bin.
    if SAMPLES[name].mechanism == "gather":
        args[0], args[2] = args[0][:20], args[2][:20]
    with overridden():
        for ours, expected in zip(fn(*args), fn(*(x.cpu() for x in args)), strict=True):
            assert_same_bits(ours, expected)


@pytest.mark.parametrize("name", SAMPLES)
def test_scratch_memory(name):
    fn, *args = on_gpu(SAMPLES[name])

    def peak():
        fn(*args), fn(*args)
        torch.cuda.reset_peak_memory_stats()
        fn(*args)
        return torch.cuda.max_memory_allocated()

    stock = peak()
    with samebits.reproducible():
        assert peak() - stock < (512 if "huge" in name else 256) << 20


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
    align = pytest.importorskip("torchvision.ops").roi_align

    def pool(x, rois):
        return align(x, rois, 7, sampling_ratio=2)

    _, _, x, rois = on_gpu(SAMPLES["roi_pool_backward boxes"])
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
