"""Sums, moments and scans across batches: their accuracy, their edges, and what the samples leave out."""

import itertools
import math
import random
from fractions import Fraction
from functools import partial
from unittest import mock

import pytest
import torch

from samebits.errors import UnsupportedError
from samebits.ops._core.draws import BF16, C64, F32, F64, Draw
from samebits.ops._core.native import native
from samebits.ops.reductions.cpu import totals
from tests.harness import (
    DEVICES,
    assert_same_bits,
    instruction_sets,
    overridden,
    references_on_cpu,
    using_instructions,
)

INF, NAN = math.inf, math.nan
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the infinities that we feed it
each_device = pytest.mark.parametrize("device", DEVICES)


def edges(dtype):
    info = torch.finfo(dtype)
    least = info.tiny * info.eps
    rows = [
        *([0, 0, 0], [-0.0, -0.0, -0.0], [1, -1, -0.0], [least, least, 3 * least], [info.tiny, -least, 0]),
        *([info.max, 0, 0], [info.max, info.max, 0], [-info.max, -info.max, 1], [INF, 1, 2], [-INF, 1, -INF]),
        *([INF, -INF, 1], [NAN, 1, 2], [INF, NAN, -INF], [1, 2, -NAN], [-1, -2, -4]),
    ]
    return torch.tensor(rows, dtype=F64).to(dtype)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_edges_are_pytorchs(dtype, implementation):
    x = edges(dtype)
    for op in torch.sum, torch.nansum, torch.cumsum, lambda x, dim: x.norm(1, dim):
        expected = native(op, x.double(), 1).to(dtype)
        assert_same_bits(op(x.to(implementation), 1), expected)
        assert_same_bits(op(x.to(implementation).repeat(2, 1).T.contiguous(), 0).movedim(-1, 0)[: len(x)], expected)


def test_a_sum_is_exact_where_pytorchs_cancels(implementation):
    draw = Draw("cancels")
    large, small = draw.between(1e5, 1e6, 500), draw.between(1, 2, 5)
    x = torch.cat([large, small, -large.flip(0)])
    exact = float(sum(map(Fraction, x.tolist())))
    assert x.to(implementation).sum().item() == torch.tensor(exact).item() != x.numpy().sum()
    assert x.to(implementation).cumsum(0)[-1].item() == torch.tensor(exact).item()
    wide = torch.tensor([1e11, 1 + 2**-40, -1e11], dtype=F64, device=implementation)
    assert wide.sum().item() == wide.cumsum(0)[-1].item() == 1 + 2**-40


def test_many_small_terms_count_beside_a_large_one(implementation):
    x = torch.full((40_000,), 1e-9, device=implementation)
    x[0] = 1
    assert x.sum().item() == pytest.approx(1 + 39_999e-9, rel=2**-24)
    # Each term is the largest that the scale allows, and there are more than an int64 holds.
    assert x.fill_(2 - 2**-23).mean().item() == 2 - 2**-23


def test_a_running_sum_is_not_scaled_by_later_terms(implementation):
    x = torch.tensor([1e-40, 1e-30, 1, 1e30, 3e38], device=implementation)
    torch.testing.assert_close(
        x.cumsum(0).cpu(), torch.from_numpy(x.cpu().double().numpy().cumsum()).float(), atol=0, rtol=0
    )


def test_a_variance_survives_an_offset_and_an_outlier(implementation):
    x = Draw("offset").between(-1, 1, 3, 3000)
    x[0] += 1e6
    x[1, 7], x[2] = 1e6, 3.3
    expected = torch.from_numpy(x.double().numpy().var(1, ddof=1))
    torch.testing.assert_close(x.to(implementation).var(1).cpu().double(), expected, rtol=2**-23, atol=1e-28)


@each_device
def test_zeros_anywhere_move_no_bit(device):
    x = Draw("gaps", device).between(-1, 1, 4, 300)
    spread = x.new_zeros(4, 900)
    spread[:, 1::3] = x
    assert not torch.equal(spread.sum(1), x.sum(1))
    with overridden(across="batches"):
        assert_same_bits(spread.sum(1), x.sum(1))
        assert_same_bits(spread[2].sum(), x.sum(1)[2])
        assert_same_bits(spread.norm(dim=1), x.norm(dim=1))
        assert_same_bits(spread.cumsum(1)[:, 1::3], x.cumsum(1))
        assert_same_bits(spread.masked_fill(spread == 0, -INF).logsumexp(1), x.logsumexp(1))


