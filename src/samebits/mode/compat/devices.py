"""Refuses the devices whose ops we can't vouch for: all but the CPU, and CUDA and ROCm GPUs.

PyTorch's flag lets some of their ops vary with no error. Only using such a device is refused, so a machine that has one
can still run on its CPU.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from samebits._patching import Patcher, ignore
from samebits._patching.imports import after_import
from samebits.mode import alerts
from samebits.ops._core import registry
from samebits.ops._core.refusing import refuse
from samebits.runtime import dispatch, level

REMEDY = (
    "samebits vouches only for the CPU and for CUDA and ROCm GPUs. Use one of those, or pass warn_only=True to "
    "samebits.reproducible(), or --warn-only to samebits run, to go on with results that may vary."
)
# Making or moving a tensor ends in the first three. The others meet tensors that were made before the mode began.
_OPS = (
    *("empty.memory_format", "empty_strided", "_to_copy"),
    *("mm", "addmm", "bmm", "baddbmm", "mv", "dot", "embedding"),
    *("sum", "sum.dim_IntList", "mean", "mean.dim", "cumsum", "_softmax", "_log_softmax"),
)
# The dispatch keys of the backends other than the CPU's and CUDA's.
_KEYS = ("MPS", "XPU", "XLA", "HPU", "MTIA", "IPU", "MAIA", "VE", "Lazy", "Vulkan", "PrivateUse1")
# Packages that bring a device of their own.
_PLUGINS = ("torch_xla", "torch_npu", "torch_mlu", "torch_musa", "torch_directml", "habana_frameworks.torch")

_guarded: set[tuple[str, str]] = set()
_patch = Patcher("mode", "notice a new kind of device, to refuse it", if_missing=ignore)


def install() -> None:
    """At each entry, since a backend may have been loaded since the last. It does nothing until the mode is entered."""
    _watch_for_plugins()
    if hasattr(torch, _device_type("PrivateUse1")):
        _watch_python_kernels()
    _guard_new_kernels()


@functools.cache
def _watch_for_plugins() -> None:
    for name in _PLUGINS:
        after_import(name, _guard_new_kernels)
    # A backend calls one of these as it is loaded.
    _patch.wrap("torch", "_register_device_module", _load)
    _patch.wrap("torch._lazy.ts_backend", "init", _load)


def _load(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _watch_python_kernels()
    result = original(*args, **kwargs)
    _guard_new_kernels()
    return result


@functools.cache
def _watch_python_kernels() -> None:
    """A backend that is written in Python registers them after its device."""
    _patch.wrap(torch.library.Library, "impl", _load)


@functools.cache
def _ops() -> tuple[str, ...]:
    ours = (each.schema for each in registry.overrides() if registry.DENSE in each.layouts and "::" not in each.schema)
    return (*_OPS, *(form for schema in ours for form in dispatch.forms(schema)))


def _loaded_keys() -> list[str]:
    makers = ("empty.memory_format", "empty_strided")
    return [key for key in _KEYS if any(dispatch.has_own_kernel(op, key) for op in makers)]


def _device_type(key: str) -> str:
    return torch._C._get_privateuse1_backend_name() if key == "PrivateUse1" else key.lower()


def _guard_new_kernels(*_: object) -> None:
    # An op with no kernel of its own calls ops that have one, and the backend may register one for it later.
    places = [(op, key) for key in _loaded_keys() for op in _ops() if dispatch.has_own_kernel(op, key)]
    new = [place for place in dict.fromkeys(places) if place not in _guarded]
    # First, since each registration may come back here.
    _guarded.update(new)
    for op, key in new:
        dispatch.override(op, key, functools.partial(_refusing, key))


def _refusing(key: str, original: dispatch.Kernel) -> dispatch.Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        # Fetching a tensor from the device is harmless.
        if level.current and str(kwargs.get("device")) != "cpu":
            alerts.refuse(f"The {_device_type(key)} device", REMEDY)
        return original(*args, **kwargs)

    return kernel


def refuse_rocm() -> None:
    """Across hardware. AMD's GPUs have CUDA's dispatch keys."""

    def refusing(original: dispatch.Kernel) -> dispatch.Kernel:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            if level.current is level.Level.HARDWARE and str(kwargs.get("device")) != "cpu":
                refuse("A ROCm GPU", remedy="Use the CPU or an NVIDIA GPU, or across='batches'.")
            return original(*args, **kwargs)

        return kernel

    for op in (op for op in dict.fromkeys(_ops()) if dispatch.has_own_kernel(op, "CUDA")):
        dispatch.override(op, "CUDA", refusing, planned_from=level.Level.HARDWARE)


def unvouched() -> list[str]:
    """The types of such devices that this process could use."""
    names = map(_device_type, _loaded_keys())
    return [name for name in names if getattr(getattr(torch, name, None), "is_available", lambda: True)()]
