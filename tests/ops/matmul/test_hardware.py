"""Products across hardware: one result from every implementation, and no loss of accuracy."""

import os
import random
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn import functional

from samebits.ops._core.draws import BF16, F16, F32, F64, Draw
from samebits.ops.matmul.cpu import chains as cpu_chains
from samebits.ops.matmul.cpu import slices as cpu_slices
from samebits.ops.matmul.reference import slices
from tests.harness import (
    DEVICES,
    assert_same_bits,
    instruction_sets,
    kernels_on_cpu,
    overridden,
    references_on_cpu,
    using_instructions,
)

hardware = partial(overridden, across="hardware")
each_device = pytest.mark.parametrize("device", DEVICES)
INTERPRETED = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="the GPU runs these kernels instead")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about infinities


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def lines(seed, count, inner, dtype):
    """Mostly of one magnitude, so that they are sliced, and now and then one of each kind that is not."""
    draw, pick = Draw(str(seed)), random.Random(seed)
    x = draw.between(-1, 1, count, inner, dtype=F64) ** 3
    for line in x:
        at = pick.randrange(inner)
        line *= 2.0 ** pick.randint(-8, 4)
        match pick.randrange(24):
            case 0:
                line[at] = pick.choice([torch.inf, -torch.inf, torch.nan, torch.finfo(dtype).max])
            case 1:
                line[at] = 2.0 ** pick.randint(0, 14) * 255 / 256
            case 2:
                line[:at], line[at + pick.randrange(3) :] = 0, -0.0
            case 3:
                line *= torch.finfo(dtype).tiny * 2.0 ** pick.randint(0, 70)
    return x.to(dtype)


def case(seed, rows, inner, columns, dtype):
    """A call with a layout, an addend and scales that the seed picks."""
    pick = random.Random(seed)
    layouts = [lambda x: x, lambda x: x.mT.contiguous().mT, lambda x: functional.pad(x, (3, 2))[..., 3:-2]]
    a, b = (pick.choice(layouts)(lines(2 * seed + i, size, inner, dtype)) for i, size in enumerate((rows, columns)))
    addend = normal(*pick.choice([(columns,), (columns,), (rows, 1), (rows, columns)])).to(dtype)
    scales = pick.choice([{}, {}, {"beta": 0.3, "alpha": -1.7}])
    return lambda device="cpu": torch.addmm(addend.to(device), a.to(device), b.to(device).T, **scales)


def check(shapes, dtype, *ways, device="cpu"):
    for seed, shape in enumerate(shapes):
        call = case(seed, *shape, dtype)
        with hardware(), references_on_cpu():
            expected = call()
        with hardware(fill_memory=True) as ran, ExitStack() as stack:
            for way in ways:
                stack.enter_context(way())
            assert_same_bits(call(device), expected)
        assert ran["mm/slices" if dtype == BF16 else "mm/chains"]


SHAPES = [(1, 70, 130), (33, 1, 17), (40, 129, 1), (7, 64, 64), (200, 37, 50), (13, 300, 400), (50, 131, 70)]
LONG = [(9, 2100, 5), (2, 4300, 35), *[(3, 1100, 250)] * 3]


@each_device
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_kernels_give_the_references_bits(dtype, device):
    check(SHAPES[:4], dtype, device=device)


@pytest.mark.thorough
@each_device
@pytest.mark.parametrize("dtype", [F32, BF16, F16, F64])
def test_they_do_at_every_size(dtype, device):
    check(SHAPES + LONG, dtype, device=device)


@pytest.mark.thorough
@each_device
def test_several_segments_and_slabs(device):
    check([(35, slices.SEGMENT + 70, 3), (2, 2 * slices.SEGMENT + 1, 40)], BF16, device=device)
    check(
        [(150, 100, 40), (70, 64, 9), (99, 30, 1)] * 3,
        BF16,
        lambda: mock.patch.object(cpu_slices, "_SLAB_BYTES", 50_000),
    )


@pytest.mark.thorough
@pytest.mark.parametrize("instructions", instruction_sets())
def test_every_instruction_set_gives_them(instructions):
    with ExitStack() as stack:
        stack.enter_context(using_instructions(instructions))
        for kernel in (
            cpu_chains._chained,
            cpu_chains._streamed,
            cpu_chains.add_parts,
            cpu_slices._sliced,
            cpu_slices._slice_rows,
        ):
            stack.enter_context(mock.patch.object(kernel, "_loaded", {}))
        check(SHAPES + LONG, F32)
        for unit in cpu_slices.units():
            check(SHAPES, BF16, partial(mock.patch.object, cpu_slices, "best_unit", lambda _, unit=unit: unit))


def interpreted(**patches):
    from samebits.ops.matmul.kernels import tiles
    from tests.interpreter import fused_multiply_adds

    return kernels_on_cpu, fused_multiply_adds, *(partial(mock.patch.object, tiles, *x) for x in patches.items())


