"""The machine's NVIDIA GPUs and driver, asked of the driver's management library, which doesn't start CUDA."""

import ctypes
import functools
import os
from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]


class Driver(NamedTuple):
    version: str | None
    gpus: tuple[Gpu, ...]


@functools.cache
def driver() -> Driver:
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1" if os.name == "posix" else "nvml.dll")
    except OSError:
        return Driver(None, ())
    if library.nvmlInit_v2() != 0:
        return Driver(None, ())
    try:
        version, count = ctypes.create_string_buffer(96), ctypes.c_uint()
        library.nvmlSystemGetDriverVersion(version, len(version))
        library.nvmlDeviceGetCount_v2(ctypes.byref(count))
        return Driver(version.value.decode() or None, tuple(_gpu(library, index) for index in range(count.value)))
    finally:
        library.nvmlShutdown()


def _gpu(library: ctypes.CDLL, index: int) -> Gpu:
    handle, name, major, minor = ctypes.c_void_p(), ctypes.create_string_buffer(96), ctypes.c_int(), ctypes.c_int()
    if library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)) == 0:
        library.nvmlDeviceGetName(handle, name, len(name))
        library.nvmlDeviceGetCudaComputeCapability(handle, ctypes.byref(major), ctypes.byref(minor))
    return Gpu(name.value.decode(), (major.value, minor.value))
