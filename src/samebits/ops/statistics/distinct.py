"""The distinct values of floats, across hardware. Each takes ATen's arguments.

They are sorted as in `order`, unless only neighbours are compared. As in PyTorch each NaN stands alone. Of values that
are equal, such as 0 and -0, the earliest is returned.
"""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.native import native
from samebits.ops._core.registry import Served, implements
from samebits.ops.reductions.rows import HARDWARE
from samebits.ops.statistics.order import keys_of


def _has_floats(x: Tensor, *_: object, **__: object) -> bool:
    return x.is_floating_point() and x.numel() > 0


_OURS: dict[str, Any] = {"name": "unique", "only_if": _has_floats, "planned": False, **HARDWARE}


def _grouped(x: Tensor, dim: int | None, consecutive: bool) -> tuple[Tensor, Tensor, Tensor]:
    missing = x.isnan()
    keys = keys_of(x).long() + missing.flatten().cumsum(0).view(x.shape) * missing
    find: Any = torch.unique_consecutive if consecutive else torch.unique
    _, groups, counts = find(keys, return_inverse=True, return_counts=True, dim=dim)
    earliest = groups.flatten().argsort(stable=True)[counts.cumsum(0) - counts]
    return x.flatten()[earliest] if dim is None else x.index_select(dim, earliest), groups, counts


def _distinct(x: Tensor, dim: int | None, consecutive: bool, *wanted: bool) -> Served:
    """What isn't wanted, of the groups' numbers and their sizes, is empty."""
    if x.dtype not in FLOATS:
        return None
    values, *others = native(_grouped, x, dim, consecutive)
    kept = (each if needed else each.new_empty(0) for each, needed in zip(others, wanted, strict=False))
    return (values.contiguous(), *kept), "earliest"


@implements("_unique", **_OURS)
def unique_without_counts(x: Tensor, _: bool = True, inverse: bool = False) -> Served:
    return _distinct(x, None, False, inverse)


@implements("_unique2", **_OURS)
def unique(x: Tensor, _: bool = True, inverse: bool = False, counts: bool = False) -> Served:
    return _distinct(x, None, False, inverse, counts)


@implements("unique_dim", **_OURS)
def unique_dim(x: Tensor, dim: int, _: bool = True, inverse: bool = False, counts: bool = False) -> Served:
    return _distinct(x, dim, False, inverse, counts)


@implements("unique_consecutive", **_OURS)
def unique_consecutive(x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None) -> Served:
    return _distinct(x, dim, True, inverse, counts)


@implements("unique_dim_consecutive", **_OURS)
def unique_dim_consecutive(x: Tensor, dim: int, inverse: bool = False, counts: bool = False) -> Served:
    return _distinct(x, dim, True, inverse, counts)