@INTERPRETED
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("tile", [(16, 32, 32, 1, 1), pytest.param((128, 16, 64, 2, 2), marks=pytest.mark.thorough)])
def test_other_tiles_give_the_same_bits(tile, dtype):
    from samebits.ops.matmul.kernels.tiles import Tile

    patches = dict.fromkeys(["tile_for", "sliced_tile_for"], lambda *_: Tile(*tile))
    check([(20, 70, 33), (3, 130, 20)], dtype, *interpreted(**patches, CUT_ALONG=(32, 64, 1), CUT_ACROSS=(8, 128, 1)))


@INTERPRETED
@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_interpreted_kernels_give_the_references_bits(dtype):
    from samebits.ops.matmul.kernels import chains
    from samebits.ops.matmul.kernels import slices as kernels

    check([*SHAPES, (140, 70, 130)], dtype, *interpreted())
    if dtype == BF16:
        check(SHAPES[:3], dtype, *interpreted(), partial(mock.patch.object, kernels, "before_ampere", lambda _: True))
        check([(3, slices.SEGMENT + 130, 2)], dtype, *interpreted())
        check([(300, 20, 9)] * 4, dtype, *interpreted(), partial(mock.patch.object, kernels, "_MOST_SLAB_BYTES", 1))
    else:
        check(LONG[:1], dtype, *interpreted(), partial(mock.patch.object, chains, "_MOST_APART", 0))


def test_the_cases_hold_elements_of_both_kinds():
    left, right = (slices.lines_of(lines(seed, 200, 131, BF16)) for seed in (0, 1))
    assert 0.05 < slices.takes_chain(left, right).float().mean() < 0.5


def worst_ratio(ours, default, exact):
    """Of the errors of any row or column."""
    errors = [x.cpu().double() - exact for x in (ours, default)]
    return max(float((errors[0].norm(dim=dim) / errors[1].norm(dim=dim)).max()) for dim in (0, 1))


@each_device
@pytest.mark.parametrize("large", [4, 100, 512])
@pytest.mark.parametrize("ratio", [1, 1e3, 1e4, 1e6, 1e12])
def test_bfloat16_is_as_good_as_one_rounding_however_the_channels_are_scaled(ratio, large, device):
    scales = torch.ones(1024).index_fill(0, torch.arange(large) * (1024 // large), ratio)
    x, weight = normal(64, 1024), normal(64, 1024, seed=1)
    for a, b in ((x * scales, weight / scales), (x * scales, weight), (x * scales, weight * (scales == 1))):
        a, b = a.bfloat16(), b.bfloat16().T
        exact = a.double() @ b.double()
        with hardware():
            ours = a.to(device) @ b.to(device)
        assert worst_ratio(ours, exact.bfloat16(), exact) < 2


@each_device
@pytest.mark.parametrize("inner", [700, 20_000])
def test_float32_is_at_least_as_good_as_chains_of_256(inner, device):
    """That is about how a BLAS library adds, which itself varies by CPU."""
    scales = 1000 ** normal(inner, seed=2).sigmoid()
    a, b = normal(32, inner) * scales, normal(inner, 32, seed=1)
    with hardware():
        ours = a.to(device) @ b.to(device)
        blocked = sum(x[None] @ y[None] for x, y in zip(a.split(256, 1), b.split(256), strict=True))[0]
    assert worst_ratio(ours, blocked, a.double() @ b.double()) < 1.5


@each_device
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_the_identity_is_exact(dtype, device):
    x = (normal(40, 130) * 2.0 ** (normal(40, 130, seed=1) * torch.arange(40)[:, None] / 4)).to(device, dtype)
    with hardware():
        assert_same_bits(x @ torch.eye(130, dtype=dtype, device=device), x)
        assert_same_bits(torch.eye(130, dtype=dtype, device=device) @ x.T, x.T)


@each_device
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_infinities_and_nan_get_through_to_their_own_elements(dtype, device):
    a, b = normal(8, 200).to(dtype), normal(200, 9, seed=1).to(dtype)
    a[1, 5], a[2, 100], a[3, :2], a[4], b[150, 7], b[5, 0] = torch.inf, torch.nan, -torch.inf, 0, -torch.inf, 0
    with hardware():
        ours = a.to(device) @ b.to(device)
    exact = (a.double()[:, :, None] * b.double()).sum(1)
    assert exact.isinf().any() and exact.isnan().any()
    torch.testing.assert_close(ours.cpu(), exact.to(dtype), equal_nan=True)


@each_device
def test_a_bias_that_cancels_the_product_costs_no_accuracy(device):
    x, weight = (normal(4, 64, 16) / 8 + 1).bfloat16().mT, (normal(8, 64, seed=1) / 8 + 1).bfloat16()
    bias = -weight.sum(1)
    exact = functional.linear(x.double(), weight.double(), bias.double()).flatten(0, 1)
    with hardware():
        ours = functional.linear(x.to(device), weight.to(device), bias.to(device)).flatten(0, 1)
    assert worst_ratio(ours, exact.bfloat16(), exact) < 1.1


@each_device
def test_without_terms_the_addend_is_left(device):
    addend, a, b = (normal(*shape).to(device) for shape in ((3,), (2, 0), (0, 3)))
    with hardware():
        assert torch.equal(torch.addmm(addend, a, b, beta=2), (addend + addend).expand(2, 3))
        assert torch.equal(a @ b, addend.new_zeros(2, 3))
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            addend[None] @ addend[None]
