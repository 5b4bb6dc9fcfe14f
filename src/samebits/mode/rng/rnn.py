"""Makes the dropout between the layers of a cuDNN RNN depend on the GPU's generator alone.

cuDNN draws it from a state of its own. PyTorch seeds that state from the generator at the first call after the
generator was seeded or restored, and never saves it. So a resumed run, or an activation checkpoint's second pass, draws
other masks than the first. Under the mode every call seeds it.
"""

import functools
from typing import Any

from samebits.runtime import dispatch, generators, level


@functools.cache
def install() -> None:
    """Once for the life of the process. It does nothing until the mode is entered."""
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        # Where `dropout` and `train` stand among the arguments of a padded call, and of a packed one.
        for form, at in (("input", 5), ("data", 6)):
            # The second key serves inference mode. It would change what the first falls back to, so it comes later.
            for key in ("AutogradCUDA", "CUDA"):
                dispatch.override(f"{name}.{form}", key, functools.partial(reseeding, at))


def reseeding(at: int, original: dispatch.Kernel) -> dispatch.Kernel:
    def kernel(keys: Any, *args: Any) -> Any:
        if level.current and args[at] and args[at + 1]:
            generators.expire_rnn_dropout(args[0].device)
        return original(keys, *args)

    return kernel
