"""Scatters and bags across batches. Backward passes go on to the default level."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core.dtypes import FLOATS
from samebits.ops._core.native import native
from samebits.ops._core.refusing import rounds_in_forward
from samebits.ops._core.registry import Serve, Served, Test, implements
from samebits.ops.indexing import lowering
from samebits.ops.indexing.aten import update


def _accumulates(input: Tensor, indices: object, values: object, accumulate: bool = False, *_: object) -> bool:
    return accumulate and rounds_in_forward(input)


def _scatters(
    schema: str, lower: Any, name: str | None = None, only_if: Test = rounds_in_forward
) -> Callable[[Serve], Serve]:
    given = {"lower": lower}
    return implements(schema, name=name, across="batches", devices=("CUDA", "CPU"), only_if=only_if, given=given)


def _index_put(*args: Any) -> lowering.Scatter | None:
    return lowering.index_put(*args, in_kernel=True)


def scatter_number(input: Tensor, dim: int, index: Tensor, value: complex, *, reduce: str) -> lowering.Scatter | None:
    return lowering.scatter(input, dim, index, input.new_full((), value).expand(index.shape), reduce=reduce)


@_scatters("index_add_", lowering.index_add)
@_scatters("index_reduce_", lowering.index_reduce)
@_scatters("scatter_.reduce", lowering.scatter)
@_scatters("scatter_.value_reduce", scatter_number)
@_scatters("scatter_add_", lowering.scatter_add)
@_scatters("scatter_reduce_.two", lowering.scatter_reduce)
@_scatters("_index_put_impl_", _index_put, "index_put", _accumulates)
def _update(*args: Any, **options: Any) -> Served:
    return update(*args, **options)


def _is_strided(weight: Tensor, *args: Any) -> bool:
    scales = args[5] if len(args) > 5 else None
    return weight.dim() == 2 and (weight.stride(1) != 1 or (scales is not None and scales.stride() != (1,)))


def _bags(op: str) -> Callable[[Serve], Serve]:
    options: Any = {"across": "batches", "devices": ("CUDA", "CPU"), "only_if": _is_strided, "given": {"op": op}}
    return implements(op, name="embedding_bag", all_forms=False, planned=False, **options)


@_bags("_embedding_bag")
@_bags("_embedding_bag_forward_only")
def embedding_bag(weight: Tensor, *args: Any, op: str) -> Served:
    """PyTorch adds a bag in order, but a CPU leaves strided operands to a kernel that rounds in another way."""
    dense = (
        x.clone(memory_format=torch.contiguous_format) if at == 5 and x is not None else x for at, x in enumerate(args)
    )
    table = weight if weight.stride(1) == 1 else weight.clone(memory_format=torch.contiguous_format)
    return native(getattr(torch.ops.aten, op).default, table, *dense), "contiguous"


def _is_a_line(data: Tensor, *_: object, axis: int = 0, **__: object) -> bool:
    return data.dim() == 1 and data.dtype in FLOATS and axis in (0, -1)


@implements("segment_reduce", across="batches", only_if=_is_a_line, all_forms=False, planned=False)
def segment_reduce(data: Tensor, reduce: str, **options: Any) -> Served:
    """A GPU adds the segments of a line in a tree, and those of a column in order."""
    column = data.to(torch.promote_types(data.dtype, torch.float32)).unsqueeze(1)
    options["axis"] = 0
    result = native(torch.segment_reduce, column, reduce, **options)
    return result.squeeze(1).to(data.dtype), "as_column"
