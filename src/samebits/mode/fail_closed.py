"""Across batches, refuses each op that is neither overridden nor let through by the catalog.

Only refused ops get a kernel of ours, so the others cost nothing. Like overrides, these outlast the mode.
`portable` adds the refusals across hardware.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from samebits._patching import Patcher, ignore
from samebits.catalog import grouping
from samebits.mode.compat.huggingface import attention
from samebits.ops._core import registry
from samebits.ops._core.native import wants_native
from samebits.ops._core.refusing import in_model, refuse
from samebits.runtime import dispatch, level, operators, private
from samebits.runtime.dispatch import Kernel
from samebits.runtime.level import Level
from samebits.runtime.operators import AtenKernel
from samebits.runtime.plans.sizes import needs_python

_patch = Patcher("mode", "refuse other libraries' kernels across batches", if_missing=ignore)
_reviewed: set[str] = set()
_guards: dict[str, list[Callable[[Kernel], Kernel]]] = {}


def install(others: list[str]) -> None:
    """At each entry, before the level's overrides, with other libraries' ops. It does nothing below that level."""
    _install_once()
    _review(others)


@functools.cache
def _install_once() -> None:
    private.require("across='batches'", operators.NAMES)
    for device in grouping.DEVICES if torch.backends.cuda.is_built() else ("CPU",):
        for kernel in list(refused(device)):
            detail = "" if kernel.layout == "dense" else f"on {kernel.layout} tensors"
            name = f"aten.{grouping.stem(kernel.schema)}"
            refusing = functools.partial(_refusing, name, detail)
            dispatch.override(kernel.schema, kernel.key, refusing, planned_from=Level.BATCHES)
    for op in (op for group in grouping.all_groups() if group.above_autograd for op in group.ops):
        for schema, key in itertools.product(operators.overloads(op), ("AutogradCPU", "CPU")):
            dispatch.override(schema, key, functools.partial(_refusing, f"aten.{op}", ""))
    operators.watch(_patch, _review)
    attention.install()
    _patch.wrap("triton.runtime.jit", "JITFunction.run", _launch)
    _patch.wrap("triton.runtime.interpreter", "InterpretedFunction.run", _launch)


@functools.cache
def overridden() -> set[tuple[str, str]]:
    """Each overload and dispatch key at which an override answers for the level's promise."""
    return {
        (form, layout + device)
        for each in registry.overrides()
        if each.level is Level.BATCHES
        for form in {each.schema, *(dispatch.forms(each.schema) if each.all_forms and not each.composite else ())}
        for layout in each.layouts
        for device in each.devices
    }


def refused(device: str) -> Iterator[AtenKernel]:
    for kernel in operators.aten_kernels(device):
        group = grouping.group_of(kernel.schema, device, kernel.layout, kernel.composite)
        if group.verdict != "refused" or (kernel.schema, kernel.key) in overridden():
            continue
        if not (kernel.composite and operators.is_generated(kernel.schema)):
            yield kernel


def _refusing(name: str, detail: str, below: Kernel) -> Kernel:
    def kernel(keys: Any, *args: Any, **options: Any) -> Any:
        if level.current < Level.BATCHES or wants_native.is_set():
            return below(keys, *args, **options)
        if is_inexact((args, options)):
            refuse(name, detail)
            return below(keys, *args, **options)
        # Some ops make floats of integers.
        needs_python("a look at PyTorch's result")
        if is_inexact(result := below(keys, *args, **options)):
            refuse(name, detail)
        return result

    return kernel


def _refusing_rings(name: str, below: Kernel) -> Kernel:
    """Losses, metrics and gradients are summed outside the model, and two numbers have one sum in either order."""

    def kernel(keys: Any, *args: Any, **options: Any) -> Any:
        if level.current is Level.BATCHES and is_inexact(args) and operators.ranks_of(args) > 2 and in_model():
            refuse(grouping.stem(name).replace("::", "."), "in a model, without `samebits run --reductions exact`,")
        return below(keys, *args, **options)

    return kernel


def is_inexact(values: Any) -> bool:
    tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor) and not x.is_meta)
    return any(x.is_floating_point() or x.is_complex() or x.is_quantized for x in tensors)


def _review(names: list[str]) -> None:
    """Other libraries add and replace kernels at any time, so their ops are refused at a key that they don't use."""
    for name in names:
        if name in _reviewed or not operators.takes_tensors(name):
            continue
        _reviewed.add(name)
        if grouping.group_of(name, composite=True).verdict != "refused" or (name, "CPU") in overridden():
            continue
        refusing = functools.partial(_refusing, grouping.stem(name).replace("::", "."), "")
        guard(name, functools.partial(_refusing_rings, name) if name.startswith("c10d::") else refusing)


def guard(name: str, refusing: Callable[[Kernel], Kernel]) -> None:
    """Put a refusal before every kernel of another library's op, outside any that it has."""
    if name not in _guards:
        _guards[name] = []
        dispatch.override(name, operators.BEFORE_DEVICE, functools.partial(_before_device, name))
    _guards[name].append(refusing)
    # C++ that is registered with no key counts as made of other ops, whatever it does, and runs at autograd's.
    if _claims_to_be_composite(name) and not operators.is_defined_in_python(name):
        for device in grouping.DEVICES:
            dispatch.override(name, f"Autograd{device}", refusing)


def _claims_to_be_composite(name: str) -> bool:
    return dispatch.has_own_kernel(name, "CompositeImplicitAutograd")


def _before_device(name: str, _: Kernel) -> Kernel:
    onward: Kernel = functools.partial(operators.pass_to_device, name)

    def kernel(*args: Any, **options: Any) -> Any:
        if level.current < Level.BATCHES:
            return onward(*args, **options)
        # Inference mode brings these here, and their own ops are seen.
        seen_through = _claims_to_be_composite(name) and operators.is_defined_in_python(name)
        checked = onward
        for refusing in () if seen_through else _guards[name]:
            checked = refusing(checked)
        return checked(*args, **options)

    return kernel


def _launch(original: Callable[..., Any], kernel: Any, /, *args: Any, **options: Any) -> Any:
    if level.current >= Level.BATCHES and not options.get("warmup") and not wants_native.is_set():
        module = str(kernel.fn.__module__)
        # A tensor descriptor holds its tensor.
        operands = [getattr(x, "base", x) for x in tree_leaves((args, options))]
        # PyTorch's own serve ops that have a verdict already.
        # Across hardware, a kernel on integers may still compute with floats or add them up by timing.
        suspect = level.current is Level.HARDWARE or is_inexact(operands)
        if suspect and module.partition(".")[0] not in ("samebits", "torch"):
            refuse(f"The Triton kernel {module}.{kernel.fn.__name__}")
    return original(kernel, *args, **options)
