"""PyTorch's process-wide determinism flags, read and written as one value."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
import torch.utils.deterministic

from samebits._patching import Patcher
from samebits.runtime import level, private
from samebits.runtime.plans.sizes import needs_python

INDUCTOR = "torch._inductor.config"
INDUCTOR_VARIABLE = "TORCHINDUCTOR_DETERMINISTIC"
INDUCTOR_NAMES = {
    INDUCTOR: "deterministic _config",
    "torch.utils._config_module": "_ConfigEntry.default _ConfigEntry.user_override _UNSET_SENTINEL",
}
_F = TypeVar("_F", bound=Callable[..., Any])

HAS_GEMM_TUNING = hasattr(torch._C, "_cuda_tunableop_tuning_enable")

# Taken before `holding` replaces them. The attributes would also refuse writes after
# `torch.backends.disable_global_flags()`, which torch's test tools call.
_set_algorithms = torch._C._set_deterministic_algorithms
_set_cudnn_deterministic = torch._C._set_cudnn_deterministic
_set_cudnn_benchmark = torch._C._set_cudnn_benchmark
_set_gemm_tuning = getattr(torch._C, "_cuda_tunableop_tuning_enable", lambda value: None)

_lock = threading.RLock()
_strict_calls = 0
# What `strictly` owes PyTorch's warn_only flag once its last call ends.
_owed_warn_only = False


class Flags(NamedTuple):
    deterministic: bool
    warn_only: bool
    inductor_deterministic: bool
    fill_memory: bool
    cudnn_deterministic: bool
    cudnn_benchmark: bool
    cudnn_attention: bool
    # Whether TunableOp, if it is switched on, times the matrix products that its file lacks.
    gemm_tuning: bool
    # Whether nn.MultiheadAttention and the encoder take fused kernels when no gradient is needed.
    fused_layers: bool

    @classmethod
    def current(cls) -> "Flags":
        return cls(
            torch.are_deterministic_algorithms_enabled(),
            warn_only(),
            _inductor_deterministic(),
            torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
            torch.backends.cudnn.deterministic,
            torch.backends.cudnn.benchmark,
            torch.backends.cuda.cudnn_sdp_enabled(),
            HAS_GEMM_TUNING and torch.cuda.tunable.tuning_is_enabled(),
            torch.backends.mha.get_fastpath_enabled(),
        )

    def apply(self) -> None:
        global _owed_warn_only
        # The public setter imports the compiler, which takes seconds. Until something does, its variable serves.
        if INDUCTOR in sys.modules:
            _set_for_every_thread(sys.modules[INDUCTOR], self.inductor_deterministic)
        elif self.inductor_deterministic != _inductor_deterministic():
            os.environ[INDUCTOR_VARIABLE] = str(int(self.inductor_deterministic))
        with _lock:
            _owed_warn_only = self.warn_only and _strict_calls > 0
            _set_algorithms(self.deterministic, warn_only=self.warn_only and not _strict_calls)
        torch._C._set_deterministic_fill_uninitialized_memory(self.fill_memory)
        _set_cudnn_deterministic(self.cudnn_deterministic)
        _set_cudnn_benchmark(self.cudnn_benchmark)
        _set_gemm_tuning(self.gemm_tuning)
        torch.backends.cuda.enable_cudnn_sdp(self.cudnn_attention)
        torch.backends.mha.set_fastpath_enabled(self.fused_layers)


def _inductor_deterministic() -> bool:
    return bool(getattr(sys.modules.get(INDUCTOR), "deterministic", os.getenv(INDUCTOR_VARIABLE) == "1"))


def _set_for_every_thread(config: Any, deterministic: bool) -> None:
    # The mode then refuses to compile.
    if private.missing(INDUCTOR_NAMES):
        return
    config.deterministic = deterministic
    # Newer releases keep an assignment to the calling thread, and a backward pass compiles on autograd's.
    entry = config._config["deterministic"]
    if isinstance(entry.user_override, ContextVar):
        entry.default = deterministic
        entry.user_override.set(sys.modules["torch.utils._config_module"]._UNSET_SENTINEL)


def hand_to_inductor(config: Any) -> None:
    """Takes `INDUCTOR` as it is imported, in case that release no longer reads the variable."""
    if level.current and not _inductor_deterministic() and os.getenv(INDUCTOR_VARIABLE) == "1":
        _set_for_every_thread(config, True)


def fills_memory() -> bool:
    return torch._C._get_deterministic_fill_uninitialized_memory()


def attention_priority() -> list[int]:
    """The values of `SDPBackend`, in the order in which PyTorch tries them."""
    needs_python("the order of attention's backends")
    return torch._C._get_sdp_priority_order()


def warn_only() -> bool:
    """PyTorch's warn_only flag, as it is apart from `strictly`."""
    if _owed_warn_only:
        needs_python("a flag that another thread has cleared")
    with _lock:
        return _owed_warn_only or torch.is_deterministic_algorithms_warn_only_enabled()


@contextmanager
def strictly() -> Iterator[None]:
    """Clear PyTorch's warn_only flag for one call. The flag is global, so overlapping calls are counted."""
    global _strict_calls, _owed_warn_only
    needs_python("a change of flags")
    with _lock:
        _strict_calls += 1
        if torch.is_deterministic_algorithms_warn_only_enabled():
            _owed_warn_only = True
            _set_algorithms(torch.are_deterministic_algorithms_enabled(), warn_only=False)
    try:
        yield
    finally:
        with _lock:
            _strict_calls -= 1
            _settle()


def _settle() -> None:
    global _owed_warn_only
    if _owed_warn_only and not _strict_calls:
        _owed_warn_only = False
        _set_algorithms(torch.are_deterministic_algorithms_enabled(), warn_only=True)


def _forget_other_threads() -> None:
    global _lock, _strict_calls
    _lock, _strict_calls = threading.RLock(), 0
    _settle()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


def rebind_cudnn(patch: Patcher, part: str, attribute: str) -> None:
    """An attribute of `torch.backends.cudnn` holds its own reference to the "get" or "set" function of `torch._C`."""
    holder, function = vars(type(torch.backends.cudnn))[attribute], f"_{part}_cudnn_{attribute}"
    patch.replace(holder, f"{part}ter", lambda _: getattr(torch._C, function), f"torch.backends.cudnn.{attribute}")


def guard_cudnn_benchmark(allow: Callable[[], bool]) -> None:
    """From now on, cuDNN benchmarking goes on only when `allow()` agrees."""

    def set_benchmark(original: Callable[[bool], None], value: bool) -> None:
        original(False if value is True and not allow() else value)

    patch = Patcher("recorder", "keep cudnn.benchmark off in an experiment")
    patch.wrap(torch._C, "_set_cudnn_benchmark", set_benchmark)
    rebind_cudnn(patch, "set", "benchmark")


def uncompiled(function: _F) -> _F:
    """Keep `torch.compile` from tracing into a function, without importing the compiler for those who don't use it."""
    hidden = torch._disable_dynamo(function)  # type: ignore[attr-defined]

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (hidden if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return functools.wraps(function)(choose)  # type: ignore[return-value]
