"""Across hardware, the innermost `torch.autocast` block rules every tensor, whether it names "cuda" or "cpu".

Without a GPU the CPU stands in for one, and can't tell which tensors would have been there. So a run on a GPU is
refused where the device that a block names makes a difference.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from samebits._patching import Patcher
from samebits.ops._core.refusing import refuse
from samebits.runtime import level
from samebits.runtime.level import Level

_OTHER = {"cpu": "cuda", "cuda": "cpu"}
_patch = Patcher("mode", "give autocast and GradScaler one meaning with a GPU and without")


class _Block(NamedTuple):
    context: object
    # None if autocast is off.
    dtype: torch.dtype | None
    # By device, what PyTorch would make of the blocks that are open.
    asked: dict[str, torch.dtype | None]
    # The device that it doesn't name, and that one's state before.
    other_was: tuple[str, bool, torch.dtype]


class _Open(threading.local):
    def __init__(self) -> None:
        self.blocks: list[_Block] = []


_open = _Open()


def install() -> None:
    _patch.wrap(torch.autocast, "__init__", _make)
    _patch.wrap(torch.autocast, "__enter__", _enter)
    _patch.wrap(torch.autocast, "__exit__", _exit)
    _patch.wrap(torch.amp.GradScaler, "__init__", _make_scaler)


def uses_gpu() -> bool:
    return torch.cuda.is_initialized() and any(map(torch.cuda.memory_allocated, range(torch.cuda.device_count())))


def dtype_for(op: str, device: str, effect: Callable[[torch.dtype | None], object]) -> torch.dtype | None:
    """Autocast's dtype for an op on this device. `effect` says what a dtype would do to the op's arguments."""
    if not _open.blocks or (block := _open.blocks[-1]).asked[device] == block.dtype:
        return torch.get_autocast_dtype(device)
    if effect(block.dtype) == effect(block.asked[device]) or not uses_gpu():
        return block.dtype
    refuse(
        op.replace("::", "."),
        f"on {device} tensors, inside torch.autocast({_OTHER[device]!r}),",
        remedy="That block would apply to it on a machine with no GPU. Give this op a block that names its own device, "
        f"such as `with torch.autocast({device!r}, enabled=False):`.",
    )
    return block.asked[device]


def device_for(what: str, named: str, actual: str) -> str:
    """The device that counts as named, for a tensor on `actual`."""
    if _OTHER.get(named) != actual:
        return named
    if not uses_gpu():
        return actual
    remedy = "On a machine with no GPU it would cast that tensor. Cast it yourself, or move it to that device."
    refuse(f"{what} for {named!r},", f"given a tensor on {actual!r},", remedy=remedy)
    return named


def _kind(device_type: object) -> str:
    """PyTorch takes "cuda:0" too."""
    return str(device_type).partition(":")[0]


def _make(
    original: Callable[..., None], context: Any, /,
    device_type: str, dtype: torch.dtype | None = None, enabled: bool = True, cache_enabled: bool | None = None,
) -> None:  # fmt: skip
    if level.current < Level.HARDWARE or _kind(device_type) not in _OTHER:
        return original(context, device_type, dtype, enabled, cache_enabled)
    # PyTorch would switch it off for want of a GPU, or on a CPU for a dtype that a GPU takes.
    original(context, device_type, dtype, False, cache_enabled)
    context._enabled = enabled
    context._samebits_unclear = dtype is None and context.fast_dtype != torch.get_autocast_dtype("cuda")
    return None


def _enter(original: Callable[..., Any], context: Any) -> Any:
    if level.current < Level.HARDWARE or (named := _kind(context.device)) not in _OTHER:
        return original(context)
    if context._enabled and getattr(context, "_samebits_unclear", False):
        refuse(
            "torch.autocast with no dtype,",
            "which means float16 on a GPU and bfloat16 on a CPU,",
            remedy="Pass dtype=torch.bfloat16 or dtype=torch.float16.",
        )
    other, dtype = _OTHER[named], context.fast_dtype if context._enabled else None
    was = torch.is_autocast_enabled(other), torch.get_autocast_dtype(other)
    asked = _open.blocks[-1].asked if _open.blocks else {other: was[1] if was[0] else None}
    entered = original(context)
    _open.blocks.append(_Block(context, dtype, {**asked, named: dtype}, (other, *was)))
    # Left on, it shows us the ops that this block would wrongly switch off.
    torch.set_autocast_enabled(other, dtype is not None or (asked[other] is not None and uses_gpu()))
    torch.set_autocast_dtype(other, dtype or was[1])
    return entered


def _exit(original: Callable[..., Any], context: Any, /, *args: Any, **kwargs: Any) -> Any:
    for at in reversed(range(len(_open.blocks))):
        if _open.blocks[at].context is context:
            other, enabled, dtype = _open.blocks.pop(at).other_was
            torch.set_autocast_enabled(other, enabled)
            torch.set_autocast_dtype(other, dtype)
            break
    return original(context, *args, **kwargs)


def _make_scaler(original: Callable[..., None], scaler: Any, /, *args: Any, **kwargs: Any) -> None:
    """One for "cuda" would switch itself off."""
    device = args[0] if args else kwargs.get("device")
    if level.current is Level.HARDWARE and device in (None, "cuda") and not torch.cuda.is_available():
        args, kwargs = ("cpu", *args[1:]), {name: value for name, value in kwargs.items() if name != "device"}
    original(scaler, *args, **kwargs)
