"""Steers the calls that would never reach an ATen kernel: compiled scans, and the detours of `torch.nn.functional`.

Under PyTorch's flag, for GPU tensors, that module swaps linear resizing, replicate padding and 3-D max pooling for slow
decompositions, which may change the forward's bits. It fetches those through its own `importlib`, which it uses for
nothing else, so a stand-in there reaches every caller, however the function was imported.
"""

import functools
import importlib
from typing import Any

import torch

from samebits.mode.launch.imports import after_import
from samebits.runtime import inductor, switch
from samebits.runtime.decompositions import MODULE, NativeOps


class _Importer:
    def import_module(self, name: str, package: str | None = None) -> Any:
        return NativeOps() if name == MODULE and switch.on else importlib.import_module(name, package)

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib, name)


@functools.cache
def install() -> None:
    """Once for the life of the process. It does nothing until `switch.on` is set."""
    after_import("torch._inductor.ir", inductor.avoid_split_scans)
    after_import("torch._inductor.codecache", inductor.separate_caches)
    namespace = vars(torch.nn.functional)
    if namespace.get("importlib") is importlib:
        namespace["importlib"] = _Importer()
