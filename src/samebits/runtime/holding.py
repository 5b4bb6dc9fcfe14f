"""Holds PyTorch's determinism flags as the mode set them, against the code that runs under it.

Every public way to change one ends in one of these setters. The mode itself goes around them, through `Flags.apply`.
"""

from collections.abc import Callable
from typing import Any

import torch

from samebits._patching import Patcher
from samebits.runtime import flags, level

# Gets a request that was ignored, and what it would have done.
Complaint = Callable[[str, str], None]

REASON = "keep PyTorch's determinism flags as the mode set them"
_patch = Patcher("mode", REASON)


def hold_flags(complain: Complaint) -> None:
    """For the life of the process. Outside the mode each setter acts as before."""

    def algorithms(mode: bool, warn_only: bool = False) -> None:
        if not mode:
            complain("torch.use_deterministic_algorithms(False)", "lets ops vary")
        elif warn_only and not flags.warn_only():
            complain("PyTorch's warn_only=True", "lets ops with no deterministic path run")

    def benchmark(value: bool) -> None:
        if value:
            complain("torch.backends.cudnn.benchmark = True", "chooses convolutions by timing")

    def tuning(value: bool) -> None:
        if value:
            complain("torch.cuda.tunable.tuning_enable()", "chooses matrix products by timing")

    _hold("_set_deterministic_algorithms", algorithms)
    _hold("_set_cudnn_benchmark", benchmark)
    # In silence, since `cudnn.flags(enabled=False)` asks for False in passing.
    _hold("_set_cudnn_deterministic", lambda value: None)
    for attribute in ("benchmark", "deterministic"):
        flags.rebind_cudnn(_patch, "set", attribute)
    if flags.HAS_GEMM_TUNING:
        _hold("_cuda_tunableop_tuning_enable", tuning)


def _hold(name: str, instead: Callable[..., None]) -> None:
    def holding(original: Callable[..., None]) -> Callable[..., None]:
        def setter(*args: Any, **kwargs: Any) -> None:
            # PyTorch refuses anything but bools, before it changes a flag.
            valid = bool(args) and all(isinstance(value, bool) for value in (*args, *kwargs.values()))
            (instead if level.current and valid else original)(*args, **kwargs)

        return setter

    _patch.replace(torch._C, name, holding)


def hold_inductor(patch: Patcher, config: Any) -> None:
    """Takes `flags.INDUCTOR`, which assignments, `config.patch` and `torch.compile`'s options all write to."""

    def deterministic(self: Any) -> Any:
        return bool(level.current) or self.__getattr__("deterministic")

    # Each such module has a class of its own.
    patch.set(type(config), "deterministic", property(deterministic), label=flags.INDUCTOR)
