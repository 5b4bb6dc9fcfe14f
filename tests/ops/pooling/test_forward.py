"""Resizing across batches has PyTorch's values and memory format, whatever the format and the threads."""

import random

import pytest
import torch
import torch.nn.functional as F

import samebits
from tests.harness import DEVICES, assert_same_bits, counting, references_on_cpu


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def test_any_resizing_is_pytorchs_and_has_the_references_bits():
    for seed in range(80):
        pick = random.Random(seed)
        mode, rank = pick.choice([("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)])
        x = torch.randn(2, pick.choice([1, 3, 20]), *(pick.randint(4, 9) for _ in range(rank)), dtype=torch.float64)
        options = {"mode": mode, "align_corners": pick.random() < 0.3, "antialias": rank == 2 and pick.random() < 0.4}
        if pick.random() < 0.5:
            options["size"] = [pick.choice([2, size, 13]) for size in x.shape[2:]]
        else:
            options["scale_factor"] = [pick.choice([0.6, 1.0, 1.05, 2.0, 3.3]) for _ in range(rank)]
        x = channels_last(x) if seed % 2 else x
        with samebits.reproducible(across="batches"), counting() as ran:
            ours = F.interpolate(x, **options)
            with references_on_cpu():
                assert_same_bits(ours, F.interpolate(x, **options))
        stock = F.interpolate(x, **options)
        assert ran["interpolate/by_axis"] == 2 and ours.is_contiguous() == stock.is_contiguous()
        torch.testing.assert_close(ours, stock, rtol=0, atol=1e-12, msg=f"{list(x.shape)} {options}")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "op",
    [
        lambda x: F.interpolate(x, scale_factor=2.02, mode="bilinear"),
        lambda x: F.interpolate(x, scale_factor=2.02),
        lambda x: F.interpolate(x, scale_factor=1.02),
        lambda x: F.interpolate(x, scale_factor=1.7, mode="nearest-exact"),
        lambda x: F.adaptive_avg_pool2d(x, 3),
        lambda x: F.avg_pool2d(x, 3, 2, 1),
    ],
)
def test_the_memory_format_moves_no_bit(op, device):
    x = torch.randn(2, 32, 40, 45, device=device)
    with samebits.reproducible(across="batches"):
        last = op(channels_last(x))
        assert_same_bits(last, op(x))
    assert last.stride() == op(channels_last(x)).stride()
