"""Lets torchvision's ops reach our backward kernels. Its Python code stands in the way under PyTorch's flag.

`roi_align` swaps in a compiled rewrite for GPU tensors, which changes the forward pass's bits and takes far more time
and memory. Newer releases also refuse each backward pass before they call its op. Both go on outside the mode.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from samebits._patching import Patcher, ignore
from samebits.runtime import level, refusals
from samebits.runtime.level import Level

_BOXES = "torchvision.ops.boxes"
_REFUSALS = (
    "roi_align_backward_kernel",
    "roi_pool_backward_kernel",
    "ps_roi_align_backward_kernel",
    "ps_roi_pool_backward_kernel",
    "compute_grad_input",  # deform_conv2d
)
_patch = Patcher("mode", "keep torchvision's own roi_align, whose backward we override")


@functools.cache
def install() -> None:
    """Once for the life of the process, now or when torchvision is imported."""
    if torch.backends.cuda.is_built():
        _patch.when_imported("torchvision", _adapt)


@functools.cache
def suppress_by_class() -> None:
    """Across hardware. Up to a size that depends on the device, `batched_nms` shifts boxes, which rounds them."""
    patch = Patcher("mode", "suppress one class's boxes at a time on every device", ignore)
    patch.replace(_BOXES, "_batched_nms_coordinate_trick", _by_class)


def _by_class(original: Callable[..., Any]) -> Callable[..., Any]:
    def suppress(*args: Any) -> Any:
        return (sys.modules[_BOXES]._batched_nms_vanilla if level.current is Level.HARDWARE else original)(*args)

    suppress.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    return suppress


def _adapt(torchvision: Any) -> None:
    # The function of that name hides the module.
    module: Any = sys.modules.get("torchvision.ops.roi_align")
    if hasattr(module, "is_compile_supported") and module._has_ops():
        _patch.replace(module, "is_compile_supported", _keeping_native_roi_align)
    refusals.waive(_REFUSALS)


def _keeping_native_roi_align(supported: Callable[[str], Any]) -> Callable[[str], Any]:
    """`roi_align` asks this last before it reroutes, so the answer holds for every name that it was imported under."""

    def is_compile_supported(device_type: str) -> Any:
        return False if level.current and device_type == "cuda" else supported(device_type)

    return is_compile_supported
