"""Launches kernels with the options that our promises need, and with little work on the host."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton

from samebits.runtime.dispatch import current_device, current_stream

# Fusing a * b + c would change bits. `debug` keeps the assertions that make a bad index an error.
OPTIONS = {"enable_fp_fusion": False, "debug": True, "sanitize_overflow": False}

# Calling a compiled kernel directly halves the cost of a launch, but relies on a convention that Triton may change.
_DIRECT = triton.__version__.startswith("3.6.")


class Kernel:
    """A Triton entry point whose parameters are tensors (or None), then `tl.int64` sizes, then constants.

    Sizes are never specialised on, so shapes that change every step compile nothing new.
    """

    def __init__(self, fn: Callable[..., None]) -> None:
        kinds = {name: str(p.annotation) for name, p in inspect.signature(fn).parameters.items()}
        sizes = [name for name, kind in kinds.items() if "int64" in kind]
        self.tensors = list(kinds).index(sizes[0])
        self.variables = self.tensors + len(sizes)
        self.jit = triton.jit(fn, do_not_specialize=sizes)
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, programs: int, warps: int, *args: Any) -> None:
        device = args[0].get_device()
        if device >= 0 and device != current_device():
            with torch.cuda.device(device):
                return self(programs, warps, *args)
        key = [device, warps, args[self.variables :]]
        addresses = []
        for tensor in args[: self.tensors]:
            address = None if tensor is None else tensor.data_ptr()
            addresses.append(address)
            key.append(None if address is None else (tensor.dtype, address % 16 == 0))
        compiled = self._compiled.get(tuple(key))
        if compiled is not None:
            compiled[programs, 1, 1](*addresses, *args[self.tensors :], stream=current_stream(device))
            return None
        compiled = self.jit[(programs,)](*args, num_warps=warps, **OPTIONS)
        if _DIRECT:
            self._compiled[tuple(key)] = compiled
        return None


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def block_for(size: int, most: int) -> int:
    """The power of two that covers `size`, or `most`."""
    return min(1 << max(size - 1, 0).bit_length(), most)
