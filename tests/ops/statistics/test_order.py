"""Sorting and selection across hardware: one rule for ties, NaN and signed zeros."""

import math

import pytest
import torch

from samebits.ops._core.draws import BF16, F16, F32, F64, Draw
from samebits.ops.statistics import order
from tests.harness import DEVICES, assert_same_bits, overridden
from tests.ops.portable import assert_all_same

each_device = pytest.mark.parametrize("device", DEVICES)
each_dtype = pytest.mark.parametrize("dtype", [F32, BF16, F16, F64, torch.int8, torch.int64])


def crowded(dtype, *shape):
    kinds = [-3, 0, 1, 2, 7]
    if dtype.is_floating_point:
        kinds += [-0.0, math.nan, math.inf, -math.inf, torch.finfo(dtype).tiny / 4]
    x = torch.tensor(kinds, dtype=dtype)
    return torch.cat([x, -x])[Draw("crowded").index(*shape, size=2 * len(x), skewed=False)]


def places_by_the_rule(row, descending=False):
    """Python's sort is stable in both directions."""
    keys = [(math.isnan(value), 0 if math.isnan(value) else value) for value in row.tolist()]
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=descending)


@each_device
@each_dtype
@pytest.mark.parametrize("descending", [False, True])
def test_sort_topk_and_kthvalue_keep_the_rule(dtype, descending, device, monkeypatch):
    monkeypatch.setattr(order, "_AT_ONCE", 200)
    x = crowded(dtype, 5, 70)
    places = torch.tensor([places_by_the_rule(row, descending) for row in x])
    values, x = x.gather(1, places), x.to(device)
    with overridden(across="hardware") as ran:
        assert_all_same(x.sort(1, descending), (values, places))
        assert_all_same(x.T.sort(0, descending), (values.T, places.T))
        for k in (0, 9, 40):
            assert_all_same(x.topk(k, 1, descending, sorted=False), (values[:, :k], places[:, :k]))
        assert_all_same(x.T.topk(30, 0, descending), (values.T[:30], places.T[:30]))
        if not descending:
            assert_all_same(x.kthvalue(33), (values[:, 32], places[:, 32]))
    assert ran["ties/earliest"]
    assert not torch.equal(x.cpu().topk(40, 1, descending, sorted=False).indices, places[:, :40])


@each_device
def test_mode_and_median_name_one_place(device):
    x = torch.tensor([[2, 0.0, -0.0, 2, math.nan, math.nan, math.nan], [5, 1, 5, 1, 1, 5, 9]], device=device)
    with overridden(across="hardware"):
        assert_all_same(x.mode(), (torch.tensor([-0.0, 1]), torch.tensor([2, 4])))
        assert x.median(1).indices.tolist() == [4, 0]
        assert_all_same(x.nanmedian(1), (torch.tensor([0.0, 5]), torch.tensor([1, 0])))
        assert_same_bits(x[0].flip(0).nanmedian(), torch.tensor(-0.0))


@each_device
def test_unique_keeps_the_earliest_and_each_nan(device):
    x = torch.tensor([-math.nan, -0.0, 0.0, 3, math.nan, math.nan, -1, 3], device=device)
    with overridden(across="hardware") as ran:
        values, groups, counts = x.unique(sorted=False, return_inverse=True, return_counts=True)
        assert_same_bits(values, torch.tensor([-1, -0.0, 3, math.nan, math.nan, math.nan]))
        assert (groups.tolist(), counts.tolist()) == ([3, 1, 1, 2, 4, 5, 0, 2], [1, 2, 2, 1, 1, 1])
        assert_same_bits(x.unique_consecutive(), x[[0, 1, 3, 4, 5, 6, 7]])
        assert_same_bits(x[1:3].expand(2, 2).unique(dim=1), x[1:2].expand(2, 1))
    assert ran["unique"]


@each_device
def test_a_quantile_and_its_gradient_come_from_the_stable_order(device):
    x = torch.tensor([[0.0, -0.0, 0.0, -0.0, 4], [1, math.nan, 3, 1, math.nan]], device=device, requires_grad=True)
    with overridden(across="hardware") as ran:
        assert_same_bits(x.quantile(0.25, 1, interpolation="lower"), torch.tensor([-0.0, math.nan]))
        x.nanquantile(0.75, 1).sum().backward()
    assert ran["quantile"] and x.grad.tolist() == [[0, 0, 0, 1, 0], [0, 0, 0.5, 0.5, 0]]


def test_bad_calls_get_pytorchs_errors():
    x = torch.ones(3, 4)
    with overridden(across="hardware"):
        with pytest.raises(RuntimeError, match="out of range"):
            x.topk(5)
        with pytest.raises(RuntimeError, match="out of range"):
            x.kthvalue(0)
        for call in (x.sort, x.mode, x.median, x.amax):
            with pytest.raises(IndexError):
                call(2)
