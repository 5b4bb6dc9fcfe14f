"""The private torch APIs that replacing ATen kernels and launching our own rely on."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode

__all__ = ["DispatchMode", "current_device", "current_stream", "override", "overrides_removed", "shares_storage"]

Kernel = Callable[..., Any]

# Dropping a Library removes its kernels, which can crash a thread that is running one.
_library = torch.library.Library("aten", "IMPL")
_kernels: list[tuple[str, str, Kernel]] = []

shares_storage: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)


def override(name: str, key: str, wrap: Callable[[Kernel], Kernel]) -> None:
    """Replace the kernel of `aten::name` at a dispatch key, for good, with `wrap(the kernel that was there)`.

    Both kernels take the dispatch key set as their first argument.
    """
    kernel = wrap(torch.library.get_kernel(f"aten::{name}", key).call_boxed)
    # Unlike torch.compiler.disable, this imports dynamo only on the first call.
    _kernels.append((name, key, torch._disable_dynamo(kernel)))  # type: ignore[attr-defined]
    _register(_kernels[-1:])


def _register(kernels: list[tuple[str, str, Kernel]]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        for name, key, kernel in kernels:
            _library.impl(name, kernel, key, with_keyset=True, allow_override=True)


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
