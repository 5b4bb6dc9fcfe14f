"""Checks that the ops by name make of their arguments."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor


def expect(
    name: str, tensor: Tensor, dtypes: Collection[torch.dtype], beside: Tensor | None = None, /, **sizes: int | None
) -> None:
    """Raise unless `tensor` has one of the dtypes, the device of `beside`, and these dimensions. None is any size."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes:
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{name} must be a tensor of {' or '.join(map(str, dtypes))}, not {found}; convert it")
    pairs = zip(sizes.values(), tensor.shape, strict=False)
    if tensor.dim() != len(sizes) or any(wanted is not None and wanted != size for wanted, size in pairs):
        shape = ", ".join(side if size is None else f"{side}={size}" for side, size in sizes.items())
        raise ValueError(f"{name} must have the shape [{shape}], not {list(tensor.shape)}")
    if beside is not None and tensor.device != beside.device:
        raise ValueError(f"{name} is on {tensor.device}; move it to {beside.device}, where the other arguments are")


def whole_number(name: str, value: Any) -> int:
    """A NumPy integer or a 0-dim tensor would reach a kernel as it is."""
    if isinstance(value, int | torch.SymInt):
        return value  # type: ignore[return-value]
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}. Give an int.") from None


def flag(name: str, value: Any) -> bool:
    if value not in (False, True):
        raise TypeError(f"{name} is {value!r}. Give True or False.")
    return bool(value)


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as autocast would hand it to a matrix product or a convolution."""
    device = tensor.device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device) and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor
