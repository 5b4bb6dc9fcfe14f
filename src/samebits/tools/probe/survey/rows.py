"""Runs a call's rows alone, in other company, padded and laid out differently, and says what changed their bits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.calls import Axis, Call
from samebits.runtime.inspection import tensors_among
from samebits.values.bits import equal_bytes

_PADDINGS = ((0, 1), (0, 131), (1, 0), (70, 0), (259, 5))
# A change's name, the results that it gave, and those that it should have given.
_Trial = tuple[str, list[Tensor], list[Tensor]]


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def differences(call: Call) -> list[str]:
    """The changes that move a row's bits, by name. The call's `rows` and `padded` say which can be made."""
    args = _on_floats(call.args, Tensor.detach)
    with torch.no_grad(), threads(1):
        whole = _run(call, args)
        trials = [
            ("misaligned", _run(call, _on_floats(args, _misaligned)), whole),
            ("other strides", _run(call, _on_floats(args, _reversed_strides)), whole),
            *(_other_batches(call, call.rows, args, whole) if call.rows else ()),
            *(_paddings(call, call.padded, args, whole) if call.padded else ()),
        ]
    with threads(1):
        first_a_leaf = _on_floats(args, lambda x: x.detach().requires_grad_(x is args[0]))
        trials.append(("with gradients", _run(call, first_a_leaf), whole))
    with torch.no_grad(), threads(3):
        trials.append(("three threads", _run(call, args), whole))
    return [name for name, found, expected in trials if not all(map(_same, found, expected))]


def _other_batches(call: Call, axis: Axis, args: list[Any], whole: list[Tensor]) -> Iterator[_Trial]:
    every = torch.arange(_length(args, axis), device=whole[0].device)
    parts = {"first row": every[:1], "last row": every[-1:], "three rows": every[1:4], "half": every[::2]}
    for name, rows in (parts | {"reversed": every.flip(0), "three times": every.repeat(3)}).items():
        pick = partial(_picked, rows)
        yield name, _run(call, _along(args, axis.args, pick)), _along(whole, axis.results, pick)


def _paddings(call: Call, axis: Axis, args: list[Any], whole: list[Tensor]) -> Iterator[_Trial]:
    for left, right in _PADDINGS:
        places = zip(args, _each(axis.args, len(args)), _each(axis.fill, len(args)), strict=True)
        results = _run(call, [x if dim is None else _padded(x, dim, fill, left, right) for x, dim, fill in places])
        real = _along(results, axis.results, partial(Tensor.narrow, start=left, length=_length(args, axis)))
        yield f"padded by {left} and {right}", real, whole


def _run(call: Call, args: Sequence[Any]) -> list[Tensor]:
    return [x.detach() for x in tensors_among(call.fn(*args))]


def _each(value: Any, count: int) -> tuple[Any, ...]:
    return (*value, *[None] * count)[:count] if isinstance(value, tuple) else (value,) * count


def _along(values: Sequence[Any], dims: Any, change: Callable[[Tensor, int], Tensor]) -> list[Any]:
    return [x if dim is None else change(x, dim) for x, dim in zip(values, _each(dims, len(values)), strict=True)]


def _on_floats(args: Sequence[Any], change: Callable[[Tensor], Tensor]) -> list[Any]:
    return [
        change(x) if isinstance(x, Tensor) and x.layout == torch.strided and x.is_floating_point() else x for x in args
    ]


def _length(args: Sequence[Any], axis: Axis) -> int:
    return int(next(x.size(dim) for x, dim in zip(args, axis.args, strict=False) if dim is not None))


def _picked(rows: Tensor, x: Tensor, dim: int) -> Tensor:
    return x.movedim(dim, 0)[rows].movedim(0, dim).contiguous()


def _misaligned(x: Tensor) -> Tensor:
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def _reversed_strides(x: Tensor) -> Tensor:
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def _padded(x: Tensor, dim: int, fill: float, left: int, right: int) -> Tensor:
    sides = [x.new_full((*x.shape[: dim % x.dim()], n, *x.shape[dim % x.dim() + 1 :]), fill) for n in (left, right)]
    return torch.cat([sides[0], x, sides[1]], dim)


def _same(a: Tensor, b: Tensor) -> bool:
    """A NaN's sign and payload are not promised."""
    return equal_bytes(*(x.masked_fill(x.isnan(), torch.nan) if x.is_floating_point() else x for x in (a, b)))
