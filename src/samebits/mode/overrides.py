"""Registers the declared overrides with PyTorch's dispatcher, and passes each call to ours or to the kernel below."""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits._patching.imports import after_import
from samebits.errors import UnsupportedError
from samebits.mode import alerts, autocast, fail_closed, findings, nvml, optimizers, portable
from samebits.mode.compat import huggingface, reroutes, vision
from samebits.mode.compat.huggingface import recurrences
from samebits.ops._core import backend, registry
from samebits.ops._core.forms import forms_of
from samebits.ops._core.native import wants_native
from samebits.ops._core.registry import DENSE, Override, Serve
from samebits.ops.sparse.product import one_is_sparse
from samebits.runtime import casting, dispatch, level, operators, usage
from samebits.runtime.level import Level
from samebits.runtime.plans import launcher
from samebits.runtime.plans.sizes import needs_python

_lock = threading.Lock()
_installed: set[tuple[Level, str]] = set()
# Each overload and dispatch key that has an override across hardware.
_portable: set[tuple[str, str]] = set()


def install(entered: Level) -> None:
    """Register the overrides up to this level, once for the life of the process. Each wraps those of lower levels."""
    with _lock:
        reroutes.install()
        vision.install()
        huggingface.install()
        if entered >= Level.BATCHES:
            others = operators.other_libraries()
            fail_closed.install(others)
            recurrences.install()
        for each in Level:
            if Level.OFF < each <= entered:
                if torch.backends.cuda.is_built():
                    _install(each, "CUDA")
                _install(each, "CPU")
                if level.all_on_cpu:
                    _install(each, "tests")
        if entered is Level.HARDWARE:
            portable.install(_portable, others)
            autocast.install()
            optimizers.install()
            vision.suppress_by_class()
        if entered > Level.RUNS or nvml.driver().gpus:
            launcher.attach_all()


def _install(at: Level, device: str) -> None:
    if (at, device) in _installed:
        return
    _installed.add((at, device))
    for override in registry.overrides():
        if override.level is at and (
            "CPU" not in override.devices if device == "tests" else device in override.devices
        ):
            package, other, _ = override.schema.partition("::")
            register = partial(_register, override, "CPU" if device == "tests" else device)
            after_import(package, register) if other else register()
    if at is Level.RUNS:
        for schema, keys, wrap, planned in registry.all_guards():
            for key in (key for key in keys if key.endswith(device)):
                dispatch.override(schema, key, wrap, planned_from=Level.RUNS if planned else None)


def _register(override: Override, device: str, *_: object) -> None:
    if override.composite:
        for key in (f"Autograd{device}", device):
            _override(override, override.schema, key, override.serve, device)
        return
    if device not in override.devices and dispatch.has_own_kernel(override.schema, "CompositeImplicitAutograd"):
        # Autograd must still see the parts of an op that has a kernel, and a backward kernel, on a GPU only.
        dispatch.override(override.schema, f"Autograd{device}", lambda below: lambda *args: below(*args))
    for layout in override.layouts:
        for schema, serve in forms_of(override, layout + device):
            if schema == override.schema or schema not in registry.declared(override.level):
                _override(override, schema, layout + device, serve, device)


def _override(override: Override, schema: str, key: str, serve: Serve, device: str) -> None:
    if override.level is Level.HARDWARE and device in override.devices:
        _portable.add((schema, key))
    dispatch.override(schema, key, partial(_kernel, override, schema, serve, device), planned_from=override.level)


def _kernel(override: Override, schema: str, serve: Serve, device: str, below: dispatch.Kernel) -> Callable[..., Any]:
    name, least, only_if, native_repeats = override.name, override.level, override.only_if, override.native_repeats
    always, sparse = device in override.devices, DENSE not in override.layouts
    composite = override.composite
    if least is Level.HARDWARE and not composite:
        serve = casting.without(serve)

    def kernel(keys: Any, *args: Any, **options: Any) -> Any:
        if level.current < least or not (always or level.all_on_cpu) or wants_native.is_set():
            return below(keys, *args, **options)
        # Above autograd a tracer's tensors arrive too, and they have no memory for a kernel to read.
        if composite and dispatch.has_fake_tensors():
            return below(keys, *args, **options)
        if only_if is not None and not only_if(*args, **options):
            return below(keys, *args, **options)
        if native_repeats is not None and backend.lacks_kernels(args[0]) and native_repeats(*args, **options):
            _say_why(args[0].get_device())
            return below(keys, *args, **options)
        if not override.planned:
            needs_python("an override that reads other state")
        if (served := serve(*args, **options)) is not None:
            if served[1] is not None:
                usage.count(name, served[1])
            return served[0]
        if least is Level.HARDWARE:
            return portable.pass_on(schema, below, keys, args, options)
        # PyTorch raises for bad arguments. Otherwise its dense ops repeat or raise, but a sparse one may vary.
        try:
            result = below(keys, *args, **options)
        except RuntimeError as error:
            alerts.add_remedy(error)
            raise
        if sparse:
            _refuse_sparse_by_dense(schema, args)
        return result

    return kernel


def _say_why(device: int) -> None:
    needs_python("a warning")
    findings.warn_once(
        f"samebits' GPU kernels can't run: {backend.triton_fault(device)}. The run repeats with PyTorch's "
        "deterministic kernels and samebits' plain-torch ones, which are slower and may give other bits."
    )


def _refuse_sparse_by_dense(schema: str, operands: tuple[Tensor, ...]) -> None:
    if not one_is_sparse(*operands[-2:]):
        return
    needs_python("a refusal")
    if torch.is_deterministic_algorithms_warn_only_enabled():
        # In PyTorch's words, so that the mode warns once and lists the op in the report.
        warnings.warn(
            f"sparse {schema} does not have a deterministic implementation, but you set warn_only.", stacklevel=2
        )
        return
    found = ", ".join(f"{x.layout} {x.dtype} {list(x.shape)}" for x in operands)
    raise UnsupportedError(
        f"{schema} does not have a deterministic implementation for these operands ({found}). "
        "Give both factors and the result one dtype and one rank, with a dense result."
    )
