"""The private torch calls that look inside tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

BY_ROW = (torch.sparse_csr, torch.sparse_bsr)


def stored_arrays(tensor: Tensor) -> tuple[Tensor, ...]:
    """The arrays that a sparse tensor stores, in its constructor's order, without coalescing it."""
    layout = tensor.layout
    if layout in BY_ROW:
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    if layout == torch.sparse_coo:
        return tensor._indices(), tensor._values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def sparse_parts(tensor: Tensor) -> dict[str, Tensor]:
    """`stored_arrays`, by name."""
    compressed = ["crow_indices", "col_indices"] if tensor.layout in BY_ROW else ["ccol_indices", "row_indices"]
    names = ["indices"] if tensor.layout == torch.sparse_coo else compressed
    return dict(zip([*names, "values"], stored_arrays(tensor.detach()), strict=True))


def prefers_channels_last(tensor: Tensor) -> bool:
    """Whether ATen would give a result like this tensor one of the channels-last formats."""
    return not tensor.is_contiguous() and suggest_memory_format(tensor) != torch.contiguous_format


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor's class handles ops itself, so that its own storage need not hold its values."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def wrapped_parts(tensor: Tensor) -> dict[str, Tensor] | None:
    """The tensors inside a wrapper, or None if its class doesn't tell."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    return None if flatten is None else {name: getattr(tensor, name) for name in flatten()[0]}


def profiler_running() -> bool:
    return bool(torch.autograd._profiler_enabled())  # type: ignore[attr-defined]


def map_tensors(function: Callable[[Tensor], Tensor], nest: Any) -> Any:
    return torch.utils._pytree.tree_map_only(Tensor, function, nest)


def tensors_among(nest: Any) -> list[Tensor]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(nest) if isinstance(leaf, Tensor)]


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def is_dense(x: Tensor) -> bool:
    """Whether it has elements, and they fill a stretch of memory in some order."""
    return x.numel() > 0 and x.permute(sorted(range(x.dim()), key=x.stride, reverse=True)).is_contiguous()
