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
# Triton adds pointers to scratch memory after a kernel's own arguments. Ours use none.
_SCRATCH = "16x"
_MOST_ARGUMENTS = 128
_DEFAULT_SHARED, _MOST_SHARED, _PREFER_SHARED = 48 << 10, 8, 1
_WRONG_CONTEXT = (201, 400)
_MAP_BYTES, _PROMOTE_128_BYTES = 128, 2
# Up to this version, the driver sets a bit in the map of a small tensor that CUTLASS and Triton clear again.
_LAST_FAULTY_DRIVER, _SMALL_BYTES, _FAULTY_BIT = 13010, 128 << 10, 1 << 21


class TensorMap(NamedTuple):
    """Describes a matrix to Hopper's copy engine. plan.h reads these fields in this order.

    The launch is given the matrix's address, its two sizes and its two strides. The map takes the address's place.
    """

    at: int
    # CUtensorMapDataType and CUtensorMapSwizzle.
    kind: int
    swizzle: int
    element_size: int
    # Of one copy.
    rows: int
    columns: int


class Binary(NamedTuple):
    name: str
    threads: int
    shared: int
    code: bytes
    maps: tuple[TensorMap, ...] = ()


class Loaded(NamedTuple):
    # Takes the number of programs, a stream, and the kernel's arguments: addresses and int64 sizes.
    launch: Callable[[int, int, list[int]], None]
    # For the native launcher: the context, the function, its threads, its shared memory, and its tensor maps.
    handles: tuple[int, ...]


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


def _faulty_below() -> int:
    """The size, in bytes, under which a tensor's map needs mending."""
    version = ctypes.c_int()
    _check(library().cuDriverGetVersion(ctypes.byref(version)), "asking for the driver's version")
    return _SMALL_BYTES if version.value <= _LAST_FAULTY_DRIVER else 0


def _encode(place: int, of: TensorMap, values: list[int], faulty_below: int) -> int:
    address, rows, columns, line = values[of.at : of.at + 4]
    wide, narrow = ctypes.c_uint64 * 2, ctypes.c_uint32 * 2
    status: int = library().cuTensorMapEncodeTiled(
        ctypes.c_void_p(place), of.kind, 2, ctypes.c_void_p(address), wide(columns, rows), wide(line * of.element_size),
        narrow(of.columns, of.rows), narrow(1, 1), 0, of.swizzle, _PROMOTE_128_BYTES, 0,
    )  # fmt: skip
    if ((rows - 1) * line + columns) * of.element_size <= faulty_below:
        wide.from_address(place)[1] &= ~_FAULTY_BIT
    return status


def load(binary: Binary, device: int, arguments: int) -> Loaded:
    """The kernel stays loaded for the life of the process."""
    cuda, module, function = library(), ctypes.c_void_p(), ctypes.c_void_p()
    name, threads, shared, code, maps = binary
    _enter_context(device)
    _check(cuda.cuModuleLoadData(ctypes.byref(module), code), f"loading {name}")
    _check(cuda.cuModuleGetFunction(ctypes.byref(function), module, name.encode()), f"loading {name}")
    if shared > _DEFAULT_SHARED:
        _check(cuda.cuFuncSetCacheConfig(function, _PREFER_SHARED), f"loading {name}")
        _check(
            cuda.cuFuncSetAttribute(function, _MOST_SHARED, shared), f"giving {name} {shared} bytes of shared memory"
        )
    pack, start = struct.Struct(f"{_CONFIG}{arguments}q{_SCRATCH}").pack_into, cuda.cuLaunchKernelEx
    faulty_below = _faulty_below() if maps else 0

    def start_with_maps(memory: Any, places: Any, values: list[int]) -> int:
        room, places = ctypes.create_string_buffer(_MAP_BYTES * (len(maps) + 1)), type(places).from_buffer_copy(places)
        for i, each in enumerate(maps):
            places[each.at] = place = (ctypes.addressof(room) // _MAP_BYTES + 1 + i) * _MAP_BYTES
            if status := _encode(place, each, values, faulty_below):
                return status
        return int(start(memory, function, places, None))

    def launch(programs: int, stream: int, values: list[int]) -> None:
        try:
            buffer = _buffers.pop()
        except IndexError:
            buffer = _new_buffer()
        memory, places = buffer
        pack(memory, 0, programs, 1, 1, threads, 1, 1, shared, stream, *values)
        attempt, given = (start_with_maps, (places, values)) if maps else (start, (function, places, None))
        if programs and (status := attempt(memory, *given)):
            if status in _WRONG_CONTEXT:
                _enter_context(device)
                status = attempt(memory, *given)
            _check(status, f"launching {name}")
        _buffers.append(buffer)

    context = ctypes.c_void_p()
    _check(cuda.cuCtxGetCurrent(ctypes.byref(context)), f"loading {name}")
    described = faulty_below, len(maps), *(word for each in maps for word in each)
    return Loaded(launch, (context.value or 0, function.value or 0, threads, shared, *described))
