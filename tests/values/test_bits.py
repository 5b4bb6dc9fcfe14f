import math

import pytest
import torch

from samebits.values import bits
from samebits.values.bits import distance, equal_bytes, fingerprint

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def test_nans_and_zeros_compare_by_their_bits():
    nan, other_nan = torch.tensor([0x7FC00000, 0x7FC00001], dtype=torch.int32).view(torch.float32)
    assert equal_bytes(nan, nan.clone())
    assert not equal_bytes(nan, other_nan)
    assert not equal_bytes(torch.tensor(0.0), torch.tensor(-0.0))


def test_shape_and_dtype_count_but_strides_do_not():
    x = torch.arange(6.0).view(2, 3)
    assert equal_bytes(x, x.t().contiguous().t())
    assert not equal_bytes(x, x.view(3, 2))
    assert not equal_bytes(x, x.view(torch.int32))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64, torch.complex128, torch.bool, torch.uint16, torch.int64])
def test_every_dtype_and_odd_view(dtype):
    x = torch.arange(12).view(3, 4).to(dtype)
    for view in (x.conj(), x[1, 1], x[:1, 1], x[:0], x[1, 1].expand(1), x[1, 1].expand(5), x.t()):
        assert equal_bytes(view, view.clone())
        assert fingerprint(view) == fingerprint(view.clone())
    assert not equal_bytes(x[0], x[1])


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_fingerprint_sees_each_bit_pairs_of_bits_and_order(dtype, monkeypatch):
    monkeypatch.setattr(bits, "_CHUNK", 2)
    x = torch.arange(5, dtype=dtype)
    variants = [x, x.flip(0), x[[2, 3, 0, 1, 4]], ~x]
    for where in ([0], [3], [4], [0, 2], [1, 3]):
        for bit in range(8 * dtype.itemsize):
            variants.append(x.clone())
            variants[-1][where] ^= torch.ones((), dtype=dtype) << bit
    assert len({fingerprint(variant) for variant in variants}) == len(variants)


@pytest.mark.parametrize("dtype", FLOATS)
def test_ulps_count_the_floats_between(dtype):
    start = torch.tensor([1.0, -2.0, 0.0], dtype=dtype)
    up, down = start, start
    for _ in range(3):
        up, down = up.nextafter(start + 9), down.nextafter(start - 9)
    assert distance(start, up)[0] == 3
    assert distance(down[2:], up[2:])[0] == 6
    assert distance(start[:1], up[:1])[1] == 3 * torch.finfo(dtype).eps


def test_distance_at_the_edges():
    def between(a, b, dtype=torch.float64):
        return distance(torch.tensor(a, dtype=dtype), torch.tensor(b, dtype=dtype))

    assert between([0.0, math.nan, math.inf], [-0.0, -math.nan, math.inf]) == (0, 0)
    assert between(1.0, math.nan) == (math.inf, math.inf)
    assert between(-1e300, 1e300)[0] > 2**63
    assert between(1j, (1 + 2**-23) * 1j, torch.complex64) == (1, 2**-23)
    assert between(1, 2, torch.int32) is None
    assert between([1.0], [1.0, 2.0]) is None
