"""Refuses transformers' flash attention across batches. Its kernels are other packages', which we can't always see.

The other implementations, paged ones too, come down to `scaled_dot_product_attention` or to products and a softmax.
"""

from typing import Any

from samebits._patching import Function, Patcher, ignore
from samebits.ops._core.refusing import refuse
from samebits.runtime import level
from samebits.runtime.level import Level

_patch = Patcher("mode", "refuse transformers' flash attention across batches", if_missing=ignore)
_REMEDY = "Load the model with attn_implementation='sdpa', or call model.set_attn_implementation('sdpa')."


def install() -> None:
    _patch.wrap("transformers.modeling_utils", "AttentionInterface.get_interface", _look_up)
    _patch.when_imported("transformers.modeling_flash_attention_utils", _guard_direct_calls)


def _look_up(original: Function, interface: Any, /, attn_implementation: str | None, *args: Any, **kwargs: Any) -> Any:
    """Models ask for their function in every forward pass."""
    if level.current >= Level.BATCHES and "flash" in (attn_implementation or ""):
        refuse(f"transformers' {attn_implementation}", remedy=_REMEDY)
    return original(interface, attn_implementation, *args, **kwargs)


def _guard_direct_calls(module: Any) -> None:
    _patch.wrap(module, "_flash_attention_forward", _call)
    _patch.rebind(module, ["_flash_attention_forward"])


def _call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if level.current >= Level.BATCHES:
        refuse("transformers' flash attention", remedy=_REMEDY)
    return original(*args, **kwargs)
