"""Puts our replacements where transformers looks a function up at each call, so existing models get them too.

Like the ATen overrides, hooks stay for the life of the process and pass every call on outside the mode.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits._patching import Function, Patcher
from samebits.mode import findings
from samebits.mode.compat.huggingface import replacements
from samebits.ops._core import backend
from samebits.runtime import level, libraries, transforms

# Of a call's keyword arguments.
Condition = Callable[[dict[str, Any]], bool]

# Functions that transformers sets apart for kernel packages to replace.
_REPLACEABLE: dict[str, dict[str, Function]] = {
    "qwen3_next": {
        "causal_conv1d_fn": replacements.convolution,
        "torch_chunk_gated_delta_rule": replacements.delta_rule,
    },
    "mamba2": {
        "causal_conv1d_fn": replacements.convolution,
        "mamba2_chunk_scan": replacements.scan,
        "mamba2_split_conv1d_scan_combined": replacements.whole_mixer,
    },
}


# What the functions that we replace call in their turn. A user who has replaced one of these wants it to run.
_HELPERS = ("fixed_cross_entropy", "grouped_mm_experts_forward", "_grouped_linear", "_grouped_mm", "l2norm")
_CROSS_ENTROPY_TAKES = ["source", "target", "num_items_in_batch", "ignore_index", "kwargs"]
# Before this release, whether packed sequences are kept apart depends on the packages that are installed.
_PACKING_SINCE = (5, 20)
_patch = Patcher("mode", "run transformers' losses, experts and scans on our kernels")


@functools.cache
def install() -> None:
    """Once for the life of the process, now or as each part of transformers is imported."""
    _patch.when_imported("transformers.modeling_utils", _hook_loss)
    _patch.when_imported("transformers.integrations.moe", _hook_experts)
    for model, functions in _REPLACEABLE.items():
        _patch.when_imported(
            f"transformers.models.{model}.modeling_{model}", functools.partial(_hook_functions, functions)
        )


def _hook_loss(module: Any) -> None:
    """Not through `LOSS_MAPPING`: `Trainer` counts the tokens of a batch by which function it finds there."""
    model: Any = getattr(module, "PreTrainedModel", None)
    losses = sys.modules.get("transformers.loss.loss_utils")
    chosen, stock = getattr(model, "loss_function", None), getattr(losses, "ForCausalLMLoss", None)
    if not (isinstance(chosen, property) and chosen.fget and stock and is_stock(stock)):
        return _patch.no_place("transformers.PreTrainedModel.loss_function")
    choose, losses_intact, torch_intact = chosen.fget, _intact(losses), _intact(F, ("cross_entropy",))
    inner = getattr(losses, "fixed_cross_entropy", stock)
    # It gets the keywords that are left over, so a new one would not show in the loss's own parameters.
    known = not is_stock(inner) or list(inspect.signature(inner).parameters) == _CROSS_ENTROPY_TAKES
    hook = _hooked(stock, replacements.causal_loss, lambda _: losses_intact() and torch_intact(), known=known)

    def loss_function(self: Any) -> Any:
        found = choose(self)
        return hook if level.current and found is stock else found

    _patch.set(model, "loss_function", chosen.getter(loss_function))


def _hook_experts(module: Any) -> None:
    """Only the default implementation: any other is the user's choice, and repeats through the ATen overrides."""
    interface: Any = getattr(module, "ALL_EXPERTS_FUNCTIONS", {})
    default = "auto" if "auto" in interface else "grouped_mm"
    # The decorator's flags list every way in which experts can differ from the plain kind, in this release.
    options = getattr(getattr(module, "use_experts_implementation", None), "__kwdefaults__", None) or {}
    flags = {name: False for name, value in options.items() if isinstance(value, bool)}
    if "has_gate" in flags and hasattr(interface, "register") and is_stock(interface.get(default)):
        ours, intact = replacements.experts_with(flags | {"has_gate": True, "is_concatenated": True}), _intact(module)
        interface.register(default, _hooked(interface[default], ours, lambda _: intact()))
    _keep_experts_one_way(module, interface)


