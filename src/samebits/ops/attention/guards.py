"""What attention needs beyond its rows in the override table: the choice of backend, and guards under `warn_only`.

PyTorch reads that flag in three places: flash and memory-efficient backward take their atomic paths under it, and the
choice of backend admits cuDNN's own backward, which always varies. Each of these calls runs with the flag cleared.
"""

import functools
from collections.abc import Callable
from typing import Any

from samebits.ops.attention import choice as attention_choice
from samebits.ops.attention import ops as attention
from samebits.runtime import dispatch, flags, level

Kernel = Callable[..., Any]


@functools.cache
def install() -> None:
    """After the table. The strict mode needs the guards too, since the code under it may set PyTorch's warn_only."""
    # Nested and variable-length inputs reach the inner op of each pair directly.
    for name in ("flash", "efficient"):
        dispatch.override(f"_scaled_dot_product_{name}_attention_backward", "CUDA", strict)
        dispatch.override(f"_{name}_attention_backward", "CUDA", strict)
    dispatch.override("_cudnn_attention_backward", "CUDA", refused)
    # The second key serves inference mode. It would change what the first falls back to, so it comes later.
    for key in ("AutogradCUDA", "CUDA"):
        dispatch.override("scaled_dot_product_attention", key, choosing)


def choosing(original: Kernel) -> Kernel:
    otherwise = strict(original)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        out = attention_choice.attend(*args, **kwargs) if level.current and args[0].dtype in attention.HALVES else None
        return otherwise(keys, *args, **kwargs) if out is None else out

    return kernel


def strict(original: Kernel) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if not (level.current and flags.warn_only()):
            return original(*args, **kwargs)
        with flags.strictly():
            return original(*args, **kwargs)

    return kernel


def refused(original: Kernel) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if level.current:
            raise attention.refusal()
        return original(*args, **kwargs)

    return kernel
