"""Launches kernels with the options that our promises need, and with little work on the host."""

import functools
import inspect
import os
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from samebits.ops._core.deferral import Deferred, thread
from samebits.ops._core.kernels.compiling import UNALIGNED, binary_of, options_for, source_of
from samebits.runtime import driver
from samebits.runtime.dispatch import current_device, current_stream
from samebits.runtime.plans import recording
from samebits.runtime.plans.sizes import Unplannable
from samebits.runtime.plans.tensors import Dense

ROCM = torch.version.hip is not None

_Key = tuple[Any, ...]
_environment = threading.Lock()


class Kernel:
    """A Triton entry point whose parameters are tensors (or None), then `tl.int64` sizes, then constants.

    Sizes are never specialised on, so shapes that change every step compile nothing new. Nor is the alignment of
    a tensor named `index`, which is often the second row of an edge list.
    A constant named `REGISTERS` caps each thread's on NVIDIA's GPUs, so that more programs run at once.
    On Hopper, a tensor after the first may be a matrix's `TensorDescriptor`.
    """

    def __init__(self, fn: Callable[..., None]) -> None:
        kinds = {name: str(p.annotation) for name, p in inspect.signature(fn).parameters.items()}
        sizes = [name for name, kind in kinds.items() if "int64" in kind]
        self.tensors = list(kinds).index(sizes[0])
        self.variables = self.tensors + len(sizes)
        self.jit = triton.jit(fn, do_not_specialize=sizes)
        self._alignments = [0 if name == UNALIGNED else 15 for name in kinds][: self.tensors]
        self._loaded: dict[_Key, driver.Loaded] = {}

    def compiling(self) -> AbstractContextManager[None]:
        """Surrounds each compilation."""
        return nullcontext()

    def __call__(self, programs: int, warps: int, *args: Any) -> None:
        if type(args[0]) is Dense:
            return self._record(programs, int(warps), recording.with_constants(args, self.variables))
        key, addresses = self._variant(warps, args)
        loaded, device = self._loaded.get(key), key[0]
        if loaded is None or thread.queue or device != current_device():
            return self._launch_slowly(key, programs, warps, args)
        recording.note_launch(loaded.handles, programs, sizes := args[self.tensors : self.variables])
        return loaded.launch(programs, current_stream(device), [*addresses, *sizes])

    def _variant(self, warps: int, args: tuple[Any, ...]) -> tuple[_Key, list[int]]:
        addresses: list[int] = []
        parts = [args[0].get_device(), warps, args[self.variables :]]
        for tensor, mask in zip(args, self._alignments, strict=False):
            if tensor is None:
                parts.append(None)
            elif type(tensor) is TensorDescriptor:
                addresses += tensor.base.data_ptr(), *tensor.shape, *tensor.strides
                parts += tensor.base.dtype, *tensor.block_shape
            else:
                addresses.append(address := tensor.data_ptr())
                parts += tensor.dtype, not address & mask
        return tuple(parts), addresses

    def arguments(self, args: tuple[Any, ...]) -> list[Any]:
        """The tensors and sizes that the compiled kernel takes."""
        found: list[Any] = []
        for x in args[: self.variables]:
            found += (x.base, *x.shape, *x.strides) if type(x) is TensorDescriptor else () if x is None else (x,)
        return found

    def _record(self, programs: int, warps: int, args: tuple[Any, ...]) -> None:
        if (loaded := self._loaded.get(self._variant(warps, args)[0])) is None:
            raise Unplannable("a kernel that Triton launches")
        given, sizes = self.arguments(args), args[self.tensors : self.variables]
        recording.current().launch(loaded.handles, programs, given[: -len(sizes)], sizes)

    def _launch_slowly(self, key: _Key, programs: int, warps: int, args: tuple[Any, ...]) -> None:
        device = key[0]
        if device < 0 or ROCM or not isinstance(self.jit, triton.JITFunction):
            # Triton's own launcher serves AMD's GPUs, and its interpreter.
            with self.compiling(), torch.cuda.device(device) if device >= 0 else nullcontext():
                self.jit[(programs,)](*args, **options_for(warps, ROCM))
        elif thread.queue is not None and (thread.queue or key not in self._loaded):
            compile = None if key in self._loaded else functools.partial(self._compile, key, args)
            thread.queue.append(Deferred((self, key), compile, functools.partial(self, programs, warps, *args)))
        else:
            with torch.cuda.device(device):
                if key not in self._loaded:
                    self._loaded[key] = driver.load(self._compile(key, args), device, len(self.arguments(args)))
                self(programs, warps, *args)

    def _compile(self, key: _Key, args: tuple[Any, ...]) -> driver.Binary:
        registers = dict(zip(self.jit.arg_names, args, strict=True)).get("REGISTERS")
        with self.compiling():
            return binary_of(source_of(self.jit, args, self.tensors, self.variables), key[1], key[0], registers)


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


def float_bits(x: float) -> int:
    """A float as a size. Triton would round one that it is given to float32."""
    return int.from_bytes(struct.pack("<d", x), "little", signed=True)


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def block_for(size: int, most: int) -> int:
    """The power of two that covers `size`, or `most`."""
    return most if size >= most else 1 << (size - 1).bit_length() if size else 1


def vector_for(tensor: torch.Tensor, *sizes: int) -> int:
    """Elements in the widest load that stays aligned over these widths and strides."""
    factors = 16 // tensor.element_size() | 8
    for size in sizes:
        factors |= size
    return factors & -factors
