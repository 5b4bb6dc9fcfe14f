"""Lets torchvision's ops reach our backward kernels. Its Python code stands in the way under PyTorch's flag.

`roi_align` swaps in a compiled rewrite for GPU tensors, which changes the forward pass's bits and takes far more time
and memory. Newer releases also refuse each backward pass before they call its op. Both go on outside the mode.
"""

import functools
import sys
from typing import Any

import torch

from samebits._patching.imports import after_import
from samebits.runtime import level, refusals

_REFUSALS = (
    "roi_align_backward_kernel",
    "roi_pool_backward_kernel",
    "ps_roi_align_backward_kernel",
    "ps_roi_pool_backward_kernel",
    "compute_grad_input",  # deform_conv2d
)


@functools.cache
def install() -> None:
    """Once for the life of the process, now or when torchvision is imported."""
    if torch.backends.cuda.is_built():
        after_import("torchvision", _adapt)


def _adapt(torchvision: Any) -> None:
    # The function of that name hides the module.
    module: Any = sys.modules.get("torchvision.ops.roi_align")
    if hasattr(module, "is_compile_supported") and module._has_ops():
        _keep_native_roi_align(module)
    refusals.waive(_REFUSALS)


def _keep_native_roi_align(module: Any) -> None:
    """`roi_align` asks this last before it reroutes, so the answer holds for every name that it was imported under."""
    supported = module.is_compile_supported

    def is_compile_supported(device_type: str) -> Any:
        return False if level.current and device_type == "cuda" else supported(device_type)

    module.is_compile_supported = is_compile_supported
