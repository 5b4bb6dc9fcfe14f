"""On a GPU, no choice that follows the number of rows moves a bit: tiles, tensor cores' instructions, or segments."""

import itertools
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

import samebits
from samebits.ops._core.draws import BF16, F16, F32, F64
from tests.harness import assert_same_bits

pytestmark = pytest.mark.gpu


@pytest.fixture
def kernels():
    from samebits.ops.matmul.kernels import product

    return product


def factors(rows, inner, columns, dtype):
    torch.manual_seed(0)
    return (torch.randn(shape, device="cuda", dtype=dtype) for shape in ((rows, inner), (columns, inner), (columns,)))


def assert_close(ours, a, weight, bias, eps):
    exact = F.linear(a.double(), weight.double(), None if bias is None else bias.double())
    assert (ours - exact).norm() < eps * exact.norm()


@pytest.mark.parametrize(
    ("unit", "dtype", "eps"), [("half", BF16, 3e-3), ("tf32", F32, 4e-4), ("fma", F32, 6e-7), ("scalar", F64, 2e-15)]
)
def test_every_tile_gives_the_same_bits(unit, dtype, eps, kernels):
    tiles, (a, weight, bias), results = kernels.tiles, factors(1500, 1064, 2040, dtype), []
    choices = [(tile, False) for tile in tiles._BY_UNIT[unit]]
    if unit == "half" and tiles.gpu_of(a.device).hopper:
        choices += [(x, True) for x in (*tiles._COPIED_OUT, *tiles._STORED, *tiles._COPIED)]
    for tile, copied in choices:
        with (
            mock.patch.multiple(tiles, tile_for=lambda *_, x=tile: x, copied_tile_for=lambda *_, x=tile: x),
            mock.patch.multiple(kernels, unit_for=lambda _: unit, _can_copy=lambda *_, x=copied: x),
        ):
            kernels.product(out := a.new_empty(1500, 2040), a, weight.T, bias, 1, 1)
        results.append(out)
    assert_close(results[0], a, weight, bias, eps)
    for other in results[1:]:
        assert_same_bits(other, results[0])


@pytest.mark.parametrize(
    ("dtype", "inner", "columns"), [(BF16, 1024, 4096), (F16, 520, 1001), (BF16, 33_000, 96), (F32, 1600, 1024)]
)
def test_a_row_has_the_same_bits_among_any_number(dtype, inner, columns, plans):
    a, weight, _ = factors(3000, inner, columns, dtype)
    with samebits.reproducible(across="batches"):
        whole = a @ weight.T
        # The third call is a plan's.
        for rows, right, _ in itertools.product((1, 41, 200), (weight.T, weight.T.contiguous()), range(3)):
            assert_same_bits(a[-rows:] @ right, whole[-rows:])
    assert_close(whole, a, weight, None, 5 * torch.finfo(F32).eps + torch.finfo(dtype).eps / 2)
    assert any(op == "aten::mm" and why is None for op, why in plans)


def test_float32_follows_the_tf32_switch_but_a_batch_of_matrices_does_not(plans):
    a, weight, _ = factors(64, 256, 64, F32)
    found = {}
    with samebits.reproducible(across="batches"):
        for precision in ("ieee", "tf32", "ieee"):
            with samebits.precision(precision):
                found[precision] = [(a @ weight.T, a[None] @ weight.T[None]) for _ in range(3)][-1]
    assert_close(found["ieee"][0], a, weight, None, 6e-7)
    assert not torch.equal(found["ieee"][0], found["tf32"][0])
    assert_same_bits(found["ieee"][1], found["tf32"][1])


def test_a_wider_result_is_the_sum_before_rounding():
    a, weight, bias = factors(2000, 256, 2048, BF16)
    with samebits.reproducible(across="batches"):
        wide = torch.mm(a, weight.T, out_dtype=F32)
        assert_same_bits(wide.to(BF16), a @ weight.T)
        assert_same_bits(torch.mm(a[:1], weight.T, out_dtype=F32), wide[:1])
        assert_same_bits(torch.addmm(bias.float(), a, weight.T, out_dtype=F32), wide + bias)
        assert_close(torch.bmm(a[None], weight.T[None], out_dtype=F32)[0], a, weight, None, 6e-7)
    assert_close(wide, a, weight, None, 2e-6)
