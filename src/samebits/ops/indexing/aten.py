"""The overrides of ATen's scatters and gathers."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS, INDEX_TYPES, INTEGERS
from samebits.ops._core.paths import Rule, scatter_rows
from samebits.ops._core.reference.order import Reduce
from samebits.ops._core.registry import Serve, Served, always, implements
from samebits.ops._core.results import writable
from samebits.ops.indexing import lowering
from samebits.runtime.dispatch import shares_storage
from samebits.runtime.replay import replayed

_SUM, _LAST, _ADDED, _PUT = Rule("sum"), Rule("last"), Rule("sum", wrap=True), Rule("last", wrap=True)
_KINDS: tuple[Reduce, ...] = ("sum", "mean", "prod", "amax", "amin")
_REDUCING = {(kind, kept): Rule(kind, "include" if kept else "exclude") for kind in _KINDS for kept in (True, False)}
_MANY_ROWS = 1 << 17
_FILLED = (*FLOATS, *INTEGERS, torch.bool)  # `index_fill_` has no float8 or wide unsigned kernel


@cache
def _in_place(lower: Callable[..., lowering.Scatter | None], on_gpu: bool) -> Serve:
    def update(input: Tensor, *args: Any, **options: Any) -> Served:
        if not writable(input, *args) or (problem := lower(input, *args, **options)) is None:
            return None
        return input, problem.update(input)

    # Detectors index with new lengths at every step.
    return replayed(update, patience=4 if lower is lowering.index_put else 1) if on_gpu else update


def _lowered(lower: Callable[..., lowering.Scatter | None], input: Tensor, *args: Any, **options: Any) -> Served:
    return _in_place(lower, input.is_cuda)(input, *args, **options)


def _by_row(input: Tensor, dim: int, index: Tensor, source: Tensor, rule: Rule | None) -> Served:
    """The short way, for a 1-D index into the first dimension."""
    if rule is None or index.dtype not in INDEX_TYPES or index.shape != source.shape[:1]:
        return None
    mechanism = scatter_rows(input, index, source, rule) if dim == 0 or dim == -input.dim() else None
    return None if mechanism is None else (input, mechanism)


def _by_element(input: Tensor, dim: int, index: Tensor, src: Tensor, rule: Rule | None) -> Served:
    """The short way, for such an index that was expanded along the rows."""
    if rule is None or index.dtype not in INDEX_TYPES or index.shape != src.shape or any(index.stride()[1:]):
        return None
    mechanism = scatter_rows(input, index, src, rule) if dim == 0 or dim == -input.dim() else None
    return None if mechanism is None else (input, mechanism)


def _of_numbers(input: Tensor, *_: object, **__: object) -> bool:
    """Under `use_deterministic_algorithms`, PyTorch's `index_add` fails for bool."""
    return input.dtype != torch.bool


def _adds(*args: object, reduce: str | None = None, **_: object) -> bool:
    return (reduce or args[4]) in ("add", "sum", "mean")


@implements("index_add_", native_repeats=_of_numbers, replay=0)
def index_add_(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: complex = 1) -> Served:
    rule = _SUM if alpha == 1 else None
    return _by_row(input, dim, index, source, rule) or _lowered(
        lowering.index_add, input, dim, index, source, alpha=alpha
    )


