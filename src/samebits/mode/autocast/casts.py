"""Autocast's kernels across hardware: one Python function casts for every device, with its own cache of weights."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits._patching import Patcher
from samebits._patching.imports import after_import
from samebits.mode.autocast import blocks
from samebits.mode.autocast.rules import RULES, VISION, Rule
from samebits.runtime import casting, dispatch, level
from samebits.runtime.dispatch import Kernel
from samebits.runtime.level import Level

_CAST = (torch.float32, torch.bfloat16, torch.float16)
_patch = Patcher("mode", "cast alike on every device under autocast")


class _Cache(threading.local):
    """A weight's uses share one cast, so their gradients are added in the half type and then widened, as in PyTorch."""

    def __init__(self) -> None:
        # The weight is held so that no other gets its id.
        self.casts: dict[tuple[int, torch.dtype, bool], tuple[Tensor, int, Tensor]] = {}


_cache = _Cache()


def install() -> None:
    for device in casting.KEYS:
        for op in sorted(casting.listed(device) | RULES.keys()):
            _replace(f"aten::{op}", RULES.get(op), device)
    after_import("torchvision", _replace_torchvisions)
    _patch.wrap_builtin(torch, "clear_autocast_cache", _clear)
    _patch.wrap("torch.amp.autocast_mode", "_cast", _cast_for_custom_function)


def _replace_torchvisions(_: object) -> None:
    for device in casting.KEYS:
        for op, rule in VISION.items():
            _replace(op, rule, device)


def _replace(op: str, rule: Rule | None, device: str) -> None:
    # Releases differ in which ops they have.
    if dispatch.has_kernel(op, "CPU"):
        listed = dispatch.has_own_kernel(op, casting.KEYS[device])
        dispatch.override(op.removeprefix("aten::"), casting.KEYS[device], partial(_kernel, op, rule, device, listed))


def _kernel(op: str, rule: Rule | None, device: str, listed: bool, below: Kernel) -> Kernel:
    onward, call, at = casting.passing(op, device), casting.calling(op), casting.place_of_dtype(op)
    stock = below if listed else onward

    def kernel(keys: Any, *args: Any, **options: Any) -> Any:
        if level.current < Level.HARDWARE:
            return stock(keys, *args, **options)
        if rule is None:
            return onward(keys, *args, **options)
        typed = at is not None and (args[at] if at < len(args) else options.get("dtype")) is not None
        dtypes = [] if typed else _dtypes([*args, *options.values()])
        half = blocks.dtype_for(op, device, lambda half: [_target(rule, dtypes, half) or each for each in dtypes])
        target = _target(rule, dtypes, half)
        with casting.off():
            if target is None or all(each == target for each in dtypes):
                return call(keys, *args, **options)
            cast = partial(_cast, target, target == half)
            result = call(keys, *map(cast, args), **{name: cast(x) for name, x in options.items()})
            if rule is Rule.FLOAT32_INSIDE:
                back = partial(_cast, args[0].dtype, False)
                return tuple(map(back, result)) if isinstance(result, tuple) else back(result)
            return result

    return kernel


def _dtypes(values: list[Any]) -> list[torch.dtype]:
    found = []
    for x in values:
        if isinstance(x, list):
            found += _dtypes(x)
        elif isinstance(x, Tensor) and x.dtype in _CAST:
            found.append(x.dtype)
    return found


def _target(rule: Rule, dtypes: list[torch.dtype], half: torch.dtype | None) -> torch.dtype | None:
    if half is None or rule is Rule.HALF:
        return half
    return dtypes[0] if rule is Rule.WIDEST and len(set(dtypes)) == 1 else torch.float32


def _cast(dtype: torch.dtype, keep: bool, x: Any) -> Any:
    if isinstance(x, list):
        return [_cast(dtype, keep, each) for each in x]
    if not isinstance(x, Tensor) or x.dtype == dtype or x.dtype not in _CAST:
        return x
    is_weight = keep and x.dtype == torch.float32 and x.requires_grad and x.is_leaf and not x._is_view()
    if not (is_weight and torch.is_autocast_cache_enabled()) or x.is_inference() or dispatch.has_fake_tensors():
        return x.to(dtype)
    # A cast from under no_grad would cut the weight off from its gradient, and one from before an update is stale.
    key = id(x), dtype, torch.is_grad_enabled()
    found = _cache.casts.get(key)
    if found is None or found[1] != x._version:
        found = _cache.casts[key] = x, x._version, x.to(dtype)
    return found[2]


def _clear(original: Callable[[], None]) -> None:
    _cache.casts.clear()
    original()


def _cast_for_custom_function(original: Callable[..., Any], value: Any, device_type: str, dtype: torch.dtype) -> Any:
    """`custom_fwd(cast_inputs=...)` casts the tensors of the device that it names, which the CPU may stand in for."""
    if level.current is Level.HARDWARE and isinstance(value, Tensor) and value.dtype in _CAST and value.dtype != dtype:
        device_type = blocks.device_for("torch.amp.custom_fwd", device_type, value.device.type)
    return original(value, device_type, dtype)
