"""Sorting and selection across batches. Of equal values the earliest comes first.

PyTorch's order among them follows from the row's length, and so from its padding.
"""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.native import native
from samebits.ops._core.registry import Served, implements
from samebits.ops.moe.routing import is_short

_BOTH: dict[str, Any] = {"name": "ties", "across": "batches", "devices": ("CUDA", "CPU"), "planned": False}
# A GPU sorts longer rows stably anyway.
_LONGEST_UNSTABLE = 32


def _has_dim(x: Tensor, dim: int) -> bool:
    return -x.dim() <= dim < x.dim() and x.numel() > 0 and not x.is_complex()


def _may_be_unstable(x: Tensor, *, stable: bool | None, dim: int = -1, **_: object) -> bool:
    return not stable and _has_dim(x, dim) and (x.is_cpu or x.size(dim) <= _LONGEST_UNSTABLE)


@implements("sort.stable", only_if=_may_be_unstable, **_BOTH)
def sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Served:
    return tuple(native(torch.sort, x, stable=True, dim=dim, descending=descending)), "earliest"


def _picks_some(x: Tensor, k: int, dim: int = -1, *_: object, **__: object) -> bool:
    return _has_dim(x, dim) and 0 < k <= x.size(dim) and x.dtype != torch.bool


def _needs_order(x: Tensor, *args: Any, **_: Tensor) -> bool:
    """The default level's kernel for a router takes the earliest already."""
    return _picks_some(x, *args) and not (x.is_cuda and is_short(x, *args) and backend.has_kernels(x))


@implements("topk", only_if=_needs_order, **_BOTH)
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: bool) -> Served:
    return tuple(
        each.movedim(-1, dim).contiguous() for each in native(_top, x.movedim(dim, -1), k, largest)
    ), "earliest"


@implements("kthvalue", only_if=_picks_some, **_BOTH)
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Served:
    last = (each[..., -1].contiguous() for each in native(_top, x.movedim(dim, -1), k, False))
    return tuple(each.unsqueeze(dim) if keepdim else each for each in last), "earliest"


def _top(rows: Tensor, k: int, largest: bool) -> tuple[Tensor, Tensor]:
    """The first `k` of a stable sort along the last dimension."""
    # A GPU picks the earliest of equals itself, and only their order is open.
    places = _picked(rows, k, largest) if rows.is_cpu else rows.topk(k, -1, largest, sorted=False).indices
    places = places.sort().values
    values, order = rows.gather(-1, places).sort(stable=True, descending=largest)
    return values, places.gather(-1, order)


def _picked(rows: Tensor, k: int, largest: bool) -> Tensor:
    values, places = rows.topk(min(k + 1, rows.size(-1)), -1, largest)
    edge, places = values[..., k - 1 : k], places[..., :k]
    # In these rows, some values that equal the last pick were left out.
    if (crowded := _equal(values[..., k:], edge).any(-1)).any():
        tied, picked = _equal(rows[crowded], edge[crowded]), places[crowded]
        earliest = tied.cumsum(-1) <= tied.gather(-1, picked).sum(-1, keepdim=True)
        chosen = earliest.where(tied, torch.zeros_like(tied).scatter_(-1, picked, True))
        places[crowded] = chosen.nonzero()[:, -1].view(-1, k)
    return places


def _equal(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())
