"""Comparing two dense tensors by their bytes, on the device that holds them."""

import math

import torch
from torch import Tensor

_CHUNK = 1 << 24  # Elements handled at once, which bounds the temporaries.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SIGN_MAGNITUDE = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)

# SplitMix64's constants, as signed integers.
_STEP, _FIRST, _SECOND = (c - (1 << 64) for c in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def packed(tensor: Tensor) -> Tensor:
    """The elements in row-major order at stride 1. Shares memory with the tensor where it can."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    # One element or none counts as contiguous at any stride, which a view as another dtype refuses.
    return flat.as_strided(flat.shape, (1,))


def as_integers(tensor: Tensor) -> Tensor:
    """The bits of the elements, flat."""
    flat = packed(tensor)
    return flat.view(_INTEGERS[min(flat.element_size(), 8)])


def equal_bytes(a: Tensor, b: Tensor) -> bool:
    """Whether shape, dtype and every byte agree: a NaN equals its copy, and 0.0 differs from -0.0."""
    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(as_integers(a), as_integers(b).to(a.device))


def fingerprint(tensor: Tensor) -> int:
    """A 64-bit hash of the bytes and their positions. Integer sums have no order, so it repeats on any device."""
    words = as_integers(tensor)
    total = torch.zeros((), dtype=torch.int64, device=words.device)
    for start in range(0, len(words), _CHUNK):
        chunk = words[start : start + _CHUNK]
        mixed = torch.arange(start + 1, start + 1 + len(chunk), device=words.device).mul_(_STEP).add_(chunk)
        for shift, factor in ((30, _FIRST), (27, _SECOND), (31, 1)):
            # The mask makes the shift a logical one; an arithmetic one would map x and ~x to the same value.
            mixed.bitwise_xor_((mixed >> shift).bitwise_and_((1 << (64 - shift)) - 1)).mul_(factor)
        total += mixed.sum()
    return int(total)


def distance(a: Tensor, b: Tensor) -> tuple[float, float] | None:
    """The largest gap between matching elements, in ulps and in absolute terms. None unless both are like floats.

    Zeros of either sign are 0 apart, as are two NaNs. A NaN is infinitely far from a number.
    """
    if a.shape != b.shape or a.dtype != b.dtype:
        return None
    a, b = packed(a), packed(b).to(a.device)
    if a.is_complex():
        a, b = torch.view_as_real(a).view(-1), torch.view_as_real(b).view(-1)
    if a.dtype not in _SIGN_MAGNITUDE or not len(a):
        return None
    gaps = [_gap(x, y) for x, y in zip(a.split(_CHUNK), b.split(_CHUNK), strict=True)]
    return max(gap[0] for gap in gaps), max(gap[1] for gap in gaps)


def _gap(a: Tensor, b: Tensor) -> tuple[float, float]:
    magnitude = (1 << (8 * a.element_size() - 1)) - 1
    i, j = as_integers(a).long(), as_integers(b).long()
    m, n = i & magnitude, j & magnitude
    # Across zero the count can overflow int64.
    ulps = torch.where((i < 0) == (j < 0), (m - n).abs().double(), m.double() + n.double())
    x, y = a.double(), b.double()
    if not torch.equal(x.isnan(), y.isnan()):
        return math.inf, math.inf
    alike = x.isnan() | (x == y)
    return float(ulps.masked_fill(alike, 0).max()), float((x - y).abs().masked_fill(alike, 0).max())
