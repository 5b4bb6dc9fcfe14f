"""Weighted counts, histograms, medians and unpooling: what OpInfo's samples leave out."""

import pytest
import torch
import torch.nn.functional as F

import samebits
from samebits.ops._core.draws import Draw
from tests.harness import DEVICES, assert_same_bits, counting, overridden

each_device = pytest.mark.parametrize("device", DEVICES)
NAN = torch.nan


@each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.uint8], ids=str)
@pytest.mark.parametrize("op", [torch.median, torch.nanmedian])
def test_a_median_names_the_first_place_that_holds_it(op, dtype, device):
    draw = Draw("median")
    x = draw.index(40, 12, 3, size=4, skewed=False).to(dtype)
    if dtype.is_floating_point:
        x = x.masked_fill(draw.index(40, 12, 3, size=9, skewed=False) == 0, -NAN)
        x[0] = NAN
    with overridden() as ran:
        values, places = op(x.to(device), 1, keepdim=True)
    assert ran["median"] == 1
    expected = op(x, 1, keepdim=True).values
    assert_same_bits(values, expected)
    holds = (x == expected) | (x.isnan() & expected.isnan())
    assert torch.equal(places.cpu(), (holds.cumsum(1) == 0).sum(1, keepdim=True))


@each_device
def test_counts_past_the_whole_numbers_of_float32(device):
    with overridden():
        counts = torch.histc(torch.zeros(2**24 + 2, device=device), 3)
    assert counts.tolist() == [0, 2**24 + 2, 0]


@each_device
def test_bincount_gives_pytorchs_dtypes(device):
    index = torch.tensor([2, 0, 2], dtype=torch.int16)
    for dtype in (torch.float32, torch.float16, torch.int64, torch.bool):
        weights = torch.tensor([1, 5, 3]).to(dtype)
        with overridden():
            ours = torch.bincount(index.to(device), weights.to(device), minlength=4)
        assert_same_bits(ours, torch.bincount(index, weights, minlength=4))


BAD = {
    "non-negative": lambda t: torch.bincount(t([1, -1]), t([1.0, 1.0])),
    "same length": lambda t: torch.bincount(t([1, 1]), t([1.0])),
    "minlength": lambda t: torch.bincount(t([1]), t([1.0]), minlength=-1),
    "bins must be > 0": lambda t: torch.histc(t([1.0]), 0),
    "not finite": lambda t: torch.histc(t([1.0, torch.inf])),
    "max must be larger": lambda t: torch.histc(t([1.0]), 4, 2, 1),
    "non-zero size": lambda t: t([[]]).median(1),
    "out of range": lambda t: t([1.0]).nanmedian(1),
    "not implemented": lambda t: t([True]).median(0),
    "int64": lambda t: F.max_unpool1d(t([[1.0]]), t([[0]]).int(), 2),
    "shape": lambda t: F.max_unpool1d(t([[1.0]]), t([[0, 1]]), 2),
}


@each_device
@pytest.mark.parametrize("words", BAD)
def test_bad_calls_raise_as_in_pytorch(words, device):
    with pytest.raises((RuntimeError, IndexError)) as theirs:
        BAD[words](torch.tensor)
    with overridden(), pytest.raises(theirs.type, match=words):
        BAD[words](lambda values: torch.tensor(values, device=device))


def test_unpooling_on_the_cpu_needs_only_the_mode():
    draw = Draw("unpool")
    x = draw.values(2, 3, 40, 50).contiguous(memory_format=torch.channels_last).requires_grad_()
    winners = draw.index(2, 3, 40, 50, size=30)
    with samebits.reproducible(), counting() as ran:
        out = torch.ops.aten.max_unpool2d(x, winners, [5, 6])
        with pytest.raises(RuntimeError, match="out of bounds"):
            torch.ops.aten.max_unpool2d(x, winners, [5, 5])
    assert ran["max_unpool"] == 1 and out.requires_grad and out.is_contiguous(memory_format=torch.channels_last)
    last = (
        torch.zeros(2, 3, 30).long().scatter_reduce(2, winners.flatten(2), torch.arange(2000).expand(2, 3, -1), "amax")
    )
    assert_same_bits(out.flatten(2), x.flatten(2).gather(2, last))
