"""Chooses between the kernels and their references."""

import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from samebits.errors import SamebitsWarning
from samebits.ops._core import reference


def backend_for(tensor: Tensor) -> Any:
    """`samebits.ops._core.kernels` for a GPU tensor if Triton can serve it, else `samebits.ops._core.reference`."""
    return _gpu_backend(tensor.get_device()) if tensor.is_cuda else reference


def family(name: str, tensor: Tensor) -> Any:
    """The module of that name in `backend_for(tensor)`. A process imports only the families that it uses."""
    return _family(backend_for(tensor).__name__, name)


@cache
def _family(package: str, name: str) -> Any:
    folder, module = name.split(".")
    return import_module(f"{package.replace('_core', folder)}.{module}")


@cache
def _gpu_backend(device: int) -> Any:
    if (fault := triton_fault(device)) is None:
        return import_module("samebits.ops._core.kernels")
    warnings.warn(f"samebits is using its slow plain-torch kernels: {fault}.", SamebitsWarning, stacklevel=2)
    return reference


def lacks_kernels(tensor: Tensor) -> bool:
    """Whether this tensor is on a GPU where our kernels can't run."""
    return tensor.is_cuda and triton_fault(tensor.get_device()) is not None


@cache
def triton_fault(device: int) -> str | None:
    """Why Triton can't serve a GPU, with the remedy if there is one."""
    if find_spec("triton") is None:
        return "Triton is not installed; install the release that your torch asks for"
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (7, 0):
        return f"Triton does not support {torch.cuda.get_device_name(device)}"
    try:
        fault: str | None = import_module("samebits.ops._core.kernels.toolchain").fault()
    except Exception as error:
        # A compiler that fails, a missing libcuda.so or a cache that can't be written: each has its own type.
        return f"Triton can't start ({type(error).__name__}: {str(error).strip()[:300]})"
    return fault


@cache
def before_ampere(device: torch.device) -> bool:
    """On these GPUs Triton's matrix products use no tensor cores, and ours don't fit the registers."""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0)
