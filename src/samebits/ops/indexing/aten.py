"""The overrides of ATen's scatters and gathers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import FLOATS, INDEX_TYPES, INTEGERS
from samebits.ops._core.registry import Serve, Served, always, implements
from samebits.ops._core.results import writable
from samebits.ops.indexing import lowering
from samebits.runtime.dispatch import shares_storage
from samebits.runtime.replay import replayed

_MANY_ROWS = 1 << 17
_FILLED = (*FLOATS, *INTEGERS, torch.bool)  # `index_fill_` has no float8 or wide unsigned kernel


def _in_place(lower: Callable[..., lowering.Scatter | None]) -> Serve:
    def update(input: Tensor, *args: Any, **options: Any) -> Served:
        if not writable(input, *args) or (problem := lower(input, *args, **options)) is None:
            return None
        return input, problem.update(input)

    return update


def _of_numbers(input: Tensor, *_: object, **__: object) -> bool:
    """Under `use_deterministic_algorithms`, PyTorch's `index_add` fails for bool."""
    return input.dtype != torch.bool


def _adds(*args: object, reduce: str | None = None, **_: object) -> bool:
    return (reduce or args[4]) in ("add", "sum", "mean")


implements("index_add_", native_repeats=_of_numbers)(_in_place(lowering.index_add))
implements("index_copy_", native_repeats=always)(_in_place(lowering.index_copy))
implements("index_reduce_")(_in_place(lowering.index_reduce))
implements("scatter_.src", native_repeats=always)(_in_place(lowering.scatter))
implements("scatter_.reduce", native_repeats=_adds)(_in_place(lowering.scatter))
implements("scatter_add_", native_repeats=always)(_in_place(lowering.scatter_add))
implements("scatter_reduce_.two", native_repeats=_adds)(_in_place(lowering.scatter_reduce))

_scatter_by_indices = _in_place(partial(lowering.index_put, in_kernel=True))
# Detectors index with new lengths at every step.
_replayed_scatter_by_indices = replayed(_scatter_by_indices, patience=4)


def _can_fill(input: Tensor, index: Tensor) -> bool:
    # `index_fill_` reads the index while it writes, so one that lies in the target would race.
    return input.dtype in _FILLED and input.numel() > 0 and writable(input) and not shares_storage(input, index)


@implements("_index_put_impl_", name="index_put", native_repeats=always, replay=0)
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
    return (_replayed_scatter_by_indices if input.is_cuda else _scatter_by_indices)(input, indices, values, *flags)


@implements("put_", devices=("CUDA", "CPU"))
def put_(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Served:
    # In deterministic mode PyTorch refuses this op before it looks at the arguments, so the errors must be ours.
    if source.numel() != index.numel():
        raise IndexError(f"put_(): source has {source.numel()} elements and index {index.numel()}; they must match")
    if not writable(input, index, source):
        raise RuntimeError("put_(): the tensor to write shares memory with itself or an argument; clone() it first")
    if (problem := lowering.put(input, index, source, accumulate)) is None:
        raise RuntimeError(
            f"put_() takes an int64 index and a source of the tensor's dtype ({input.dtype}), both on {input.device}; "
            f"got {index.dtype} on {index.device} and {source.dtype} on {source.device}"
        )
    return input, problem.update(input)


@implements("index_select", all_forms=False, native_repeats=always, replay=0)
def index_select(input: Tensor, dim: int, index: Tensor) -> Served:
    """Only for speed, where many rows are picked: it wins back what the backward's sort costs."""
    if index.numel() < _MANY_ROWS or dim not in (0, -input.dim()) or index.dim() != 1 or input.dim() < 2:
        return None
    usable = input.dtype in FLOATS and index.dtype in INDEX_TYPES and index.device == input.device
    if not (usable and backend.has_kernels(input) and input.numel() and input[0].is_contiguous()):
        return None
    from samebits.ops.indexing.kernels.gather import gather_rows

    return gather_rows(input.flatten(1), index).view(index.size(0), *input.shape[1:]), "rows"


@implements("gather", all_forms=False, native_repeats=always, replay=0)
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Served:
    if index.numel() < _MANY_ROWS or index.shape[1:] != input.shape[1:] or any(index.stride()[1:]):
        return None
    return index_select(input, dim, index.as_strided(index.shape[:1], index.stride()[:1]))
