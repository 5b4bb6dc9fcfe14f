"""Across hardware, lets the overrides of composite ops serve under `torch.func`.

Its transforms take these ops apart above autograd, where the overrides lie, in a way that follows the device or the
release. On a CPU, for example, dropout would round its scale to the input's dtype.
"""

from functools import partial
from typing import Any

from samebits.ops._core import registry
from samebits.ops._core.native import wants_native
from samebits.ops._core.registry import Override
from samebits.runtime import dispatch, level, mapping
from samebits.runtime.level import Level

# Each override is written in other ops, which the transforms know.
_OPS = (
    *("dropout", "dropout_", "linear", "binary_cross_entropy_with_logits"),
    *("batch_norm", "rms_norm", "softmax.int", "log_softmax.int"),
)


def install() -> None:
    for each in registry.overrides():
        if each.level is Level.HARDWARE and each.composite and each.schema in _OPS:
            dispatch.override(each.schema, mapping.FIRST_KEY, partial(_kernel, each))


def _kernel(override: Override, below: dispatch.Kernel) -> dispatch.Kernel:
    def applies(*args: Any) -> bool:
        # With stored statistics, `mapped.py` has a rule that keeps each slice's bits.
        if override.schema == "batch_norm" and not args[5]:
            return False
        return override.only_if is None or override.only_if(*args)

    def kernel(keys: Any, *args: Any) -> Any:
        if level.current < Level.HARDWARE or wants_native.is_set() or not applies(*args):
            return below(keys, *args)
        return below(keys, *args) if (served := override.serve(*args)) is None else served[0]

    return kernel
