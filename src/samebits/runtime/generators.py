"""PyTorch's default GPU generators, saved and restored without starting CUDA."""

import copy
import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def capturing() -> bool:
    """Whether a CUDA graph is being captured, when PyTorch refuses to reseed GPU generators."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def default_on(device: torch.device) -> torch.Generator:
    """A GPU's default generator. It starts CUDA."""
    torch.cuda.init()
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]


def are_one(a: Any, b: Any) -> bool:
    """The dispatcher gives a Python kernel a new object for the generator that the caller passed."""
    return bool(a._cdata == b._cdata)


def expire_rnn_dropout(device: torch.device) -> None:
    """Make cuDNN's next RNN call seed its dropout from the GPU's generator. That waits, so not during capture."""
    if torch.cuda.is_initialized() and not capturing():
        generator = torch.cuda.default_generators[device.index]
        generator.set_state(generator.get_state())


def cpu_words() -> bytes:
    """The CPU generator's state, read with no op that a recording or a tensor mode could see."""
    with torch._C.DisableTorchFunction():
        state = torch.default_generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.numel())


def gpu_states() -> dict[str, Tensor]:
    """The state of each GPU's default generator, by device name. It starts CUDA."""
    usable = not torch.cuda._is_in_bad_fork() and torch.cuda.device_count() > 0 and torch.cuda.is_available()
    count = torch.cuda.device_count() if usable else 0
    return {f"cuda:{index}": torch.cuda.get_rng_state(index) for index in range(count)} | _other_states()


def set_gpu_states(states: dict[str, Tensor]) -> None:
    for name, state in states.items():
        device = torch.device(name)
        if device.type == "cuda":
            # Left to start later, CUDA would apply a waiting seed after this state, whichever came first.
            torch.cuda.init()
        getattr(torch, device.type).set_rng_state(state, device)


def _other_states() -> dict[str, Tensor]:
    backends: dict[str, Any] = {"xpu": torch.xpu, "mps": torch.mps}
    return {
        f"{name}:{index}": backend.get_rng_state(index)
        for name, backend in backends.items()
        if not backend._is_in_bad_fork()
        for index in range(backend.device_count())
    }


def save_gpu_generators() -> Callable[[], None]:
    """Return a function that puts every GPU's default generator back as it is now."""
    if capturing():
        return lambda: None
    lazy = hasattr(torch.cuda, "_lazy_seed_tracker") and hasattr(torch.cuda, "_queued_calls")
    if torch.cuda.is_initialized() or not lazy:
        states = gpu_states()
        return lambda: None if torch.cuda._is_in_bad_fork() else set_gpu_states(states)

    # Until CUDA starts, its generators are only a list of calls that wait for it.
    others = _other_states()
    seeds = copy.copy(torch.cuda._lazy_seed_tracker)
    waiting = [call for call in torch.cuda._queued_calls if _sets_generator(call)]

    def restore() -> None:
        set_gpu_states(others)
        if torch.cuda.is_initialized():
            # As at CUDA's start: a random seed, then the waiting calls, then the latest explicit seeds.
            torch.cuda.seed_all()
            for call, _ in [*waiting, *filter(None, seeds.get_calls())]:
                call()
        else:
            torch.cuda._lazy_seed_tracker = seeds
            queue = torch.cuda._queued_calls
            queue[:] = [call for call in queue if not _sets_generator(call)] + waiting

    return restore


def _sets_generator(queued: tuple[Callable[[], None], list[str]]) -> bool:
    return getattr(queued[0], "__module__", None) == "torch.cuda.random"
