"""Seeded random calls, held to PyTorch on whole numbers, where every order of additions gives the same result."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits import ops
from samebits.ops._core import paths
from samebits.ops._core.draws import Draw
from tests.harness import assert_same_bits, counting, overridden

shapes = st.lists(st.integers(1, 5), min_size=1, max_size=4)
dtypes = st.sampled_from([torch.float32, torch.float64, torch.complex64, torch.int16, torch.int64])


def strided(data, x):
    """The same values in another memory layout."""
    order = data.draw(st.permutations(range(x.dim())))
    gap = data.draw(st.integers(1, 2))
    room = x.new_zeros(*(x.size(d) for d in order), gap)[..., 0]
    return room.permute([order.index(d) for d in range(x.dim())]).copy_(x)


def whole(shape, dtype):
    return torch.randint(-4, 5, tuple(shape)).to(dtype) * (1 + 2j if dtype.is_complex else 1)


def agree(data, method, x, *args, **options):
    expected = getattr(x.clone(), method)(*args, **options)
    with overridden() as ran:
        actual = getattr(strided(data, x), method)(*args, **options)
    assert ran
    assert torch.equal(actual, expected)
    assert torch.equal(getattr(ops, method[:-1])(strided(data, x), *args, **options), expected)


@settings(max_examples=150)
@given(st.data(), shapes, dtypes, st.sampled_from(["sum", "amax", "amin", "last"]), st.booleans())
def test_scatter_in_any_layout(data, shape, dtype, reduce, include_self):
    torch.manual_seed(0)
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    used = [data.draw(st.integers(1, size)) for size in shape]
    used[dim] = data.draw(st.sampled_from([1, 7, 300]))
    stored = [size if data.draw(st.booleans()) else 1 for size in used]
    index = strided(data, torch.randint(shape[dim], stored)).expand(used)
    src = strided(data, whole([size + data.draw(st.integers(0, 1)) for size in used], dtype))
    if reduce == "last":
        agree(data, "scatter_", whole(shape, dtype), dim, index, src)
    else:
        how = "sum" if dtype.is_complex else reduce
        agree(data, "scatter_reduce_", whole(shape, dtype), dim, index, src, how, include_self=include_self)


@settings(max_examples=150)
@given(st.data(), shapes, dtypes, st.booleans())
def test_index_put_with_any_indices(data, shape, dtype, accumulate):
    torch.manual_seed(0)
    picked = data.draw(st.lists(st.integers(1, 4), max_size=2))
    indices = []
    for size in shape[: data.draw(st.integers(1, len(shape)))]:
        stored = [n if data.draw(st.booleans()) else 1 for n in picked]
        indices.append(torch.randint(-size, size, stored) if data.draw(st.booleans()) else None)
    if all(index is None for index in indices):
        indices[-1] = torch.rand(shape[len(indices) - 1 :][:2]) < 0.6
    x = whole(shape, dtype)
    full = torch.ops.aten.index(x, indices).shape
    values = whole([n if data.draw(st.booleans()) else 1 for n in full[data.draw(st.integers(0, len(full))) :]], dtype)
    expected = torch.ops.aten.index_put(x, indices, values, accumulate)
    with overridden():
        assert torch.equal(torch.ops.aten.index_put_(strided(data, x), indices, values, accumulate), expected)
    with counting() as ran:
        assert torch.equal(ops.index_put(x, indices, values, accumulate), expected)
    assert ran["index_put"]


@pytest.mark.parametrize("width", [3, 20])
def test_bits_do_not_depend_on_strides(width):
    draw = Draw("strides")
    index, src = draw.index(9000, size=11), draw.values(9000, width)
    expanded = index[:, None].expand(-1, width)
    zeros = src.new_zeros(11, width)
    expected = ops.index_add(zeros, 0, index, src)
    assert not torch.equal(expected, zeros.index_add(0, index, src))  # these terms do show their order
    assert_same_bits(ops.scatter_add(zeros, 0, expanded, src), expected)
    assert_same_bits(ops.scatter_add(zeros, 0, expanded.contiguous(), src.t().contiguous().t()), expected)
    assert_same_bits(ops.index_put(zeros, [index], src, accumulate=True), expected)
    assert_same_bits(ops.index_add(zeros, 0, ops.IndexPlan(index, 11), src), expected)


def test_a_wide_row_depends_on_its_own_terms_only():
    draw = Draw("own terms")
    index, src = draw.index(5000, size=9), draw.values(5000, 16)
    together = ops.index_add(src.new_zeros(9, 16), 0, index, src)
    alone = ops.index_add(src.new_zeros(9, 16), 0, index[index == 4], src[index == 4])
    assert_same_bits(together[4], alone[4])


@settings(max_examples=15)
@given(st.integers(-140, 100), st.integers(1, 60))
def test_fixed_point_sums_are_correctly_rounded_in_any_order(lowest, spread):
    torch.manual_seed(0)
    exponents = torch.randint(lowest, min(lowest + spread, 115), (20000,))
    src, index = torch.ldexp(torch.randn(20000, dtype=torch.float64), exponents).float(), torch.randint(50, (20000,))
    shuffle = torch.randperm(20000)
    with counting() as ran:
        ours = ops.index_add(torch.zeros(50), 0, index, src)
    assert ran["index_add/fixed_point"]
    assert_same_bits(ops.index_add(torch.zeros(50), 0, index[shuffle], src[shuffle]), ours)
    assert_same_bits(ours, torch.tensor([math.fsum(src[index == row].tolist()) for row in range(50)]))


def test_a_huge_sum_does_not_wipe_out_a_tiny_one():
    src, index = torch.tensor([2.0**100, 2.0**-100, -(2.0**100)]).repeat(8192), torch.zeros(3 * 8192, dtype=torch.long)
    assert ops.index_add(torch.zeros(1), 0, index, src).item() == 2.0**-87


@pytest.mark.thorough
def test_bins_hold_their_most_terms_at_full_mantissa():
    largest = 2 - 2.0**-23  # at the top of its bin
    for terms in (2**24, 2**24 + 2**20):
        src, index = torch.tensor(largest).expand(terms), torch.tensor(0).expand(terms)
        assert ops.index_add(torch.zeros(1), 0, index, src) == torch.tensor(largest * terms)


@pytest.mark.parametrize("shape", [(5, 40, 1), (1, 40, 17), (3, 40, 17), (1, 500, 1), (7, 3000, 2)])
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_inputs_past_one_pass_go_in_slabs(shape, reduce):
    torch.manual_seed(0)
    x, index, src = whole((shape[0], 6, shape[2]), torch.float32), torch.randint(6, shape), whole(shape, torch.float32)
    with mock.patch.multiple(paths, _MOST_SORTED=100, _MOST_BINNED=30, _slabs=mock.Mock(wraps=paths._slabs)):
        actual = ops.scatter_reduce(x, 1, index, src, reduce)
        assert paths._slabs.called or (shape, reduce) == ((1, 500, 1), "mean")
    assert torch.equal(actual, x.scatter_reduce(1, index, src, reduce))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [1, 32])
def test_half_types_are_rounded_once(dtype, width):
    index, ones = torch.zeros(20480, dtype=torch.long), torch.ones(20480, width, dtype=dtype)
    assert (ops.index_add(ones.new_zeros(1, width), 0, index, ones) == 20480).all()
