"""Chooses between the kernels and their references."""

import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from samebits import reference
from samebits.errors import SamebitsWarning


def backend_for(tensor: Tensor) -> Any:
    """`samebits.kernels` for a GPU tensor if Triton can serve it, else `samebits.reference`."""
    return _gpu_backend(tensor.get_device()) if tensor.is_cuda else reference


def family(name: str, tensor: Tensor) -> Any:
    """The module of that name in `backend_for(tensor)`. A process imports only the families that it uses."""
    return _family(backend_for(tensor).__name__, name)


@cache
def _family(package: str, name: str) -> Any:
    return import_module(f"{package}.{name}")


@cache
def _gpu_backend(device: int) -> Any:
    if find_spec("triton") is None:
        reason = "Triton is not installed; install the release that your torch asks for"
    elif torch.version.hip is None and torch.cuda.get_device_capability(device) < (7, 0):
        reason = f"Triton does not support {torch.cuda.get_device_name(device)}"
    else:
        return import_module("samebits.kernels")
    warnings.warn(f"samebits is using its slow plain-torch kernels: {reason}.", SamebitsWarning, stacklevel=2)
    return reference
