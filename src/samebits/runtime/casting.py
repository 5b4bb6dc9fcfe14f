"""The private torch APIs with which autocast's kernels are replaced."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from samebits.runtime import numbers

NAMES = {
    "torch._C": """
        _DisableAutocast _is_any_autocast_enabled _dispatch_call_boxed _dispatch_find_schema_or_throw
        _dispatch_get_registrations_for_dispatch_key DispatchKey.AutocastCPU DispatchKey.AutocastCUDA
        _dispatch_keyset_full_after DispatchKey.PythonDispatcher
    """,
    "torch.amp.autocast_mode": "_cast autocast._enabled",
}
KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}

_C: Any = torch._C


def off() -> AbstractContextManager[None]:
    """For every device, and without the bookkeeping of `torch.autocast`."""
    return _C._DisableAutocast()  # type: ignore[no-any-return]


def without(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a kernel that is written with other ops. Autocast stays on inside any op that it doesn't list."""
    is_on = _C._is_any_autocast_enabled

    def uncast(*args: Any, **options: Any) -> Any:
        if not is_on():
            return function(*args, **options)
        with off():
            return function(*args, **options)

    return uncast


def listed(device: str) -> set[str]:
    """The ATen overloads that this release's autocast acts on."""
    names = _C._dispatch_get_registrations_for_dispatch_key(KEYS[device])
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def passing(op: str, device: str) -> Callable[..., Any]:
    """The kernel of an op that autocast doesn't list. The ops that it calls may still be cast."""
    handle, key = _C._dispatch_find_schema_or_throw(*op.partition(".")[::2]), getattr(_C.DispatchKey, KEYS[device])
    # While a compiler traces, a kernel is given the keys above its own too.
    after = _C._dispatch_keyset_full_after(key).add(_C.DispatchKey.PythonDispatcher)
    return numbers.accepting(op, lambda keys, *args, **named: handle.redispatch_boxed(keys & after, *args, **named))


def calling(op: str) -> Callable[..., Any]:
    """A kernel that dispatches anew, since a cast changes a tensor's keys. No `__torch_function__` sees the call."""
    handle = _C._dispatch_find_schema_or_throw(*op.partition(".")[::2])
    return numbers.accepting(op, lambda _, *args, **named: _C._dispatch_call_boxed(handle, *args, **named))


def place_of_dtype(op: str) -> int | None:
    names = [argument.name for argument in _C._get_schema(*op.partition(".")[::2]).arguments]
    return names.index("dtype") if "dtype" in names else None
