"""The private torch APIs that replacing ATen kernels and launching our own rely on."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode

__all__ = ["DispatchMode", "current_device", "current_stream", "override", "overrides_removed", "shares_storage"]

Kernel = Callable[..., Any]

# Dropping a Library removes its kernels, which can crash a thread that is running one.
_library = torch.library.Library("aten", "IMPL")
_kernels: dict[tuple[str, str], Kernel] = {}

shares_storage: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)


def untraced(function: Callable[..., Any]) -> None:
    """Keep the compiler from starting on a function or on what it calls, at no cost per call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def override(name: str, key: str, wrap: Callable[[Kernel], Kernel]) -> None:
    """Replace the kernel of `aten::name` at a dispatch key, for good, with `wrap(the kernel that was there)`.

    Both kernels take the dispatch key set as their first argument.
    """
    # Through the dispatcher, an earlier Python kernel would lead back to the latest one under a dispatch mode.
    kernel = wrap(_kernels.get((name, key)) or torch.library.get_kernel(f"aten::{name}", key).call_boxed)
    untraced(kernel)
    _kernels[name, key] = kernel
    _register([(name, key)])


def _register(places: Iterable[tuple[str, str]]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        for name, key in places:
            _library.impl(name, _kernels[name, key], key, with_keyset=True, allow_override=True)


@contextmanager
def overrides_removed() -> Iterator[None]:
    """Stock PyTorch, without even the cost of passing calls on. For benchmarks: no other thread may be running ops."""
    global _library
    _library._destroy()
    try:
        yield
    finally:
        _library = torch.library.Library("aten", "IMPL")
        _register(_kernels)
