"""The device backends that this process has loaded, beyond the CPU's and CUDA's."""

import torch

from samebits.runtime.dispatch import has_own_kernel

_KEYS = ("MPS", "XPU", "XLA", "HPU", "MTIA", "IPU", "MAIA", "VE", "Lazy", "Vulkan", "PrivateUse1")
# (module, function) that a backend calls as it is loaded.
LOADERS = (("torch", "_register_device_module"), ("torch._lazy.ts_backend", "init"))


def other_keys() -> list[str]:
    """Their dispatch keys."""
    return [key for key in _KEYS if has_own_kernel("empty.memory_format", key) or has_own_kernel("empty_strided", key)]


def has_plugin() -> bool:
    return hasattr(torch, device_type("PrivateUse1"))


def device_type(key: str) -> str:
    return torch._C._get_privateuse1_backend_name() if key == "PrivateUse1" else key.lower()
