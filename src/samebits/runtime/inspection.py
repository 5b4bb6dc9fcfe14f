"""The private torch calls that probing needs."""

import torch
from torch import Tensor


def sparse_parts(tensor: Tensor) -> dict[str, Tensor]:
    """The arrays that a sparse tensor stores, in its constructor's order, without coalescing it."""
    tensor = tensor.detach()
    if tensor.layout == torch.sparse_coo:
        return {"indices": tensor._indices(), "values": tensor._values()}
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return {"crow_indices": tensor.crow_indices(), "col_indices": tensor.col_indices(), "values": tensor.values()}
    return {"ccol_indices": tensor.ccol_indices(), "row_indices": tensor.row_indices(), "values": tensor.values()}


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
