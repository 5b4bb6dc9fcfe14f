"""Registers the table of overrides, and passes each call to our kernel or to PyTorch's."""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits._patching.imports import after_import
from samebits.errors import UnsupportedError
from samebits.mode import findings
from samebits.mode.compat import huggingface, reroutes, vision
from samebits.mode.tables import TABLE
from samebits.mode.tables.entry import DENSE, Override
from samebits.ops._core import backend
from samebits.ops.sparse.product import one_is_sparse
from samebits.runtime import dispatch, level, usage
from samebits.runtime.replay import replayed


class _Thread(threading.local):
    inside = False  # our references call the ops that we override


_thread = _Thread()
_lock = threading.Lock()
_installed: set[tuple[str, str]] = set()


def install() -> None:
    """Register the table, once for the life of the process. It does nothing until the mode is entered."""
    with _lock:
        reroutes.install()
        vision.install()
        huggingface.install()
        for entry in TABLE:
            on_cpu = entry.on_cpu == "always" or (entry.on_cpu == "in tests" and level.all_on_cpu)
            for device, wanted in (("CUDA", torch.backends.cuda.is_built()), ("CPU", on_cpu)):
                key, always = entry.layout + device, device == "CUDA" or entry.on_cpu == "always"
                if wanted and (entry.schema, key) not in _installed:
                    _register(entry.schema, key, partial(_kernel, entry, device, always))
                    _installed.add((entry.schema, key))


def _register(schema: str, key: str, wrap: Callable[[dispatch.Kernel], dispatch.Kernel]) -> None:
    def register(*_: object) -> None:
        # Releases and builds differ in the ops that they have.
        if dispatch.has_kernel(schema, key):
            dispatch.override(schema, key, wrap)

    package, other, _ = schema.partition("::")
    after_import(package, register) if other else register()


def _kernel(entry: Override, device: str, always: bool, native: Callable[..., Any]) -> Callable[..., Any]:
    adapter = replayed(entry.adapter, entry.patience) if entry.replay and device == "CUDA" else entry.adapter
    only_if, native_repeats = entry.only_if, entry.native_repeats

    def kernel(keys: Any, *args: Any, **options: Any) -> Any:
        if not (level.current and (always or level.all_on_cpu)) or _thread.inside:
            return native(keys, *args, **options)
        if only_if is not None and not only_if(*args, **options):
            return native(keys, *args, **options)
        if native_repeats is not None and backend.lacks_kernels(args[0]) and native_repeats(*args, **options):
            _say_why(args[0].get_device())
            return native(keys, *args, **options)
        _thread.inside = True
        try:
            served = adapter(*args, **options)
        finally:
            _thread.inside = False
        if served is not None:
            usage.count(entry.op, served[1])
            return served[0]
        # PyTorch raises for bad arguments. Under its flag a dense op then repeats or raises; a sparse one may not.
        result = native(keys, *args, **options)
        if entry.layout != DENSE:
            _refuse_sparse_by_dense(entry.schema, args)
        return result

    return kernel


def _say_why(device: int) -> None:
    findings.warn_once(
        f"samebits' GPU kernels can't run: {backend.triton_fault(device)}. The run repeats with PyTorch's "
        "deterministic kernels and samebits' plain-torch ones, which are slower and may give other bits."
    )


def _refuse_sparse_by_dense(schema: str, operands: tuple[Tensor, ...]) -> None:
    if not one_is_sparse(*operands[-2:]):
        return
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
