"""Chooses the shape of a product's tiles, which moves no bit. There are few, since each is compiled on first use."""

from functools import cache
from typing import NamedTuple

import torch

from samebits.ops._core.sizes import blocks


class Tile(NamedTuple):
    rows: int
    columns: int
    step: int
    stages: int
    warps: int
    # For `copied_tiles`: the nanoseconds that 16 terms take on an H200.
    cost: int = 0


class Gpu(NamedTuple):
    multiprocessors: int
    hopper: bool


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu(2, True)  # Triton's interpreter, where small products should reach every tile
    found = torch.cuda.get_device_properties(device)
    return Gpu(found.multi_processor_count, torch.version.hip is None and found.major == 9)


def count(tile: Tile, rows: int, columns: int) -> int:
    return blocks(rows, tile.rows) * blocks(columns, tile.columns)


# These fit the shared memory of every GPU that gets them. The narrow ones are for a right factor of a few columns.
_HALF = Tile(128, 128, 32, 4, 4), Tile(64, 64, 64, 4, 4), Tile(64, 16, 64, 6, 4)
_TF32 = Tile(128, 128, 32, 3, 8), Tile(64, 64, 32, 4, 4), Tile(64, 16, 64, 4, 4)
_FMA = (
    Tile(64, 64, 16, 4, 4),
    Tile(64, 32, 32, 3, 4),
    Tile(32, 16, 32, 4, 2),
    Tile(64, 4, 32, 4, 2),
    Tile(32, 2, 32, 4, 2),
)
_SCALAR = Tile(32, 32, 1, 1, 4), Tile(32, 4, 1, 1, 2)
_BY_UNIT = {"half": _HALF, "tf32": _TF32, "fma": _FMA, "scalar": _SCALAR}
# For slices, whose three sums fill the registers. The first needs Hopper's shared memory.
_SLICED = Tile(128, 128, 64, 4, 8), Tile(64, 64, 64, 3, 4), Tile(64, 16, 64, 4, 4)
_SLICED_AS_FLOATS = Tile(32, 32, 16, 2, 4)
# The lines, terms and warps of a program that cuts slices, where terms are dense in memory and where lines are.
CUT_ALONG, CUT_ACROSS = (4, 512, 4), (16, 256, 8)

# Shared memory holds the first two only if the copy engine stores their results.
_COPIED_OUT = Tile(128, 256, 64, 4, 8, cost=161), Tile(128, 128, 64, 5, 4, cost=86)
_STORED = (Tile(128, 128, 64, 4, 8, cost=95),)
_COPIED = (
    Tile(64, 128, 128, 4, 4, cost=55),
    Tile(64, 64, 128, 6, 4, cost=37),
    Tile(64, 32, 256, 4, 4, cost=29),
    Tile(64, 16, 256, 5, 4, cost=24),
)


def tile_for(unit: str, gpu: Gpu, matrices: int, rows: int, columns: int) -> Tile:
    """The largest that is more than half full and gives most multiprocessors work."""
    *larger, least = _BY_UNIT[unit]
    wanted = gpu.multiprocessors * 3 // 4
    for tile, after in zip(larger, [*larger[1:], least], strict=True):
        # The narrowest are never taken just to make more programs.
        last = after is least or after.columns < 16
        if columns > after.columns and (last or matrices * count(tile, rows, columns) >= wanted):
            return tile
    return least


def sliced_tile_for(gpu: Gpu, old: bool, matrices: int, rows: int, columns: int) -> Tile:
    large, middle, least = _SLICED
    if old:
        return _SLICED_AS_FLOATS
    if (
        gpu.hopper
        and columns > middle.columns
        and matrices * count(large, rows, columns) >= gpu.multiprocessors * 3 // 4
    ):
        return large
    return middle if columns > least.columns else least


def copied_tile_for(gpu: Gpu, rows: int, columns: int, copies_out: bool) -> Tile:
    """The one whose last round of tiles ends first."""
    tiles = *(_COPIED_OUT if copies_out else _STORED), *_COPIED
    return min(tiles, key=lambda tile: blocks(count(tile, rows, columns), gpu.multiprocessors) * tile.cost)
