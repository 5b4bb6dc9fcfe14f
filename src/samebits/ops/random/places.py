"""Reads and writes where a `torch.Generator` stands: its seed, and the count of calls that have drawn from it.

Both lie in the generator's own state, so whatever saves, restores or copies that keeps working. The pickle methods
are used since the launcher and the recorder take any call of `get_state` or `set_state` for the script's.
"""

import ctypes
import hashlib
import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The start of a CPU generator's state: the seed, the Mersenne Twister's `left`, `seeded` and `next`, and its table's
# first four words. We keep the count and a tag in those, with the table marked as used up.
_CPU = struct.Struct("<QiiQ4Q")
_TABLE, _TAG = 624, (0x73616D65, 0x62697473)
# A GPU generator's state is its seed and an offset, which must be a multiple of 4.
_GPU = struct.Struct("<QQ")
# Marks the offset of a default GPU generator that holds a copy of the CPU's place. PyTorch's own kernels may still
# draw from it, so the counts are spread far apart.
_COPY, _COUNTS, _SPREAD = 1 << 62, 1 << 59, 0x4F1BBCDCBFA53E1
_GATHER = pow(_SPREAD, -1, _COUNTS)
# Marks the offset of one that has left the stream, which warn_only allows.
_APART = 1 << 61


class Place(NamedTuple):
    seed: int
    call: int

    def next(self) -> "Place":
        return Place(self.seed, self.call + 1)


class GpuState(NamedTuple):
    seed: int
    offset: int

    @property
    def is_copy(self) -> bool:
        return bool(self.offset & _COPY)

    @property
    def is_apart(self) -> bool:
        return bool(self.offset & _APART)

    def apart(self, calls: int = 0) -> "GpuState":
        return GpuState(self.seed, _APART | (self.offset + 4 * calls) % _APART)

    @property
    def place(self) -> Place:
        return Place(self.seed, (self.offset >> 2) * (_GATHER if self.is_copy else 1) % _COUNTS)


def cpu_state(generator: Any) -> Tensor:
    state: Tensor = generator.__reduce__()[2][2]
    return state


def place_in(state: Tensor) -> Place:
    """Of a CPU generator's state."""
    seed, _, _, used, low, high, *tag = _CPU.unpack(ctypes.string_at(state.data_ptr(), _CPU.size))
    if used == 0:
        return Place(seed, 0)
    if used == _TABLE and tuple(tag) == _TAG:
        return Place(seed, high << 32 | low)
    # PyTorch's own kernels have drawn from it, as before the level began.
    table = ctypes.string_at(state.data_ptr() + 16, 8 + 8 * _TABLE)
    return Place(seed, int.from_bytes(hashlib.sha256(table).digest()[:7], "little") + (1 << 56))


def move_cpu(generator: Any, state: Tensor, place: Place) -> None:
    """`state` is the generator's, and is overwritten."""
    start = _CPU.pack(place.seed, 1, 1, _TABLE, place.call % 2**32, place.call >> 32, *_TAG)
    ctypes.memmove(state.data_ptr(), start, _CPU.size)
    generator.__setstate__((place.seed, None, state))


def gpu_state(generator: Any) -> GpuState:
    return GpuState(generator.initial_seed(), generator.get_offset())


def gpu_state_in(state: Tensor) -> GpuState:
    return GpuState(*_GPU.unpack(bytes(state.tolist())))


def place_of(generator: Any) -> Place:
    return place_in(cpu_state(generator)) if generator.device.type == "cpu" else gpu_state(generator).place


def gpu_state_at(place: Place, as_copy: bool = False) -> GpuState:
    return GpuState(place.seed, _COPY | (place.call * _SPREAD % _COUNTS) << 2 if as_copy else place.call << 2)


def set_gpu_state(generator: Any, state: GpuState) -> None:
    if generator.initial_seed() == state.seed:
        generator.set_offset(state.offset)
    else:
        generator.__setstate__((state.seed, state.offset, _as_tensor(state)))


def _as_tensor(state: GpuState) -> Tensor:
    return torch.frombuffer(bytearray(_GPU.pack(*state)), dtype=torch.uint8)


def for_device(state: object, device: torch.device) -> object:
    """A state that came from the other kind of generator, as this device's takes it. Any other value stays as it is."""
    if not (isinstance(state, Tensor) and state.is_cpu and state.dtype == torch.uint8 and state.is_contiguous()):
        return state
    if device.type == "cpu" and state.numel() == _GPU.size:
        place = gpu_state_in(state).place
        generator = torch.Generator().manual_seed(place.seed)
        move_cpu(generator, cpu_state(generator), place)
        return cpu_state(generator)
    if device.type == "cuda" and state.numel() == cpu_state(torch.default_generator).numel():
        return _as_tensor(gpu_state_at(place_in(state)))
    return state
