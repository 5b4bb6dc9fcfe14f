"""Batches made of another batch's rows, and finding a row again in a result."""

import copy
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from samebits.values.copies import reachable

_MOST_ROWS_ALONE = 8
_COPIES = (2, 16)


class Change(NamedTuple):
    # Completes "Row 3 changes".
    when: str
    rows: list[int]
    # The one row that keeps its place while the others are replaced. Only it is compared.
    held: int | None = None

    def pairs(self) -> list[tuple[int, int]]:
        """The places to compare, here and in the whole batch."""
        return list(enumerate(self.rows)) if self.held is None else [(self.held, self.held)]


def alone(row: int) -> Change:
    return Change(f"when row {row} is alone", [row])


def in_other_company(count: int) -> list[Change]:
    """No shape changes and the row keeps its place, so a kernel has no reason to round it otherwise."""
    return [Change("when the other rows are replaced", [row] * count, row) for row in (0, count - 1) if count > 1]


def changes(count: int) -> list[Change]:
    if count == 1:
        return [Change(f"in a batch of {size} copies of it", [0] * size) for size in _COPIES]
    rows = list(range(count))
    return [
        Change("when the batch is reversed", rows[::-1]),
        *map(alone, rows[:: -(-count // _MOST_ROWS_ALONE)]),
        *(Change(f"in a batch of the last {size}", rows[-size:]) for size in sorted({count // 2, count - 1})),
        *in_other_company(count),
    ]


def parts(value: object) -> list[Any]:
    """The tensors, arrays and lists of strings in a nest of mappings, sequences and dataclasses, in order."""
    if isinstance(value, Tensor | np.ndarray):
        return [value]
    if isinstance(value, list | tuple):
        texts = value and all(isinstance(item, str) for item in value)
        return [value] if texts else [part for item in value for part in parts(item)]
    if isinstance(value, Mapping):
        return parts(tuple(item for item in value.values() if not isinstance(item, str)))
    if is_dataclass(value) and not isinstance(value, type):
        return parts({field.name: getattr(value, field.name, None) for field in fields(value)})
    return []


class Batch(NamedTuple):
    value: Any
    count: int  # type: ignore[assignment]
    # The dimension in which an object inside the value holds the rows, if it does.
    dim_of: Callable[[Any], int | None]

    def take(self, rows: Sequence[int]) -> Any:
        """A copy with these rows. It shares only modules and weights with the value, so a call may change it."""
        made: dict[int, Any] = {}
        for item in reachable(self.value):
            dim = self.dim_of(item)
            if dim is not None:
                made[id(item)] = _rows_of(item, dim, list(rows))
            elif isinstance(item, nn.Module | nn.Parameter | types.ModuleType):
                made[id(item)] = item
            elif isinstance(item, Tensor):
                made[id(item)] = _cut_off(item).clone()
        return copy.deepcopy(self.value, made)


def _cut_off(tensor: Tensor) -> Tensor:
    """No backward pass through it reaches the original's gradient."""
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _rows_of(item: Any, dim: int, rows: list[int]) -> Any:
    if isinstance(item, list | tuple):
        return type(item)(item[row] for row in rows)
    if isinstance(item, np.ndarray):
        return item.take(rows, dim)
    # Indexing keeps a channels-last layout, which chooses the kernel.
    index: Any = (*[slice(None)] * (dim % item.dim()), rows)
    return _cut_off(item)[index]


def rows_dim(whole: Sequence[int], count: int, other: Sequence[int], other_count: int) -> int | None:
    """The one dimension in which two shapes differ, if it grows in step with the batch."""
    dims = [dim for dim, (a, b) in enumerate(zip(whole, other, strict=False)) if a != b]
    if len(whole) != len(other) or len(dims) != 1:
        return None
    return dims[0] if whole[dims[0]] % count == 0 and whole[dims[0]] * other_count == other[dims[0]] * count else None


def row_of(tensor: Tensor, dim: int, count: int, row: int) -> list[Tensor]:
    """Where the dimension also holds tokens or heads, either may be the outer one. So there are two readings."""
    if tensor.shape[dim] == count:
        return [tensor.select(dim, row)]
    return [
        tensor.unflatten(dim, (count, -1)).select(dim, row),
        tensor.unflatten(dim, (-1, count)).select(dim + 1, row),
    ]
