"""Across hardware, keeps the ways to save and restore torch's generators working on the one stream."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits._patching import Patcher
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
    patch = Patcher("mode", "draw truncated normal numbers in one way on every release")
    patch.wrap(torch.nn.init, "_no_grad_trunc_normal_", initializers.trunc_normal_)


def _get_gpu_state(original: Callable[..., Tensor], /, device: int | str | torch.device = "cuda") -> Tensor:
    if level.current is Level.HARDWARE and not generators.capturing():
        keys.update_gpu_generator(torch.device("cuda", device) if isinstance(device, int) else torch.device(device))
    return original(device)


def _set_state(original: Callable[..., Any], self: torch.Generator, state: Tensor, /) -> Any:
    """A generator that was saved on one kind of device goes on on the other."""
    return original(self, places.for_device(state, self.device) if level.current is Level.HARDWARE else state)
