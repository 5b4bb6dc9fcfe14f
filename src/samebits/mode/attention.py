"""Keeps CUDA attention repeatable under `warn_only`.

PyTorch reads that flag in three places: flash and memory-efficient backward take their atomic paths under it, and the
choice of backend admits cuDNN, whose backward always varies. Each of these calls runs with the flag cleared.
"""

import functools
from collections.abc import Callable
from typing import Any

from samebits.errors import UnsupportedError
from samebits.runtime import dispatch, flags, switch

Kernel = Callable[..., Any]


@functools.cache
def guard_backward() -> None:
    """Needed in the strict mode too, since the code under it may set PyTorch's warn_only by itself."""
    # Nested and variable-length inputs reach the inner op of each pair directly.
    for name in ("flash", "efficient"):
        dispatch.override(f"_scaled_dot_product_{name}_attention_backward", "CUDA", strict)
        dispatch.override(f"_{name}_attention_backward", "CUDA", strict)
    dispatch.override("_scaled_dot_product_cudnn_attention_backward", "CUDA", refused)
    dispatch.override("_cudnn_attention_backward", "CUDA", refused)


@functools.cache
def guard_choice() -> None:
    """The mode switches cuDNN attention off, but `sdpa_kernel([...])` can switch it back on."""
    dispatch.override("scaled_dot_product_attention", "AutogradCUDA", strict)


def strict(original: Kernel) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if not (switch.on and flags.warn_only()):
            return original(*args, **kwargs)
        with flags.strictly():
            return original(*args, **kwargs)

    return kernel


def refused(original: Kernel) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if switch.on:
            raise UnsupportedError(
                "The backward pass of cuDNN attention varies from run to run. Run the forward pass under the mode too, "
                "and leave SDPBackend.CUDNN_ATTENTION out of sdpa_kernel(), so that PyTorch picks another backend."
            )
        return original(*args, **kwargs)

    return kernel