@implements("index_copy_", native_repeats=always, replay=0)
def index_copy_(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Served:
    rule = _LAST if index.dtype is torch.int64 else None
    return _by_row(input, dim, index, source, rule) or _lowered(lowering.index_copy, input, dim, index, source)


@implements("index_reduce_", replay=0)
def index_reduce_(input: Tensor, *args: Any, include_self: bool = True) -> Served:
    dim, index, source, reduce = args
    rule = None if reduce == "sum" else _REDUCING.get((reduce, include_self))
    short = _by_row(input, dim, index, source, rule)
    return short or _lowered(lowering.index_reduce, input, *args, include_self=include_self)


@implements("scatter_.src", native_repeats=always, replay=0)
@implements("scatter_.reduce", native_repeats=_adds, replay=0)
def scatter_(input: Tensor, dim: int, index: Tensor, src: Tensor, *, reduce: str | None = None) -> Served:
    rule = _LAST if reduce is None else None
    return _by_element(input, dim, index, src, rule) or _lowered(
        lowering.scatter, input, dim, index, src, reduce=reduce
    )


@implements("scatter_add_", native_repeats=always, replay=0)
def scatter_add_(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Served:
    return _by_element(input, dim, index, src, _SUM) or _lowered(lowering.scatter_add, input, dim, index, src)


@implements("scatter_reduce_.two", native_repeats=_adds, replay=0)
def scatter_reduce_(input: Tensor, *args: Any, include_self: bool = True) -> Served:
    dim, index, src, reduce = args
    short = _by_element(input, dim, index, src, _REDUCING.get((reduce, include_self)))
    return short or _lowered(lowering.scatter_reduce, input, *args, include_self=include_self)


def _can_fill(input: Tensor, index: Tensor) -> bool:
    # `index_fill_` reads the index while it writes, so one that lies in the target would race.
    return input.dtype in _FILLED and input.numel() > 0 and writable(input) and not shares_storage(input, index)


@implements("_index_put_impl_", name="index_put", native_repeats=always, replay=0)
def index_put_(input: Tensor, indices: list[Tensor | None], values: Tensor, *flags: bool) -> Served:
    if len(indices) == 1 and (rows := indices[0]) is not None and isinstance(values, Tensor):
        short = _by_row(input, 0, rows, values, _ADDED if flags and flags[0] else _PUT)
        if short is not None:
            return short
    given = [index for index in indices if index is not None]
    if len(given) == 1 and isinstance(values, Tensor) and values.is_cpu and values.numel() == 1 and not any(flags[:1]):
        (index,) = given
        if index.dtype == torch.bool:
            return None  # PyTorch makes this a masked fill, which needs no sync
        plain = (index.dtype, index.device, values.dtype, values.dim()) == (torch.int64, input.device, input.dtype, 0)
        if plain and indices[-1] is index and len(indices) <= input.dim() and _can_fill(input, index):
            # Writes that meet are equal.
            return input.index_fill_(len(indices) - 1, index.reshape(-1), values.item()), "fill"
    return _lowered(lowering.index_put, input, indices, values, *flags, in_kernel=True)


@implements("put_", devices=("CUDA", "CPU"), replay=0)
def put_(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Served:
    # In deterministic mode PyTorch refuses this op before it looks at the arguments, so the errors must be ours.
    if source.numel() != index.numel():
        raise IndexError(f"put_(): source has {source.numel()} elements and index {index.numel()}; they must match")
    rule = None if input.dim() != 1 or index.dtype != torch.int64 else _ADDED if accumulate else _PUT
    if short := _by_row(input, 0, index, source, rule):
        return short
    if not writable(input, index, source):
        raise RuntimeError("put_(): the tensor to write shares memory with itself or an argument; clone() it first")
    if (served := _lowered(lowering.put, input, index, source, accumulate)) is None:
        raise RuntimeError(
            f"put_() takes an int64 index and a source of the tensor's dtype ({input.dtype}), both on {input.device}; "
            f"got {index.dtype} on {index.device} and {source.dtype} on {source.device}"
        )
    return served


def _rows_of(input: Tensor, dim: int, index: Tensor) -> Served:
    """Only for speed, where many rows are picked: it wins back what the backward's sort costs."""
    if not (input.dim() > 1 and (dim == 0 or dim == -input.dim()) and input.dtype in FLOATS and input.numel()):
        return None
    if not (index.dtype in INDEX_TYPES and index.get_device() == input.get_device() and backend.has_kernels(input)):
        return None
    return (_gather_rows()(input, index), "rows") if input.is_contiguous() or input[0].is_contiguous() else None


@cache
def _gather_rows() -> Callable[[Tensor, Tensor], Tensor]:
    from samebits.ops.indexing.kernels.gather import gather_rows

    return gather_rows


@implements("index_select", all_forms=False, native_repeats=always, replay=0)
def index_select(input: Tensor, dim: int, index: Tensor) -> Served:
    return _rows_of(input, dim, index) if index.numel() >= _MANY_ROWS and index.dim() == 1 else None


@implements("gather", all_forms=False, native_repeats=always, replay=0)
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Served:
    shape = index.shape
    if not shape or shape[0] < _MANY_ROWS or shape[1:] != input.shape[1:] or any(index.stride()[1:]):
        return None
    return _rows_of(input, dim, index)
