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


class Gpu(NamedTuple):
    multiprocessors: int
    # Others have less shared memory, or tensor cores that keep up with smaller tiles.
    hopper: bool


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu(132, True)  # Triton's interpreter
    found = torch.cuda.get_device_properties(device)
    return Gpu(found.multi_processor_count, torch.version.hip is None and found.major == 9)


def count(tile: Tile, rows: int, columns: int) -> int:
    return blocks(rows, tile.rows) * blocks(columns, tile.columns)


def _first_that_fills(tiles: tuple[Tile, ...], matrices: int, rows: int, columns: int, least: int) -> Tile:
    for tile in tiles[:-1]:
        if 2 * rows > tile.rows and 2 * columns > tile.columns and matrices * count(tile, rows, columns) >= least:
            return tile
    return tiles[-1]


_HOPPER_HALF = (Tile(128, 256, 64, 4, 8), Tile(128, 128, 64, 5, 8), Tile(64, 64, 128, 5, 4), Tile(16, 32, 256, 5, 4))
_HALF = (Tile(128, 128, 32, 4, 4), Tile(64, 64, 64, 4, 4), Tile(16, 32, 128, 4, 4))
_TF32 = (Tile(128, 128, 32, 3, 8), Tile(64, 64, 32, 4, 4), Tile(16, 32, 64, 4, 4))
_FMA = (Tile(128, 128, 16, 3, 8), Tile(64, 64, 16, 3, 4), Tile(64, 16, 16, 4, 2), Tile(64, 4, 16, 4, 2))
_SCALAR = (Tile(64, 64, 1, 1, 4), Tile(16, 16, 1, 1, 2))


def tile_for(unit: str, gpu: Gpu, matrices: int, rows: int, columns: int) -> Tile:
    tiles = {"half": _HOPPER_HALF if gpu.hopper else _HALF, "tf32": _TF32, "fma": _FMA, "scalar": _SCALAR}[unit]
    return _first_that_fills(tiles, matrices, rows, columns, gpu.multiprocessors * 3 // 4)
