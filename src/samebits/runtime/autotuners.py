"""The private parts of Triton's autotuner and of Inductor's. Triton is never imported from here."""

import copy
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from samebits._patching import Patcher
from samebits.runtime import level

TRITON = {
    "triton.runtime.autotuner": """
        Autotuner.run Autotuner.arg_names Autotuner.configs Autotuner.fn Autotuner.keys Autotuner.pre_hook
        Autotuner.prune_configs Autotuner._bench Config.all_kwargs
    """,
    "triton.runtime.errors": "OutOfResources PTXASError",
}
# The module, and the names in it, that `forget_timings` and `choose_when_compiled` patch.
INDUCTOR_CODE = (
    "torch._inductor.codegen.wrapper",
    """
    PythonWrapperCodegen.define_user_defined_triton_kernel
    config.autotune_local_cache config.autotune_remote_cache config.coordinate_descent_tuning
    """,
)
INDUCTOR_RUNTIME = (
    "torch._inductor.runtime.triton_heuristics",
    """
    CachingAutotuner.autotune_to_one_config CachingAutotuner.heuristic_type CachingAutotuner.launchers
    HeuristicType.USER_AUTOTUNE
    """,
)


class Launch:
    """One call of a kernel under `triton.autotune`. It neither reads nor fills Triton's caches of timed choices."""

    def __init__(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tuner, self._args, self._kwargs = tuner, args, kwargs
        self._positional = dict(zip(tuner.arg_names, args, strict=False))
        self._named = self._positional | kwargs

    def key(self) -> tuple[Any, ...]:
        """As in Triton: the values of the arguments in `key=`, then the dtypes."""
        named = self._named
        dtypes = (named[name].dtype for name in self.tuner.arg_names if hasattr(named.get(name), "dtype"))
        return (*(named[name] for name in self.tuner.keys if name in named), *dtypes)

    def key_text(self) -> str:
        names = [f"{name}=" for name in self.tuner.keys if name in self._named]
        key = self.key()
        labels = names + [""] * (len(key) - len(names))
        return ", ".join(f"{label}{_plain(x)}".removeprefix("torch.") for label, x in zip(labels, key, strict=True))

    def candidates(self) -> list[Any]:
        """What the kernel's own prune functions leave."""
        return list(self._private().prune_configs(self._kwargs))

    def run(self, config: Any) -> Any:
        self.tuner.best_config = config
        settings = config.all_kwargs()
        if config.pre_hook is not None:
            config.pre_hook(self._named | settings)
        return self.tuner.fn.run(*self._args, **self._kwargs, **settings)

    def fastest(self, configs: Sequence[Any]) -> Any:
        """By Triton's own timing, with its hooks for the arguments that the trials overwrite."""
        tuner = self._private()
        best = min(configs, key=lambda config: tuner._bench(*self._args, config=config, **self._kwargs))
        tuner.pre_hook(self._named | best.all_kwargs(), reset_only=True)
        return best

    def _private(self) -> Any:
        # A tuner keeps the arguments of a call on itself, where another thread would overwrite them.
        tuner = copy.copy(self.tuner)
        tuner.nargs = self._positional
        return tuner


def misfits() -> tuple[type[Exception], ...]:
    """The errors for which Triton passes a config over. They come before the launch."""
    errors = sys.modules["triton.runtime.errors"]
    return errors.OutOfResources, errors.PTXASError, sys.modules["triton.compiler.errors"].CompileTimeAssertionFailure


def kernel_name(function: Any) -> str:
    while hasattr(function, "fn"):
        function = function.fn
    # A spawned process knows the script by another name.
    return f"{function.__module__}.{function.__qualname__}".replace("__mp_main__", "__main__")


def described(config: Any) -> dict[str, Any]:
    """As JSON holds it."""
    return {name: _plain(value) for name, value in config.all_kwargs().items()}


def _plain(value: Any) -> Any:
    """The same in every process."""
    if value is None or type(value) in (bool, int, str):
        return value
    return "tensor" if isinstance(value, torch.Tensor) else re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))


def platform() -> tuple[str, str]:
    """The current GPU's name, and Triton's version."""
    return torch.cuda.get_device_name() if torch.cuda.is_initialized() else "CPU", sys.modules["triton"].__version__


def forget_timings(patch: Patcher, wrapper: Any) -> None:
    """A user's kernel in compiled code must not load a choice that another run timed."""

    def guarded(define: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if not level.current:
            return define(*args, **options)
        off = ("autotune_local_cache", "autotune_remote_cache", "coordinate_descent_tuning")
        with wrapper.config.patch(dict.fromkeys(off, False)):
            return define(*args, **options)

    patch.wrap(wrapper.PythonWrapperCodegen, "define_user_defined_triton_kernel", guarded)


def choose_when_compiled(choose: Callable[[str, list[Any]], Any], patch: Patcher, heuristics: Any) -> None:
    """Inductor's deterministic mode still times the configs of a user's kernel.

    `choose` gets the kernel's name and the configs that fit the GPU.
    """

    def guarded(tune: Callable[..., None], self: Any, /, *args: Any, **options: Any) -> None:
        if not (level.current and self.heuristic_type == heuristics.HeuristicType.USER_AUTOTUNE):
            tune(self, *args, **options)
            return
        config = choose(self.fn.__name__, [launcher.config for launcher in self.launchers])
        self.launchers = [next(launcher for launcher in self.launchers if launcher.config is config)]

    patch.wrap(heuristics.CachingAutotuner, "autotune_to_one_config", guarded)
