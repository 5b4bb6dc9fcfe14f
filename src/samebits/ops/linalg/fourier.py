"""Fourier transforms across hardware, as products with matrices of sines and cosines in float64, rounded once.

A long transform is split into two of about its root's length, as Cooley and Tukey did. A signal is a tensor whose last
two dimensions are its real and imaginary parts, and its points.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import elementwise
from samebits.ops._core.elementary.trigonometry import sincos_pi
from samebits.ops._core.registry import Served, implements
from samebits.ops.linalg.elimination import HARDWARE

_OURS: dict[str, Any] = {"name": "fft", **HARDWARE}
_LONGEST_DIRECT = 32
# A prime length has no split, and its matrix takes 32 bytes for each pair of points.
_LARGEST_PRIME = 2048


def _divisor(length: int) -> int:
    return next(x for x in range(math.isqrt(length), 0, -1) if not length % x)


def _fits(length: int) -> bool:
    return length <= _LARGEST_PRIME or ((x := _divisor(length)) > 1 and _fits(x) and _fits(length // x))


def _turns(rows: int, columns: int, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The sine and cosine of `2 pi row column / length`."""
    steps = torch.arange(rows, device=device)[:, None] * torch.arange(columns, device=device) % length
    sine, cosine = elementwise.apply(sincos_pi, (2 * steps).double() / length)
    return sine, cosine


def _forward(z: Tensor) -> Tensor:
    length = z.size(-1)
    if length <= _LONGEST_DIRECT or (rows := _divisor(length)) == 1:
        sine, cosine = _turns(length, length, length, z.device)
        matrix = torch.cat([torch.cat([cosine, -sine], 1), torch.cat([sine, cosine], 1)])
        return torch.mm(z.reshape(-1, 2 * length), matrix).view(z.shape)
    real, imaginary = _forward(z.unflatten(-1, (rows, -1)).movedim(-1, -3)).unbind(-2)
    sine, cosine = _turns(length // rows, rows, length, z.device)
    turned = torch.stack([real * cosine + imaginary * sine, imaginary * cosine - real * sine], -2)
    return _forward(turned.transpose(-1, -3)).movedim(-3, -1).flatten(-2)


def _along(parts: Tensor, dims: Sequence[int], forward: bool) -> Tensor:
    """`parts` is as from `view_as_real`. With the parts exchanged, the forward transform is the inverse."""
    for dim in dims:
        z = parts.movedim(dim, -1)
        parts = (_forward(z) if forward else _forward(z.flip(-2)).flip(-2)).movedim(-1, dim)
    return parts


def _scaled(parts: Tensor, lengths: Sequence[int], normalization: int, like: Tensor) -> Tensor:
    count = math.prod(lengths)
    return (parts / (1, math.sqrt(count), count)[normalization]).to(like.dtype.to_real()).contiguous()


def _lengths(x: Tensor, dims: Sequence[int], dtypes: Sequence[torch.dtype]) -> list[int] | None:
    if x.dtype not in dtypes or not x.numel() or not all(0 <= dim < x.dim() for dim in dims):
        return None
    return [x.size(dim) for dim in dims]


@implements("_fft_c2c", **_OURS)
def of_complex(x: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Served:
    if (lengths := _lengths(x, dims, (torch.complex64, torch.complex128))) is None or not all(map(_fits, lengths)):
        return None
    parts = _along(torch.view_as_real(x.resolve_conj()).double(), dims, forward)
    return torch.view_as_complex(_scaled(parts, lengths, normalization, x)).clone(), "products"


@implements("_fft_r2c", **_OURS)
def of_real(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Served:
    if not (lengths := _lengths(x, dims, (torch.float32, torch.float64))) or not all(map(_fits, lengths)):
        return None
    parts = _along(torch.stack([x, torch.zeros_like(x)], -1).double(), dims[-1:], True)
    parts = _along(parts.narrow(dims[-1], 0, lengths[-1] // 2 + 1) if onesided else parts, dims[:-1], True)
    return torch.view_as_complex(_scaled(parts, lengths, normalization, x)).clone(), "products"


@implements("_fft_c2r", **_OURS)
def to_real(x: Tensor, dims: Sequence[int], normalization: int, length: int) -> Served:
    lengths = _lengths(x, dims, (torch.complex64, torch.complex128))
    if not lengths or not 0 < length < 2 * lengths[-1] or not all(map(_fits, lengths := [*lengths[:-1], length])):
        return None
    half = _along(torch.view_as_real(x.resolve_conj()).double(), dims[:-1], False).narrow(dims[-1], 0, length // 2 + 1)
    real, imaginary = half.narrow(dims[-1], 1, (length - 1) // 2).flip(dims[-1]).unbind(-1)
    whole = torch.cat([half, torch.stack([real, -imaginary], -1)], dims[-1])
    return _scaled(_along(whole, dims[-1:], False)[..., 0], lengths, normalization, x).clone(), "products"
