"""The 64-bit digest of a run of bytes.

The bytes are padded with zeros to whole blocks and cut into chunks. The digest is the sum of
XXH3-64(chunk i) * (2i + 1) modulo 2**64: a CPU runs it at XXH3's speed, and a GPU takes the chunks in any order. The
length is not part of it.
"""

import ctypes
import sys

from xxhash import xxh3_64_intdigest

BLOCK = 1024
CHUNK = 32 * BLOCK
MASK = 2**64 - 1

_ZEROS = memoryview(bytes(BLOCK))
# Slicing one view of the address space is several times quicker than getting a buffer from a tensor.
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize // 2)).from_address(1))


def digest_at(address: int, size: int) -> int:
    """The digest of `size` bytes of this process's memory."""
    start = address - 1
    total, factor, end = 0, 1, start + size
    while end - start > CHUNK:
        total += xxh3_64_intdigest(_MEMORY[start : start + CHUNK]) * factor
        start, factor = start + CHUNK, factor + 2
    last = b"".join((_MEMORY[start:end], _ZEROS[size % BLOCK :])) if size % BLOCK else _MEMORY[start:end]
    return (total + xxh3_64_intdigest(last) * factor) & MASK if size else 0
