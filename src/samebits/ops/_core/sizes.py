"""Arithmetic on the sizes that kernels are launched with."""

import struct


def float_bits(x: float) -> int:
    """A float64 as a size."""
    return int.from_bytes(struct.pack("<d", x), "little", signed=True)


def blocks(size: int, block: int) -> int:
    return -(-size // block)
