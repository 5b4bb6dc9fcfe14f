"""Gives the plain, foreach and fused forms of each optimizer one formula.

Adam, AdamW and SGD end in their fused ops, which `ops/optim` overrides. The others take PyTorch's plain form.
"""

import itertools
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from samebits._patching import Function, Patcher
from samebits.mode.optimizers.host_math import with_exact_powers
from samebits.ops._core.native import native
from samebits.ops.optim import scaling
from samebits.runtime import inspection, level
from samebits.runtime.flags import uncompiled
from samebits.runtime.level import Level

Tensors = list[Tensor]

_PLAIN, _FOREACH, _FUSED = "_single_tensor_", "_multi_tensor_", "_fused_"
_FORMS = {
    **dict.fromkeys(("adam", "sgd", "adagrad"), (_PLAIN, _FOREACH, _FUSED)),
    **dict.fromkeys(("adadelta", "adamax", "asgd", "nadam", "radam", "rmsprop", "rprop"), (_PLAIN, _FOREACH)),
    "_adafactor": (_PLAIN, _FOREACH),
}
NAMES = {
    **{f"torch.optim.{name}": " ".join(form + name.strip("_") for form in forms) for name, forms in _FORMS.items()},
    "torch.optim._muon": "_zeropower_via_newtonschulz",
}

_patch = Patcher("mode", "take one form of each optimizer, on every device")


def install() -> None:
    for name, forms in _FORMS.items():
        module, stem = sys.modules[f"torch.optim.{name}"], name.strip("_")
        step = partial({"adam": _adam, "sgd": _sgd}.get(name, _plainly), getattr(module, _PLAIN + stem))
        for form in forms:
            _patch.replace(module, form + stem, partial(_choosing, step))
    _patch.wrap("torch.optim._muon", "_zeropower_via_newtonschulz", _orthogonalize)
    for chooser in ("torch.optim.optimizer", "torch.optim.swa_utils"):
        _patch.wrap(chooser, "_get_foreach_kernels_supported_devices", _no_devices)
    _patch.wrap("torch.nn.utils.clip_grad", "_group_tensors_by_device_and_dtype", _group_in_order)


def _choosing(step: Function, original: Function) -> Function:
    # Traced, PyTorch's forms take other formulas.
    hidden = uncompiled(step)

    def form(*args: Any, **options: Any) -> Any:
        return (hidden if level.current is Level.HARDWARE else original)(*args, **options)

    form.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    return form


def _plainly(plain: Function, weights: Tensors, gradients: Tensors, *args: Any, **options: Any) -> None:
    if "grad_scale" in options:
        if options["found_inf"] is not None and options["found_inf"]:
            return
        if options["grad_scale"] is not None:
            scaling.unscale(gradients, options["grad_scale"])
        options |= {"grad_scale": None, "found_inf": None}
    # Its formulas are others, and a CPU is not allowed them.
    if "capturable" in options:
        options["capturable"] = False
    with_exact_powers(plain)(weights, gradients, *args, **options)


def _adam(plain: Function, weights: Tensors, gradients: Tensors, *states: Tensors, **options: Any) -> None:
    columns = None if options["differentiable"] else _local(weights, gradients, *states[:3])
    if columns is None:
        return _plainly(plain, weights, gradients, *states, **options)
    if not weights:
        return None
    steps, found_inf = states[3], options["found_inf"]
    native(torch._foreach_add_, steps, 1)
    fused: Function = torch._fused_adamw_ if options["decoupled_weight_decay"] else torch._fused_adam_
    fused(*columns, steps, **_named(options, ("beta1", "beta2", "weight_decay", "eps"), ("amsgrad", "maximize")))
    if found_inf is not None:
        skipped = (found_inf != 0).float().view(())
        native(torch._foreach_sub_, steps, [skipped.to(step.device) for step in steps])
    return None


def _sgd(plain: Function, weights: Tensors, gradients: Tensors, velocities: list[Any], **options: Any) -> None:
    moves = bool(options["momentum"] != 0)
    learned = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in options.values())
    if learned or _local(weights, gradients, [x for x in velocities if x is not None]) is None:
        return _plainly(plain, weights, gradients, velocities, **options)
    fresh = [moves and velocities[at] is None for at in range(len(weights))]
    # A step that is skipped must leave no velocity behind.
    if any(fresh) and options["found_inf"] is not None and options["found_inf"]:
        return None
    for first in sorted(set(fresh)):
        places = [at for at in range(len(weights)) if fresh[at] == first]
        for at in places if first else ():
            velocities[at] = torch.zeros_like(weights[at])
        columns: Any = _local(*([each[at] for at in places] for each in (weights, gradients, *[velocities] * moves)))
        named = _named(options, ("weight_decay", "momentum", "dampening"), ("nesterov", "maximize"))
        torch._fused_sgd_(columns[0], columns[1], columns[2] if moves else [], is_first_step=first, **named)
    return None


def _named(options: dict[str, Any], numbers: tuple[str, ...], switches: tuple[str, ...]) -> dict[str, Any]:
    """A fused op's keyword arguments. Of the hyperparameters, only `lr` may be a tensor there."""
    named: dict[str, Any] = {name: options[name] for name in ("lr", "grad_scale", "found_inf")}
    return named | {name: float(options[name]) for name in numbers} | {name: bool(options[name]) for name in switches}


def _local(weights: Tensors, *others: Tensors) -> list[Tensors] | None:
    """The dense tensors that hold this rank's values. None if the step needs autograd, or other kinds of tensor."""
    columns = [weights, *others]
    if torch.is_grad_enabled() and any(x.requires_grad for column in columns for x in column):
        return None
    if any(x.layout != torch.strided or x.is_meta for column in others for x in column):
        return None
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    if any(isinstance(x, sharded) for x in weights):
        columns = [[x.to_local() if isinstance(x, sharded) else x for x in column] for column in _placed(*columns)]
    return None if any(map(inspection.is_wrapper, columns[0])) else columns


def _placed(weights: list[Any], gradients: list[Any], *states: Tensors) -> list[list[Any]]:
    """A DTensor's gradient may still be a partial sum."""
    pairs = zip(weights, gradients, strict=True)
    placed = [x.redistribute(placements=w.placements) if hasattr(w, "placements") else x for w, x in pairs]
    return [weights, placed, *states]


def _orthogonalize(original: Function, update: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Before torch 2.16, Muon divides a bfloat16 momentum by its norm in place."""
    return original(update.clone() if level.current is Level.HARDWARE else update, *args, **kwargs)


def _no_devices(original: Callable[[], list[str]]) -> list[str]:
    """AveragedModel and other libraries' optimizers have another formula for those with foreach kernels."""
    return [] if level.current is Level.HARDWARE else original()


def _group_in_order(original: Function, lists: list[Tensors], /, *args: Any, **kwargs: Any) -> Any:
    """The total norm adds in the order of the groups, which would follow a hash of their devices."""
    if level.current < Level.HARDWARE or not lists[0]:
        return original(lists, *args, **kwargs)
    runs = itertools.groupby(lists[0], lambda x: (x.device, x.dtype))
    groups: list[Any] = [(place, ([[*run]], [])) for place, run in runs]
    return SimpleNamespace(items=lambda: groups)
