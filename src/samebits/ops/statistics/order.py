"""Sorting and selection across hardware. Each takes ATen's arguments.

One rule holds on every device: NaN is greatest, all NaNs are equal, so are 0 and -0, and of equal values the earliest
comes first. PyTorch's radix kernels tell zeros apart, and some put a NaN by its sign. So they only see integers here,
either in a stable sort or all distinct.
"""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import BITS, FLOATS, INTEGERS
from samebits.ops._core.native import native
from samebits.ops._core.registry import Served, implements
from samebits.ops.moe import routing
from samebits.ops.reductions.rows import HARDWARE

# Elements at a time, since each takes an int64.
_AT_ONCE = 1 << 24
_LOW_WORD = 2**32 - 1


def _has_choice(x: Tensor, *_: object, **__: object) -> bool:
    return x.dim() > 0 and x.numel() > 0


_OURS: dict[str, Any] = {"name": "ties", "only_if": _has_choice, "planned": False, **HARDWARE}


def keys_of(x: Tensor) -> Tensor:
    """Integers in the order of the values."""
    if x.dtype not in FLOATS:
        return x.view(torch.uint8) if x.dtype == torch.bool else x
    bits = x.view(BITS[x.element_size()])
    fraction = {torch.float16: 10, torch.bfloat16: 7, torch.float32: 23, torch.float64: 52}[x.dtype]
    unsigned = torch.iinfo(bits.dtype).max
    # All ones for a negative number, and else zero.
    signs = bits >> (8 * x.element_size() - 1)
    keys = (bits & unsigned).bitwise_xor_(signs).sub_(signs)
    return keys.masked_fill_(x != x, (unsigned >> fraction << fraction) + 1)


def _is_ordered(x: Tensor, dim: int) -> bool:
    return -x.dim() <= dim < x.dim() and x.dtype in (*FLOATS, *INTEGERS, torch.bool)


def _sorted(x: Tensor, dim: int, descending: bool = False) -> tuple[Tensor, Tensor]:
    places = keys_of(x).sort(stable=True, dim=dim, descending=descending).indices
    return torch.empty_like(places, dtype=x.dtype).copy_(x.gather(dim, places)), places


@implements("sort.stable", **_OURS)
def sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Served:
    if not -x.dim() <= dim < x.dim() or x.is_complex():
        return None
    if x.is_floating_point():
        return (native(_sorted, x, dim, descending), "earliest") if x.dtype in FLOATS else None
    return tuple(native(torch.sort, x, stable=True, dim=dim, descending=descending)), "earliest"


def _first(rows: Tensor, k: int, largest: bool, last_only: bool) -> Tensor:
    """The first `k` places of a stable sort along a matrix's rows, or the last of those."""
    keys = keys_of(rows)
    if keys.dtype == torch.int64 or rows.size(1) > _LOW_WORD:
        return keys.sort(stable=True, descending=largest).indices[:, k - 1 if last_only else 0 : k].clone()
    places = torch.arange(rows.size(1), device=rows.device)
    distinct = (_LOW_WORD - places if largest else places).add(keys, alpha=2**32)
    return distinct.kthvalue(k, keepdim=True).indices if last_only else distinct.topk(k, largest=largest).indices


def _selected(x: Tensor, k: int, dim: int, largest: bool, last_only: bool = False) -> tuple[Tensor, Tensor]:
    moved, width = x.movedim(dim, -1), x.size(dim)
    parts = moved.reshape(-1, width).split(max(_AT_ONCE // width, 1))
    places = torch.cat([_first(rows, k, largest, last_only) for rows in parts])
    places = places.view(*moved.shape[:-1], places.size(1)).movedim(-1, dim).contiguous()
    return x.gather(dim, places), places


@implements("topk", **_OURS)
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: bool) -> Served:
    """Always sorted."""
    if not _is_ordered(x, dim) or x.dtype == torch.bool or not 0 <= k <= x.size(dim):
        return None
    # A router's kernel keeps the same rule.
    if routing.is_short(x, k, dim, largest) and x.is_cuda and backend.has_kernels(x):
        served = routing.topk(x, k)
        return served and (served[0], "earliest")
    return native(_selected, x, k, dim, largest), "earliest"


def _along(found: tuple[Tensor, Tensor], dim: int, keepdim: bool) -> Served:
    return tuple((each if keepdim else each.squeeze(dim)).contiguous() for each in found), "earliest"


@implements("kthvalue", **_OURS)
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Served:
    if not _is_ordered(x, dim) or x.dtype == torch.bool or not 0 < k <= x.size(dim):
        return None
    return _along(native(_selected, x, k, dim, False, True), dim, keepdim)


def _most_frequent(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    values, places = _sorted(x.movedim(dim, -1), -1)
    at = torch.arange(values.size(-1), device=x.device)
    starts = at.where(values != values.roll(1, -1), 0).cummax(-1).values
    end = (at - starts).argmax(-1, keepdim=True)
    return values.gather(-1, end).movedim(-1, dim), places.gather(-1, end).movedim(-1, dim)


@implements("mode", **_OURS)
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Served:
    """The least of the most frequent values, and the last place that holds it. As in PyTorch, each NaN stands alone."""
    return _along(native(_most_frequent, x, dim), dim, keepdim) if _is_ordered(x, dim) else None
