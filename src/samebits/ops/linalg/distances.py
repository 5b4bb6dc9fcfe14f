"""Distances between rows, and the cross product.

By default `torch.cdist` goes through a matrix product once either side has more than 25 rows.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.native import native
from samebits.ops._core.registry import Served, implements
from samebits.ops.linalg.alone import ACROSS_BATCHES
from samebits.ops.linalg.elimination import HARDWARE

_BY_PRODUCT, _DIRECTLY = 1, 2
_OURS: dict[str, Any] = {"name": "distances", **HARDWARE}
_REALS = (torch.float32, torch.float64)
_MOST_DIFFERENCES = 2**22


def _chooses_by_rows(x: Tensor, y: Tensor, p: float = 2, compute_mode: int | None = None) -> bool:
    return p == 2 and not compute_mode


@implements("cdist", composite=True, only_if=_chooses_by_rows, **ACROSS_BATCHES)
def cdist(x: Tensor, y: Tensor, *_: object) -> Served:
    """Directly, since the product loses small distances. Half types have no such kernel."""
    return torch.ops.aten.cdist(x, y, 2, _BY_PRODUCT if x.element_size() < 4 else _DIRECTLY), "one_way"


def _differences(x: Tensor, y: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Of some rows of `x` at a time from all of `y`, which bounds the memory."""
    each = math.prod(torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])) * y.size(-2) * y.size(-1)
    step = max(_MOST_DIFFERENCES // each, 1)
    for rows in (slice(start, start + step) for start in range(0, x.size(-2), step)):
        yield rows, x[..., rows, None, :] - y[..., None, :, :]


def _distances(x: Tensor, y: Tensor, p: float) -> Tensor:
    return torch.cat([torch.linalg.vector_norm(each, p, -1) for _, each in _differences(x, y)], -2)


def _gradient(grad: Tensor, x: Tensor, y: Tensor, p: float, distances: Tensor) -> Tensor:
    found = []
    for rows, each in _differences(x, y):
        distance = distances[..., rows, :, None]
        if p == 0:
            slopes = torch.zeros_like(each)
        elif p in (1, math.inf):
            slopes = each.sign() if p == 1 else each.sign() * (each.abs() == distance)
        else:
            slopes = each / distance if p == 2 else each.sign() * (each.abs() / distance) ** (p - 1)
            slopes = slopes.masked_fill((each == 0) | (distance == 0), 0)
        found.append((slopes * grad[..., rows, :, None]).sum(-2))
    return torch.cat(found, -2)


def _are_rows(x: Tensor, y: Tensor, p: float) -> bool:
    alike = x.dtype == y.dtype and x.dtype in _REALS and x.device == y.device
    return alike and min(x.dim(), y.dim()) >= 2 and x.size(-1) == y.size(-1) and p >= 0


@implements("_cdist_forward", **_OURS)
def between(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Served:
    if not _are_rows(x, y, p):
        return None
    if not (x.numel() and y.numel()):
        return native(torch.ops.aten._cdist_forward, x, y, p, compute_mode), None
    return _distances(x, y, p), "differences"


@implements("_cdist_backward", **_OURS)
def between_backward(grad: Tensor, x: Tensor, y: Tensor, p: float, distances: Tensor) -> Served:
    if not _are_rows(x, y, p):
        return None
    if not (x.numel() and y.numel()):
        return native(torch.ops.aten._cdist_backward, grad, x, y, p, distances), None
    return _gradient(grad, x, y, p, distances), "differences"


def _pairs(x: Tensor) -> tuple[Tensor, ...]:
    return torch.triu_indices(len(x), len(x), 1, device=x.device).unbind()


@implements("_pdist_forward", **_OURS)
def among(x: Tensor, p: float = 2) -> Served:
    return (_distances(x, x, p)[_pairs(x)], "differences") if _are_rows(x, x, p) and x.numel() else None


@implements("_pdist_backward", **_OURS)
def among_backward(grad: Tensor, x: Tensor, p: float, distances: Tensor) -> Served:
    def square(values: Tensor) -> Tensor:
        upper = x.new_zeros(len(x), len(x)).index_put_(_pairs(x), values)
        return upper + upper.T

    if not (_are_rows(x, x, p) and x.numel()):
        return None
    return _gradient(square(grad), x, x, p, square(distances)), "differences"


@implements("linalg_cross", name="cross", **HARDWARE)
def cross(a: Tensor, b: Tensor, *, dim: int = -1) -> Served:
    """In float64, where the products of narrower types are exact."""
    alike = a.is_floating_point() and a.dtype == b.dtype and a.dim() == b.dim()
    if not alike or a.size(dim) != 3 or b.size(dim) != 3:
        return None
    x, y = a.double(), b.double()
    return (x.roll(-1, dim) * y.roll(1, dim) - x.roll(1, dim) * y.roll(-1, dim)).to(a.dtype), "products"
