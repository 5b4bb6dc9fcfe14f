"""Chooses between the kernels and their references."""

import os
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from samebits.errors import SamebitsWarning
from samebits.ops._core.cpu import launch
from samebits.ops._core.native import native
from samebits.runtime.building import BuildError

_P = ParamSpec("_P")
_R = TypeVar("_R")

_kernels: dict[Callable[..., Any], Callable[..., Any]] = {}
_cpu_kernels: dict[Callable[..., Any], Callable[..., Any]] = {}
_build_faults: list[str] = []

# Here, so that a child that forks before the first launch knows too.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=launch.forget_threads)


def kernel_for(reference: Callable[_P, _R]) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Declare the function that gives a reference's bits on a GPU. Their modules share a name in their two folders."""

    def declare(kernel: Callable[_P, _R]) -> Callable[_P, _R]:
        _kernels[reference] = kernel
        return kernel

    return declare


def cpu_kernel_for(reference: Callable[_P, _R]) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """As `kernel_for`, in the folder `cpu`. If a launch can't be built, the reference starts over with the same
    arguments. So a function that updates one of them must do so in its last launch.
    """

    def declare(kernel: Callable[_P, _R]) -> Callable[_P, _R]:
        def or_reference(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            try:
                return kernel(*args, **kwargs)
            except BuildError as error:
                warn_of_slow_path(error)
            return native(reference, *args, **kwargs)

        _cpu_kernels[reference] = or_reference
        return kernel

    return declare


def warn_of_slow_path(error: BuildError) -> None:
    if not _build_faults:
        _build_faults.append(str(error))
        message = f"samebits can't build its CPU kernels, and gets the same bits slowly in plain torch: {error}"
        warnings.warn(message, SamebitsWarning, stacklevel=2)


def pick(reference: Callable[_P, _R], tensor: Tensor, fits_kernel: bool = True) -> Callable[_P, _R]:
    """The reference's kernel for this tensor's device, in Triton or in C, and else the reference."""
    if fits_kernel and has_kernels(tensor):
        if reference not in _kernels:
            _import_beside(reference.__module__, "kernels")
        if reference in _kernels:
            return _kernels[reference]
    if fits_kernel and has_cpu_kernels(tensor):
        _import_beside(reference.__module__, "cpu")
        if reference in _cpu_kernels:
            return _cpu_kernels[reference]
    # References are written with the ops that we override.
    return partial(native, reference)


@cache
def _import_beside(references: str, folder: str) -> None:
    family, found, module = references.partition(".reference.")
    if found and find_spec(f"{family}.{folder}") and find_spec(name := f"{family}.{folder}.{module}"):
        import_module(name)


def has_cpu_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu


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
