"""The constants and structures that fix the order of additions. Changing one changes bits."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

Reduce = Literal["sum", "mean", "prod", "amax", "amin", "last"]

# What becomes of a destination's old value: it counts as a term, it stays only where no term arrives,
# or it was never initialised and reads as zero.
Old = Literal["include", "exclude", "zero"]

# Terms in one chunk of a segment.
CHUNK = 256
LANED_CHUNK = 1024

# Interleaved accumulators for a row of a sparse matrix-vector product. Its chunks are LANED_CHUNK long.
LANES = 8


class Segments(NamedTuple):
    """Terms grouped by destination: segment s holds the terms `order[offsets[s]:offsets[s + 1]]`."""

    offsets: Tensor
    terms: int
    order: Tensor | None = None  # None: the terms are stored in that order
    rows: Tensor | None = None  # None: segment s goes to row s


def chunk_length(lanes: int) -> int:
    return CHUNK if lanes == 1 else LANED_CHUNK


def add_pairs(lanes: Tensor) -> Tensor:
    """Add neighbours along dimension 1, a power of two long, until one is left."""
    while lanes.size(1) > 1:
        lanes = lanes[:, 0::2] + lanes[:, 1::2]
    return lanes[:, 0]


def accumulator(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128 if dtype == torch.complex128 else torch.complex64
    return torch.int64 if not dtype.is_floating_point else torch.float64 if dtype == torch.float64 else torch.float32


def bin_span(terms: int) -> int:
    """Exponents per fixed-point bin, so that `terms` shifted 24-bit mantissas cannot overflow an int64."""
    return 16 if terms <= 1 << 24 else 8 if terms <= 1 << 32 else 4
