"""Across hardware, keeps the ways to save and restore torch's generators working on the one stream."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from samebits._patching import Patcher, ignore
from samebits.mode.rng import initializers
from samebits.ops.random import keys, places
from samebits.runtime import generators, level
from samebits.runtime.level import Level


@functools.cache
def install() -> None:
    """Once for the life of the process. Below the level, each patch passes its calls on."""
    patch = Patcher("mode", "draw from one stream on every device")
    for module in (torch.cuda, torch.cuda.random):
        patch.wrap(module, "get_rng_state", _get_gpu_state)
    patch.wrap(torch.Generator, "set_state", _set_state)
    patch = Patcher("mode", "resume on a GPU from a checkpoint that has only the CPU's generator", ignore)
    patch.wrap("transformers.trainer", "set_rng_state_for_device", _resume_trainer)
    patch = Patcher("mode", "draw truncated normal numbers in one way on every release")
    patch.wrap(torch.nn.init, "_no_grad_trunc_normal_", initializers.trunc_normal_)


def serves(device: str) -> bool:
    """Whether the CPU's generator stands for this GPU's."""
    return level.current is Level.HARDWARE and device.startswith("cuda")


def needed(states: dict[str, Tensor]) -> dict[str, Tensor]:
    """The GPU states that the CPU's doesn't stand for. Across hardware there are usually none."""
    return {name: x for name, x in states.items() if not serves(name) or _is_apart(x)}


def _is_apart(state: Tensor) -> bool:
    return state.dtype == torch.uint8 and state.shape == (16,) and places.gpu_state_in(state).is_apart


def rejoin(names: Iterable[str]) -> None:
    """Make these GPUs draw from the stream as it now stands."""
    for name in names:
        keys.update_gpu_generator(torch.device(name), regardless=True)


def _get_gpu_state(original: Callable[..., Tensor], /, device: int | str | torch.device = "cuda") -> Tensor:
    if level.current is Level.HARDWARE and not generators.capturing():
        keys.update_gpu_generator(torch.device("cuda", device) if isinstance(device, int) else torch.device(device))
    return original(device)


def _set_state(original: Callable[..., Any], self: torch.Generator, state: Tensor, /) -> Any:
    """A generator that was saved on one kind of device goes on on the other."""
    if level.current < Level.HARDWARE:
        return original(self, state)
    if self is not torch.default_generator:
        return original(self, places.for_device(state, self.device))
    before, result = places.place_of(self), original(self, places.for_device(state, self.device))
    keys.note_restoring(before, places.place_of(self))
    return result


def _resume_trainer(original: Callable[..., None], /, name: str, module: Any, saved: Any, *args: Any) -> None:
    if serves(name.lower()) and "cuda" not in saved:
        return rejoin(f"cuda:{index}" for index in range(torch.cuda.device_count()))
    return original(name, module, saved, *args)
