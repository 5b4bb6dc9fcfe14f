"""`reference.sketch` on a GPU, in one pass. Each program leaves a row of sums, and the host adds the rows up."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.kernels.launch import Kernel, blocks
from samebits.ops.digest.reference.sketch import BUCKETS, FIRST, MASKED, SECOND, TILE, TURNS

# The buckets, the squares and the bits seen.
WIDTH = BUCKETS + 2
MOST_PROGRAMS = 8 * TURNS
_WARPS = 4
_FIRST, _SECOND, _MASKED = tl.constexpr(FIRST), tl.constexpr(SECOND), tl.constexpr(MASKED)


@triton.jit
def _mixed(numbers: tl.tensor) -> tl.tensor:
    numbers = numbers.to(tl.uint32) * _FIRST
    return (numbers ^ (numbers >> 15)) * _SECOND


@triton.jit
def _either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit
def _take(
    x: tl.tensor, places: tl.tensor, sums: tl.tensor, squares: tl.tensor, seen: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
    x = tl.where(x <= _MASKED, 0.0, x)
    seen |= tl.full(seen.shape, 1, tl.uint32) << (_mixed(x.to(tl.float32).to(tl.uint32, bitcast=True)) >> 27)
    wide = tl.where(_mixed(places) >> 31 == 1, -x, x).to(tl.float64)
    return sums + wide, squares + wide * wide, seen


@Kernel
def _sketch_tiles(
    rows: tl.tensor, x: tl.tensor, count: tl.int64, stride: tl.int64, first_row: tl.int64,
    TILE: tl.constexpr, TURNS: tl.constexpr, BUCKETS: tl.constexpr,
) -> None:  # fmt: skip
    program, lane = tl.program_id(0), tl.arange(0, TILE)
    sums, squares = tl.zeros((TILE,), tl.float64), tl.zeros((TILE,), tl.float64)
    seen = tl.full((TILE,), 1, tl.uint32)
    tile = program.to(tl.int64) * stride
    while tile < count // TILE:
        places = tile * TILE + lane
        sums, squares, seen = _take(tl.load(x + places), places, sums, squares, seen)
        tile += tl.num_programs(0) * stride
    # The tile that the end cuts short, if it is this program's.
    places = tile * TILE + lane
    sums, squares, seen = _take(tl.load(x + places, places < count, 0.0), places, sums, squares, seen)

    row = rows + (first_row + program) * (BUCKETS + 2)
    turn = (_mixed(program % TURNS) >> 29).to(tl.int32)
    tl.store(row + (tl.arange(0, BUCKETS) + turn) % BUCKETS, tl.sum(tl.reshape(sums, (TILE // BUCKETS, BUCKETS)), 0))
    tl.store(row + BUCKETS, tl.sum(squares, 0))
    tl.store(row + BUCKETS + 1, tl.reduce(seen, 0, _either).to(tl.float64))


def sketch_into(rows: Tensor, first_row: int, x: Tensor, stride: int) -> int:
    """Sketch a contiguous tensor into float64 rows of `WIDTH`. Returns how many it takes, at most `MOST_PROGRAMS`."""
    tiles = blocks(x.numel(), TILE * stride)
    # With a multiple of `TURNS`, all of a program's tiles have one rotation.
    programs = min(tiles, TURNS * blocks(tiles, 32 * TURNS), MOST_PROGRAMS)
    _sketch_tiles(programs, _WARPS, rows, x, x.numel(), stride, first_row, TILE, TURNS, BUCKETS)
    return programs
