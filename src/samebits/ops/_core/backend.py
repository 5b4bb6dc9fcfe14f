"""Chooses between the kernels and their references."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from samebits.errors import SamebitsWarning
from samebits.ops._core.native import native

_P = ParamSpec("_P")
_R = TypeVar("_R")

_kernels: dict[Callable[..., Any], Callable[..., Any]] = {}


def kernel_for(reference: Callable[_P, _R]) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Declare the function that gives a reference's bits on a GPU. Their modules share a name in their two folders."""

    def declare(kernel: Callable[_P, _R]) -> Callable[_P, _R]:
        _kernels[reference] = kernel
        return kernel

    return declare


def pick(reference: Callable[_P, _R], tensor: Tensor, fits_kernel: bool = True) -> Callable[_P, _R]:
    """The reference's kernel if Triton can serve this tensor, and else the reference."""
    if not (fits_kernel and has_kernels(tensor)):
        # References are written with the ops that we override.
        return partial(native, reference)
    if reference not in _kernels:
        import_module(reference.__module__.replace(".reference.", ".kernels."))
    return _kernels[reference]


def has_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda and _serves(tensor.get_device())


@cache
def _serves(device: int) -> bool:
    if (fault := triton_fault(device)) is not None:
        warnings.warn(f"samebits is using its slow plain-torch kernels: {fault}.", SamebitsWarning, stacklevel=2)
    return fault is None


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
        from samebits.ops._core.kernels import toolchain

        return toolchain.fault()
    except Exception as error:
        # A compiler that fails, a missing libcuda.so or a cache that can't be written: each has its own type.
        return f"Triton can't start ({type(error).__name__}: {str(error).strip()[:300]})"


@cache
def before_ampere(device: torch.device) -> bool:
    """On these GPUs Triton's matrix products use no tensor cores, and ours don't fit the registers."""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0)
