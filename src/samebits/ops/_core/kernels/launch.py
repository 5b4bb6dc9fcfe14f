"""Launches kernels with the options that our promises need, and with little work on the host."""

import inspect
import os
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import triton

from samebits.runtime.dispatch import current_device, current_stream
from samebits.runtime.replay import note_launch

# Fusing a * b + c would change bits. `debug` keeps the assertions that make a bad index an error.
OPTIONS = {"enable_fp_fusion": False, "debug": True, "sanitize_overflow": False}

# Calling a compiled kernel directly saves most of a launch's cost, but relies on a convention that Triton may change.
_DIRECT = triton.__version__.startswith(("3.6.", "3.7.", "3.8."))

ROCM = torch.version.hip is not None

_environment = threading.Lock()


def options_for(warps: int, rocm: bool) -> dict[str, Any]:
    """A block has at most 1,024 threads, and a warp of AMD's has up to 64. Capping them moves no bit."""
    return {"num_warps": min(warps, 16) if rocm else warps, **OPTIONS}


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

    def compiling(self) -> AbstractContextManager[None]:
        """Surrounds each launch that may compile."""
        return nullcontext()

    def __call__(self, programs: int, warps: int, *args: Any) -> None:
        device = args[0].get_device()
        if device >= 0 and device != current_device():
            with torch.cuda.device(device):
                return self(programs, warps, *args)
        tensors, rest = args[: self.tensors], args[self.tensors :]
        addresses, key = self._addresses_and_key(warps, args)
        compiled = self._compiled.get(key)
        if compiled is None:
            note_launch(tensors, None)
            with self.compiling():
                compiled = self.jit[(programs,)](*args, **options_for(warps, ROCM))
            if _DIRECT and device >= 0 and 0 not in addresses:
                self._compiled[key] = _entry(compiled)
            return None
        run, fixed = compiled

        def launch(stream: int, addresses: list[int | None]) -> None:
            run(programs, 1, 1, stream, *fixed, *addresses, *rest)

        note_launch(tensors, launch)
        return launch(current_stream(device), addresses)

    def _addresses_and_key(self, warps: int, args: tuple[Any, ...]) -> tuple[list[int | None], tuple[Any, ...]]:
        tensors = args[: self.tensors]
        addresses = [None if x is None else x.data_ptr() for x in tensors]
        kinds = [address and (x.dtype, address % 16 == 0) for x, address in zip(tensors, addresses, strict=True)]
        return addresses, (args[0].get_device(), warps, *kinds, *args[self.variables :])

    def bound(self, warps: int, *args: Any) -> Callable[..., None]:
        """A quicker `launch(programs, *sizes)` for many calls with these tensors and constants, on this stream."""
        tensors, constants = args[: self.tensors], args[self.variables :]
        addresses, key = self._addresses_and_key(warps, args)
        device = key[0]
        stream = current_stream(device) if device >= 0 else 0

        def launch(programs: int, *sizes: int) -> None:
            compiled = self._compiled.get(key)
            if compiled is None or device != current_device():
                self(programs, warps, *tensors, *sizes, *constants)
            else:
                compiled[0](programs, 1, 1, stream, *compiled[1], *addresses, *sizes, *constants)

        return launch


class DotKernel(Kernel):
    """A kernel with `tl.dot`, which on sm_100 and sm_103 uses `mma.sync` and not `tcgen05`.

    With `tcgen05`, a loop that carries a float32 tile through `tl.dot` can race: Triton's issues 9871 and 10590.
    Triton takes this choice only from the environment.
    """

    SWITCHES: tuple[str, ...] = ("DISABLE_MMA_V5",)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        with _environment:
            before = {name: os.environ[name] for name in self.SWITCHES if name in os.environ}
            os.environ.update(dict.fromkeys(self.SWITCHES, "1"))
            try:
                yield
            finally:
                for name in self.SWITCHES:
                    del os.environ[name]
                os.environ.update(before)


def _entry(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """What to call, and the arguments that go between the stream and the kernel's own."""
    no_hooks = (compiled.packed_metadata, None, None, None)
    run = compiled.run
    if triton.__version__.startswith("3.6.") and not ROCM and not run.profile_scratch_size:
        # Our kernels need none of the scratch memory that the Python launcher is there to allocate.
        return run.launch, (compiled.function, run.launch_cooperative_grid, run.launch_pdl, None, None, *no_hooks)
    return run, (compiled.function, *no_hooks)


def float_bits(x: float) -> int:
    """A float as a size. Triton would round one that it is given to float32."""
    return int.from_bytes(struct.pack("<d", x), "little", signed=True)


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def block_for(size: int, most: int) -> int:
    """The power of two that covers `size`, or `most`."""
    return min(1 << max(size - 1, 0).bit_length(), most)


def vector_for(tensor: torch.Tensor, *sizes: int) -> int:
    """Elements in the widest load that stays aligned over these widths and strides."""
    factors = min(16 // tensor.element_size(), 8)
    for size in sizes:
        factors |= size
    return factors & -factors
