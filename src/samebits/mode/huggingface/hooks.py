"""Puts our stand-ins where transformers looks a function up at each call, so models that exist already get them too.

Like the ATen overrides, hooks stay for the life of the process and pass every call on while the switch is off.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits.mode import findings
from samebits.mode.huggingface import stand_ins
from samebits.mode.launch.imports import after_import
from samebits.runtime import switch, transforms

Function = Callable[..., Any]

# Functions that transformers sets apart for kernel packages to replace.
_REPLACEABLE: dict[str, dict[str, Function]] = {
    "qwen3_next": {
        "causal_conv1d_fn": stand_ins.convolution,
        "torch_chunk_gated_delta_rule": stand_ins.delta_rule,
    },
    "mamba2": {
        "causal_conv1d_fn": stand_ins.convolution,
        "mamba2_chunk_scan": stand_ins.scan,
        "mamba2_split_conv1d_scan_combined": stand_ins.whole_mixer,
    },
}


@functools.cache
def install() -> None:
    """Once for the life of the process, now or as each part of transformers is imported."""
    after_import("transformers.loss.loss_utils", _hook_loss)
    after_import("transformers.integrations.moe", _hook_experts)
    for model, functions in _REPLACEABLE.items():
        after_import(f"transformers.models.{model}.modeling_{model}", functools.partial(_hook_functions, functions))


def _hook_loss(module: Any) -> None:
    losses = getattr(module, "LOSS_MAPPING", {})
    if _is_stock(losses.get("ForCausalLM")):
        losses["ForCausalLM"] = _hooked(losses["ForCausalLM"], stand_ins.causal_loss)


def _hook_experts(module: Any) -> None:
    """Only the default implementation: any other is the user's choice, and repeats through the ATen overrides."""
    interface: Any = getattr(module, "ALL_EXPERTS_FUNCTIONS", {})
    default = "auto" if "auto" in interface else "grouped_mm"
    # The decorator's flags list every way in which experts can differ from the plain kind, in this release.
    options = getattr(getattr(module, "use_experts_implementation", None), "__kwdefaults__", None) or {}
    flags = {name: False for name, value in options.items() if isinstance(value, bool)}
    if "has_gate" in flags and hasattr(interface, "register") and _is_stock(interface.get(default)):
        ours = stand_ins.experts_with(flags | {"has_gate": True, "is_concatenated": True})
        interface.register(default, _hooked(interface[default], ours))


def _hook_functions(functions: dict[str, Function], module: Any) -> None:
    for name, ours in functions.items():
        theirs: Any = getattr(module, name, None)
        if isinstance(theirs, torch.nn.Module):
            # The `kernels` package makes a module of each, and finds it by this name when a model is unpickled.
            vars(theirs)["forward"] = _hooked(theirs.forward, ours, name)
        elif _is_stock(theirs):
            setattr(module, name, _hooked(theirs, ours))


def _is_stock(function: object) -> bool:
    return inspect.isfunction(function) and str(function.__module__).startswith("transformers.")


def _hooked(theirs: Function, ours: Function, name: str | None = None) -> Function:
    known = _takes_what_it_takes(ours, theirs)
    complaint = (
        f"samebits doesn't know the arguments of {name or theirs.__name__} in this release of transformers, which "
        "therefore runs its own code. That may be slower. Update samebits."
    )

    @functools.wraps(theirs)
    def hook(*args: Any, **kwargs: Any) -> Any:
        if switch.on and _are_ours(*args, *kwargs.values()):
            if known:
                result = ours(*args, **kwargs)
                if result is not NotImplemented:
                    return result
            elif not torch.compiler.is_compiling():
                findings.warn_once(complaint)
        return theirs(*args, **kwargs)

    return hook


def _takes_what_it_takes(ours: Function, theirs: Function) -> bool:
    """With the same names, order and defaults. A parameter that we have never seen may change the mathematics."""
    mine, its = (
        [
            (each.name, each.default)
            for each in inspect.signature(f).parameters.values()
            if each.kind != each.VAR_KEYWORD
        ]
        for f in (ours, theirs)
    )
    if ours is stand_ins.whole_mixer:
        return its[:1] == mine[:1]  # It computes nothing.
    return mine[: len(its)] == its and all(default is not inspect.Parameter.empty for _, default in mine[len(its) :])


def _are_ours(*arguments: object) -> bool:
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    if not tensors or not (tensors[0].is_cuda or switch.all_on_cpu):
        return False
    return stand_ins.are_plain(*tensors) and not transforms.transformed()