def _keep_experts_one_way(module: Any, interface: Any) -> None:
    """For few tokens on a GPU, transformers turns from grouped products to `bmm`, whose bits differ there."""

    def applies(tokens: Tensor) -> bool:
        on_this_device = tokens.is_cuda or level.all_on_cpu or level.current is level.Level.HARDWARE
        return level.current >= level.Level.BATCHES and on_this_device

    def best(original: Function, experts: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return "grouped_mm" if applies(hidden_states) else original(experts, hidden_states, *args, **kwargs)

    if hasattr(module, "get_best_experts_implementation"):
        _patch.wrap(module, "get_best_experts_implementation", best)
    elif "grouped_mm" in interface and is_stock(batched := interface.get("batched_mm")):
        # In earlier releases, `generate` switches the model over while it decodes.
        @functools.wraps(batched)
        def either(experts: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            chosen = interface["grouped_mm"] if applies(hidden_states) else batched
            return chosen(experts, hidden_states, *args, **kwargs)

        interface.register("batched_mm", either)


def _hook_functions(functions: dict[str, Function], module: Any) -> None:
    applies = computes_as_we_do(module)
    for name, ours in functions.items():
        theirs: Any = getattr(module, name, None)
        if isinstance(theirs, torch.nn.Module):
            # The `kernels` package makes a module of each, and finds it by this name when a model is unpickled.
            _patch.set(module, f"{name}.forward", _hooked(theirs.forward, ours, applies, name))
        elif is_stock(theirs):
            _patch.set(module, name, _hooked(theirs, ours, applies))


def computes_as_we_do(module: Any) -> Condition:
    """Whether a call with these keywords has one meaning, whichever kernel packages are installed."""
    release = libraries.numbers(getattr(sys.modules.get("transformers"), "__version__", "")) or ()
    packs, intact = release >= _PACKING_SINCE, _intact(module)
    # mamba-ssm's fused layer takes the norm of each group. In some releases the unfused one takes that of all.
    norms = [kind for name, kind in vars(module).items() if name.endswith("RMSNormGated")]
    by_group = all("group_size" in inspect.signature(kind).parameters for kind in norms)

    def applies(keywords: dict[str, Any]) -> bool:
        packed = keywords.get("seq_idx") is not None or keywords.get("cu_seqlens") is not None
        return (packs or not packed) and (by_group or keywords.get("ngroups", 1) == 1) and intact()

    return applies


def is_stock(function: object, package: str = "transformers") -> bool:
    """By its globals, since `functools.wraps` gives a user's wrapper the `__module__` of what it wraps."""
    return inspect.isfunction(function) and str(function.__globals__.get("__name__")).startswith(f"{package}.")


def _intact(module: Any, names: tuple[str, ...] = _HELPERS) -> Callable[[], bool]:
    """Says whether those of these functions that the module has are still its own."""
    found = [(name, getattr(module, name)) for name in names if hasattr(module, name)]
    stock = all(is_stock(function, module.__name__.partition(".")[0]) for _, function in found)
    return lambda: stock and all(getattr(module, name) is function for name, function in found)


def _hooked(
    theirs: Function, ours: Function, applies: Condition, name: str | None = None, known: bool = True
) -> Function:
    known = known and takes_what_it_takes(ours, theirs)
    complaint = (
        f"samebits doesn't know the arguments of {name or theirs.__name__} in this release of transformers, which "
        "therefore runs its own code. That may be slower. Update samebits."
    )

    @functools.wraps(theirs)
    def hook(*args: Any, **kwargs: Any) -> Any:
        if level.current and _are_ours(ours, *args, *kwargs.values()) and applies(kwargs):
            if known:
                result = ours(*args, **kwargs)
                if result is not NotImplemented:
                    return result
            elif not torch.compiler.is_compiling():
                findings.warn_once(complaint)
        return theirs(*args, **kwargs)

    return hook


def takes_what_it_takes(ours: Function, theirs: Function) -> bool:
    """With the same names, order and defaults. A parameter that we have never seen may change the mathematics."""
    mine, its = (
        [
            (each.name, each.default)
            for each in inspect.signature(f).parameters.values()
            if each.kind != each.VAR_KEYWORD
        ]
        for f in (ours, theirs)
    )
    if ours is replacements.whole_mixer:
        return its[:1] == mine[:1]  # It computes nothing.
    return mine[: len(its)] == its and all(default is not inspect.Parameter.empty for _, default in mine[len(its) :])


def _are_ours(ours: Function, *arguments: object) -> bool:
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    if level.current is level.Level.HARDWARE:
        # Every device must take one way, and only the loss has kernels for this level.
        return ours is replacements.causal_loss and replacements.are_plain(*tensors) and not transforms.transformed()
    if not tensors or not (tensors[0].is_cuda or level.all_on_cpu):
        return False
    # Without our kernels, the model's own code is quicker than our references, and repeats too.
    if not torch.compiler.is_compiling() and backend.lacks_kernels(tensors[0]):
        return False
    return replacements.are_plain(*tensors) and not transforms.transformed()
