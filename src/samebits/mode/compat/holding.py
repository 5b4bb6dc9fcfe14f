"""Holds PyTorch's determinism flags as the mode set them, and says so once if the code under it asks for others.

Every public way to change one ends in one of these setters. The mode itself goes around them, through `Flags.apply`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from samebits._patching import Patcher
from samebits.mode import findings
from samebits.mode.compat import patches
from samebits.runtime import flags, level

_patch = Patcher("mode", "keep PyTorch's determinism flags as the mode set them")


@functools.cache
def install() -> None:
    """Once for the life of the process. Outside the mode each setter acts as before."""
    _hold("_set_deterministic_algorithms", _algorithms)
    _hold("_set_cudnn_benchmark", _benchmark)
    # In silence, since `cudnn.flags(enabled=False)` asks for False in passing.
    _hold("_set_cudnn_deterministic", lambda value: None)
    for attribute in ("benchmark", "deterministic"):
        flags.rebind_cudnn(_patch, "set", attribute)
    if flags.HAS_GEMM_TUNING:
        _hold("_cuda_tunableop_tuning_enable", _tuning)
    patches.patch(_patch.reason, flags.INDUCTOR, "deterministic", _hold_inductor)


@functools.cache
def keep_subnormals() -> None:
    def set_flush_denormal(original: Callable[[bool], bool], mode: bool) -> bool:
        if mode is not True or level.current < level.Level.HARDWARE:
            return original(mode)
        findings.warn_once('samebits ignored torch.set_flush_denormal(True), since across="hardware" keeps subnormals.')
        # As PyTorch answers on a CPU that can't.
        return False

    _patch.wrap(torch, "set_flush_denormal", set_flush_denormal)


def _hold(name: str, instead: Callable[..., None]) -> None:
    def holding(original: Callable[..., None]) -> Callable[..., None]:
        def setter(*args: Any, **kwargs: Any) -> None:
            # PyTorch refuses anything but bools, before it changes a flag.
            valid = bool(args) and all(isinstance(value, bool) for value in (*args, *kwargs.values()))
            (instead if level.current and valid else original)(*args, **kwargs)

        return setter

    _patch.replace(torch._C, name, holding)


def _algorithms(mode: bool, warn_only: bool = False) -> None:
    if not mode:
        _complain("torch.use_deterministic_algorithms(False)", "lets ops vary")
    elif warn_only and not flags.warn_only():
        _complain("PyTorch's warn_only=True", "lets ops with no deterministic path run")


def _benchmark(value: bool) -> None:
    if value:
        _complain("torch.backends.cudnn.benchmark = True", "chooses convolutions by timing")


def _tuning(value: bool) -> None:
    if value:
        _complain("torch.cuda.tunable.tuning_enable()", "chooses matrix products by timing")


def _complain(request: str, effect: str) -> None:
    findings.warn_once(
        f"samebits ignored {request}, which {effect}. To let results vary, pass warn_only=True or deterministic=False "
        "to samebits.reproducible() around that code."
    )


def _hold_inductor(patch: Patcher, config: Any) -> None:
    """Assignments, `config.patch` and `torch.compile`'s options all write to Inductor's config module."""

    def deterministic(self: Any) -> Any:
        return bool(level.current) or self.__getattr__("deterministic")

    # Each such module has a class of its own.
    patch.set(type(config), "deterministic", property(deterministic), label=flags.INDUCTOR)
