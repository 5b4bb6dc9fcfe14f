"""Extremes, sums and scans across hardware."""

import math

import pytest
import torch

from samebits.ops._core.draws import BF16, F16, F32, F64, Draw
from tests.harness import DEVICES, assert_same_bits, overridden
from tests.ops.portable import assert_all_same, assert_right, with_gradients
from tests.ops.reductions.ways import each_way, thorough


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [F32, BF16, F16, F64])
def test_minus_zero_is_less_than_zero_in_any_layout(dtype, device):
    x = torch.full((41, 40), -0.0, dtype=dtype, device=device)
    x.diagonal().fill_(0.0)
    highs = torch.tensor([0.0] * 40 + [-0.0], dtype=dtype)
    with overridden(across="hardware") as ran:
        for rows in (x, x.T.contiguous().T):
            assert_same_bits(rows.amax(1), highs)
            assert_same_bits((-rows).amin(1), -highs)
            assert_all_same(rows.aminmax(dim=1), (-highs.abs(), highs))
            assert_all_same((rows.max(), rows.min()), (highs[0], highs[-1]))
    assert ran["amax"]
    assert not torch.equal(x.cpu().amax(1).signbit(), highs.signbit())


@pytest.mark.parametrize("device", DEVICES)
def test_pytorch_names_the_first_extreme_and_the_last_running_one(device):
    """The catalog lets these kernels through on the strength of this rule."""
    x = torch.zeros(3, 5000, device=device)
    x[0, :2000], x[1, 70::300], x[2, 90::700] = -0.0, 1, math.nan
    with overridden(across="hardware"):
        for rows, dim in ((x, 1), (x.T.contiguous(), 0)):
            assert rows.argmax(dim).tolist() == (-rows).argmin(dim).tolist() == [0, 70, 90]
            assert rows.max(dim).indices.tolist() == (-rows).min(dim).indices.tolist() == [0, 70, 90]
            assert rows.max(dim).values[0].signbit()
            assert rows.cummax(dim).indices.select(dim, -1).tolist() == [4999, 4870, 4990]


@each_way
@pytest.mark.parametrize("dtype", [F32, thorough(BF16), thorough(F16), thorough(F64)])
@pytest.mark.parametrize("op", [torch.cumsum, torch.cumprod, torch.logcumsumexp])
def test_each_way_scans_to_the_same_bits(op, dtype, way):
    x = Draw("scans").values(4, 70, dtype=dtype, special=900)
    x[0, :6] = torch.tensor([1, -1, 0.75, 1e-30, -0.75, 1e-9], dtype=F64) * torch.finfo(dtype).max
    x[1, :3] = torch.finfo(dtype).tiny / 8
    with overridden(across="hardware"):
        expected = op(x, 1)
        with way() as device:
            assert_same_bits(op(x.to(device), 1), expected)
    torch.testing.assert_close(expected[1:], op(x.double(), 1)[1:].to(dtype), equal_nan=True)


@pytest.mark.parametrize("dtype", [F32, thorough(F64)])
@pytest.mark.parametrize(
    ("op", "fn"),
    [
        ("sum", lambda x: x.logsumexp(1)),
        ("var", lambda x: x.std(0)),
        thorough("vector_norm", lambda x: x.norm(3, 1)),
        ("amax", lambda x: x.amax(0)),
        ("sum", torch.trace),
        ("prod", lambda x: x.prod(1)),
        ("cumsum", lambda x: x.cumsum(0)),
        ("logcumsumexp", lambda x: x.logcumsumexp(1)),
    ],
)
def test_results_and_gradients_are_right(op, fn, dtype):
    x = Draw("reductions").between(-2, 2, 5, 9, dtype=dtype)
    found = assert_right(fn, x, ran=op, ulps=16)
    with overridden(across="hardware"):
        assert_all_same(with_gradients(fn, x.T.contiguous().T), found)


@each_way
@pytest.mark.parametrize("dtype", [F32, thorough(BF16)])
@pytest.mark.parametrize(
    "op", [torch.mean, thorough(torch.sum), thorough(torch.nansum), thorough(lambda x, dim: x.norm(1, dim))]
)
def test_each_way_adds_a_few_terms_alike(op, dtype, way):
    x = Draw("few").values(33, 40, dtype=dtype, special=900)
    x[:, 0], x[:, 1], x[:, 2], x[:, 3] = -0.0, torch.finfo(dtype).max, torch.finfo(dtype).tiny / 8, 1.99
    x[::2, 4] *= 2.0**40
    for rows in (x[:1], x[:8].T.contiguous().T, x[:32], x):
        with overridden(across="hardware"):
            expected = op(rows, 0)
            with way() as device:
                assert_same_bits(op(rows.to(device), 0), expected)


def test_large_terms_that_cancel_cost_less_than_in_pytorch():
    draw = Draw("cancelling")
    large = draw.between(1e9, 1e10, 50, 100)
    x = torch.cat([large, draw.between(-1, 1, 50, 100), -large], 1)[:, draw.values(300).argsort()]
    exact = torch.tensor([math.fsum(row) for row in x.tolist()], dtype=F64)
    with overridden(across="hardware"):
        ours = x.sum(1)
    assert (ours - exact).abs().max() < (x.sum(1) - exact).abs().median() / 1000


def test_a_variance_of_one_value_is_nan_with_a_warning():
    with overridden(across="hardware"), pytest.warns(UserWarning, match="degrees of freedom"):
        spread, mean = torch.std_mean(torch.full((2, 1), 3.0), 1)
    assert spread.isnan().all() and mean.tolist() == [3, 3]
