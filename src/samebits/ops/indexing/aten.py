"""The overrides of ATen's scatters and gathers."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS, INDEX_TYPES, INTEGERS
from samebits.ops._core.registry import Served, always, implements
from samebits.ops._core.results import writable
from samebits.ops.indexing import lowering
from samebits.runtime.dispatch import shares_storage

_MANY_ROWS = 1 << 17
_FILLED = (*FLOATS, *INTEGERS, torch.bool)  # `index_fill_` has no float8 or wide unsigned kernel


def _of_numbers(input: Tensor, *_: object, **__: object) -> bool:
    """Under `use_deterministic_algorithms`, PyTorch's `index_add` fails for bool."""
    return input.dtype != torch.bool


def _adds(*args: object, reduce: str | None = None, **_: object) -> bool:
    return (reduce or args[4]) in ("add", "sum", "mean")


@implements("index_add_", native_repeats=_of_numbers, given={"lower": lowering.index_add})
@implements("index_copy_", native_repeats=always, given={"lower": lowering.index_copy})
@implements("index_reduce_", given={"lower": lowering.index_reduce})
@implements("scatter_.src", native_repeats=always, given={"lower": lowering.scatter})
@implements("scatter_.reduce", native_repeats=_adds, given={"lower": lowering.scatter})
@implements("scatter_add_", native_repeats=always, given={"lower": lowering.scatter_add})
@implements("scatter_reduce_.two", native_repeats=_adds, given={"lower": lowering.scatter_reduce})
def update(input: Tensor, *args: Any, lower: Callable[..., lowering.Scatter | None], **options: Any) -> Served:
    if not writable(input, *args) or (problem := lower(input, *args, **options)) is None:
        return None
    return input, problem.update(input)


def _can_fill(input: Tensor, index: Tensor) -> bool:
    # `index_fill_` reads the index while it writes, so one that lies in the target would race.
    return input.dtype in _FILLED and input.numel() > 0 and writable(input) and not shares_storage(input, index)


@implements("_index_put_impl_", name="index_put", native_repeats=always)
def index_put_(input: Tensor, indices: list[Tensor | None], values: Tensor, *flags: bool) -> Served:
    given = [index for index in indices if index is not None]
    if len(given) == 1 and isinstance(values, Tensor) and values.is_cpu and values.numel() == 1 and not any(flags[:1]):
        (index,) = given
        if index.dtype == torch.bool:
            return None  # PyTorch makes this a masked fill, which needs no sync
        plain = (index.dtype, index.device, values.dtype, values.dim()) == (torch.int64, input.device, input.dtype, 0)
        if plain and indices[-1] is index and len(indices) <= input.dim() and _can_fill(input, index):
            # Writes that meet are equal.
            return input.index_fill_(len(indices) - 1, index.reshape(-1), values.item()), "fill"
    return update(input, indices, values, *flags, lower=lowering.index_put, in_kernel=True)


@implements("put_", devices=("CUDA", "CPU"))
def put_(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Served:
    # In deterministic mode PyTorch refuses this op before it looks at the arguments, so the errors must be ours.
    if source.numel() != index.numel():
        raise IndexError(f"put_(): source has {source.numel()} elements and index {index.numel()}; they must match")
    if not writable(input, index, source):
        raise RuntimeError("put_(): the tensor to write shares memory with itself or an argument; clone() it first")
    if (served := update(input, index, source, accumulate, lower=lowering.put)) is None:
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


@implements("index_select", all_forms=False, native_repeats=always)
def index_select(input: Tensor, dim: int, index: Tensor) -> Served:
    return _rows_of(input, dim, index) if index.numel() >= _MANY_ROWS and index.dim() == 1 else None


@implements("gather", all_forms=False, native_repeats=always)
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Served:
    shape = index.shape
    if not shape or shape[0] < _MANY_ROWS or shape[1:] != input.shape[1:] or any(index.stride()[1:]):
        return None
    return _rows_of(input, dim, index)