@each_device
def test_any_dimensions_and_strides(device):
    pick, base = random.Random(0), Draw("strides", device).between(-1, 1, 3, 18, 5, 20)
    views = base, base.permute(2, 0, 3, 1), base[1:, ::2, :, 3:], base[:, :1].expand(-1, 4, -1, -1), base[:1, :, :1]
    subsets = [dims for count in range(1, 5) for dims in itertools.combinations(range(4), count)]
    for x, dims in itertools.product(views, subsets):
        op, keepdim = pick.choice([torch.sum, torch.mean, torch.linalg.vector_norm]), pick.random() < 0.5
        expected = op(x.double(), dim=dims, keepdim=keepdim)
        with overridden(across="batches") as ran:
            found = op(x, dim=dims, keepdim=keepdim)
        assert ran and found.is_contiguous()
        torch.testing.assert_close(found.double(), expected, rtol=2**-23, atol=1e-12)


def test_c_gives_the_bits_of_the_reference_with_each_instruction_set():
    draw = Draw("C")
    calls = [
        partial(torch.sum, draw.values(300, 5, special=900), 1),
        partial(torch.sum, draw.values(20_000, 19), 0),
        partial(torch.std, draw.values(270_000)),
        partial(torch.std, draw.values(7, 77)[:, ::2], 1),
    ]
    with overridden(across="batches"):
        with references_on_cpu():
            expected = [call() for call in calls]
        for instructions in instruction_sets():
            with using_instructions(instructions), mock.patch.object(totals._reduce, "_loaded", {}):
                for call, result in zip(calls, expected, strict=True):
                    assert_same_bits(call(), result)


@each_device
def test_forms_dtypes_and_errors_are_pytorchs(device):
    draw = Draw("forms", device)
    x, z = draw.between(0.5, 2, 4, 6), draw.values(4, 6, dtype=C64)
    calls = [
        lambda: torch.sum(x, 1, out=x.new_empty(0, dtype=F64)),
        lambda: x.sum(0, dtype=BF16),
        lambda: x.long().mean(dtype=F32),
        lambda: x.long().sum(1),
        lambda: x.clone().cumsum_(0),
        lambda: (x[0, 0].sum(0), x[0, 0].cumsum(0), x[0, 0].prod(), x.prod(), x.prod(0, True)),
        lambda: (x[:0].sum(0), x[:0].mean(0), x[:0].sum(1), x[:0].prod(0), x[:0].cumsum(0), x[:0].norm(dim=0)),
        lambda: (x.var(0, correction=0.5), torch.std_mean(x, keepdim=True), x.nanmean(1)),
        lambda: [torch.linalg.vector_norm(x, order, 1) for order in (0, 0.5, -1, 3, INF, -INF)],
        lambda: (z.sum(0), z.conj().mean(), z.norm(dim=1), torch.std_mean(z, 1), z.cumsum(1)),
    ]
    for call in calls:
        expected = call()
        with overridden(across="batches"):
            torch.testing.assert_close(call(), expected, equal_nan=True)
    with overridden(across="batches"):
        for call in lambda: x.sum(2), lambda: x.sum((0, -2)), lambda: x.long().mean(), lambda: x.long().var():
            with pytest.raises((IndexError, RuntimeError), match=r"[Dd]im|dtype|floating"):
                call()
        with pytest.raises(UnsupportedError, match=r"prod in torch\.complex64"):
            z.prod()


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_a_row_that_fills_one_wide_load_is_read_whole(dtype, implementation):
    """Its tile takes fewer terms at a time than that load has."""
    x = torch.arange(16, dtype=dtype, device=implementation).view(2, 8)
    assert x.sum(1).tolist() == [28, 92]
    assert torch.nn.functional.layer_norm(x, [8]).sign().tolist() == [[-1] * 4 + [1] * 4] * 2
