"""What PyTorch's math libraries are and how precisely they multiply float32, read without starting CUDA."""

from typing import Any

import torch

# Parents come before their children, since setting a parent overwrites them.
_PRECISION_KEYS = [
    "generic.all",
    *(f"{backend}.{op}" for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
]


def cudnn_version() -> int | None:
    """As `torch.backends.cudnn.version()`, which starts CUDA to check the GPUs."""
    cudnn = getattr(torch._C, "_cudnn", None)
    return None if cudnn is None else int(cudnn.getVersionInt())


def physical_gpu_index() -> int | None:
    """The driver's number for the first visible GPU."""
    try:
        return int(torch.cuda._get_nvml_device_index(0))
    except (RuntimeError, AttributeError):
        return None


def tf32_settings() -> dict[str, Any]:
    """Both of PyTorch's sets of TF32 switches. An old one is None where it raises because the sets were mixed."""
    settings: dict[str, Any] = {}
    old = {
        "float32_matmul_precision": torch.get_float32_matmul_precision,
        "cudnn_allow_tf32": torch._C._get_cudnn_allow_tf32,
    }
    for name, getter in old.items():
        try:
            settings[name] = getter()
        except RuntimeError:
            settings[name] = None
    return settings | {key: torch._C._get_fp32_precision_getter(*key.split(".")) for key in _PRECISION_KEYS}


def set_tf32_settings(settings: dict[str, Any]) -> None:
    """Apply what `tf32_settings` returned: the old switches first, or their getters raise afterwards."""
    if settings == tf32_settings():
        return
    if settings.get("float32_matmul_precision") is not None:
        torch.set_float32_matmul_precision(settings["float32_matmul_precision"])
    if settings.get("cudnn_allow_tf32") is not None:
        torch._C._set_cudnn_allow_tf32(settings["cudnn_allow_tf32"])
    for key in _PRECISION_KEYS:
        if key in settings:
            backend, op = key.split(".")
            torch._C._set_fp32_precision_setter(backend, op, settings[key])
