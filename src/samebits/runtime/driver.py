"""Loads and launches compiled kernels through NVIDIA's driver, whose interface outlasts torch's and Triton's.

Triton's own launcher takes several times as long for each call, and builds C code for each kernel's signature.
"""

import ctypes
import struct
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

# CUlaunchConfig: the grid, the block, shared memory, the stream, and no attributes.
_CONFIG = "7I4xQ16x"
# Triton adds pointers to scratch memory after a kernel's own arguments. Where one is used, it is given as an argument.
_SCRATCH = "16x"
_MOST_ARGUMENTS = 128
_DEFAULT_SHARED, _MOST_SHARED, _PREFER_SHARED = 48 << 10, 8, 1
_WRONG_CONTEXT = (201, 400)


class Binary(NamedTuple):
    name: str
    threads: int
    shared: int
    code: bytes
    # Bytes of global memory for each program, where Triton puts a kernel's tensor descriptors.
    scratch: int = 0


class Loaded(NamedTuple):
    # Takes the number of programs, a stream, and the kernel's arguments: addresses and int64 sizes.
    launch: Callable[[int, int, list[int]], None]
    # For the native launcher: the context, the function, its threads and its shared memory.
    handles: tuple[int, int, int, int]
    scratch: int = 0


@cache
def library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if hasattr(ctypes, "windll") else "libcuda.so.1")


def _check(status: int, doing: str) -> None:
    if status:
        text = ctypes.c_char_p(b"unknown error")
        library().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error {status} while samebits was {doing}: {(text.value or b'').decode()}")


def _enter_context(device: int) -> None:
    """A thread has none until it first calls CUDA, which PyTorch's cached allocations may have spared it."""
    current, wanted, context = ctypes.c_int(-1), ctypes.c_int(), ctypes.c_void_p()
    _check(library().cuDeviceGet(ctypes.byref(wanted), device), "looking for its GPU")
    if library().cuCtxGetDevice(ctypes.byref(current)) or current.value != wanted.value:
        _check(library().cuDevicePrimaryCtxRetain(ctypes.byref(context), wanted), "starting its GPU")
        _check(library().cuCtxSetCurrent(context), "starting its GPU")


def _new_buffer() -> tuple[Any, Any]:
    """Memory for a launch's configuration and arguments, and the list of the arguments' places."""
    start = struct.calcsize(_CONFIG)
    memory = (ctypes.c_int64 * (start // 8 + _MOST_ARGUMENTS))()
    first = ctypes.addressof(memory) + start
    return memory, (ctypes.c_void_p * _MOST_ARGUMENTS)(*range(first, first + 8 * _MOST_ARGUMENTS, 8))


# Taken for the length of one launch, since another thread or a signal handler may launch meanwhile.
_buffers: list[tuple[Any, Any]] = []


def load(binary: Binary, device: int, arguments: int) -> Loaded:
    """The kernel stays loaded for the life of the process. The address of its scratch, if any, follows its arguments."""
    cuda, module, function = library(), ctypes.c_void_p(), ctypes.c_void_p()
    name, threads, shared, code, scratch = binary
    _enter_context(device)
    _check(cuda.cuModuleLoadData(ctypes.byref(module), code), f"loading {name}")
    _check(cuda.cuModuleGetFunction(ctypes.byref(function), module, name.encode()), f"loading {name}")
    if shared > _DEFAULT_SHARED:
        _check(cuda.cuFuncSetCacheConfig(function, _PREFER_SHARED), f"loading {name}")
        _check(
            cuda.cuFuncSetAttribute(function, _MOST_SHARED, shared), f"giving {name} {shared} bytes of shared memory"
        )
    pack, start = struct.Struct(f"{_CONFIG}{arguments + bool(scratch)}q{_SCRATCH}").pack_into, cuda.cuLaunchKernelEx

    def launch(programs: int, stream: int, values: list[int]) -> None:
        try:
            buffer = _buffers.pop()
        except IndexError:
            buffer = _new_buffer()
        memory, places = buffer
        pack(memory, 0, programs, 1, 1, threads, 1, 1, shared, stream, *values)
        if programs and (status := start(memory, function, places, None)):
            if status in _WRONG_CONTEXT:
                _enter_context(device)
                status = start(memory, function, places, None)
            _check(status, f"launching {name}")
        _buffers.append(buffer)

    context = ctypes.c_void_p()
    _check(cuda.cuCtxGetCurrent(ctypes.byref(context)), f"loading {name}")
    return Loaded(launch, (context.value or 0, function.value or 0, threads, shared), scratch)
