"""What attention needs beyond its overrides: the choice of backend, and guards under `warn_only`.

PyTorch reads that flag in three places: flash and memory-efficient backward take their atomic paths under it, and the
choice of backend admits cuDNN's own backward, which always varies. Each of these calls runs with the flag cleared.
The strict mode needs the guards too, since the code under it may set `warn_only`.
"""

from typing import Any

from samebits.ops._core.registry import guards
from samebits.ops.attention import choice as attention_choice
from samebits.ops.attention import ops as attention
from samebits.runtime import flags, level
from samebits.runtime.dispatch import Kernel


# The second key serves inference mode. It would change what the first falls back to, so it comes later.
@guards("scaled_dot_product_attention", ("AutogradCUDA", "CUDA"), planned=True)
def choosing(original: Kernel) -> Kernel:
    otherwise = strict(original)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        out = attention_choice.attend(*args, **kwargs) if level.current and args[0].dtype in attention.HALVES else None
        return otherwise(keys, *args, **kwargs) if out is None else out

    return kernel


# Nested and variable-length inputs reach the inner op of each pair directly.
@guards("_scaled_dot_product_flash_attention_backward")
@guards("_flash_attention_backward")
@guards("_scaled_dot_product_efficient_attention_backward")
@guards("_efficient_attention_backward")
def strict(original: Kernel) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if not (level.current and flags.warn_only()):
            return original(*args, **kwargs)
        with flags.strictly():
            return original(*args, **kwargs)

    return kernel


@guards("_cudnn_attention_backward")
def refused(original: Kernel) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if level.current:
            raise attention.refusal()
        return original(*args, **kwargs)

    return kernel
