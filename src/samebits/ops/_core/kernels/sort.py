"""A stable radix sort of small keys. It looks at the bits in use only, in a third of the launches of `torch.sort`.

Each pass sorts tiles by one digit, works out where each tile's run of each digit belongs, and moves the runs there.
"""

from __future__ import annotations

import torch
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.launch import Kernel, blocks
from samebits.ops._core.reference import sort as reference

# One warp to a tile: exchanges between warps take several times as long as the rest of a sort.
TILE, WARPS = 1024, 1
_MOST_DIGIT_BITS = 10
# Below this range PyTorch sorts in one block. Above it launches no longer count, and its passes are quicker.
FEWEST_KEYS, _MOST_KEYS = 4097, 1 << 22


@Kernel
def _sort_tiles(
    tiled: tl.tensor, ends: tl.tensor, keys: tl.tensor, count: tl.int64, shift: tl.int64,
    DIGITS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    tile, at = tl.program_id(0), tl.arange(0, TILE)
    live = tile * TILE + at < count.to(tl.int32)
    digit = (tl.load(keys + tile * TILE + at, live) >> shift.to(tl.int32)) & (DIGITS - 1)
    tiled += tile * TILE
    # The position makes each word unique, and so the sort stable.
    tl.store(tiled + at, tl.sort(tl.where(live, digit, DIGITS) * TILE + at))
    tl.debug_barrier()

    # For each digit, the words of that digit or a lower one.
    limit = (tl.arange(0, DIGITS) + 1) * TILE
    below = limit * 0
    for level in tl.static_range(1, 14):
        if TILE >> level > 0:
            below += tl.where(tl.load(tiled + below + (TILE >> level) - 1) < limit, TILE >> level, 0)
    below += (tl.load(tiled + below) < limit).to(tl.int32)
    tl.store(ends + tile * DIGITS + tl.arange(0, DIGITS), below)


@Kernel
def _place_runs(
    shifts: tl.tensor, ends: tl.tensor, tiles: tl.int64, DIGITS: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr
) -> None:
    """For each tile and digit, how far the run moves, less a part common to all tiles, which goes in the last row."""
    digit = tl.program_id(0) * ACROSS + tl.arange(0, ACROSS)
    lower, earlier = digit * 0, digit * 0
    for top in range(0, tiles.to(tl.int32), DOWN):
        tile = top + tl.arange(0, DOWN)[:, None]
        at, live = tile * DIGITS + digit[None, :], tile < tiles
        start = tl.load(ends + at - 1, live & (digit[None, :] > 0), other=0)
        end = tl.load(ends + at, live, other=0)
        tl.store(shifts + at, earlier[None, :] + tl.cumsum(end - start, 0) - end, live)
        lower += tl.sum(start, 0)
        earlier += tl.sum(end - start, 0)
    tl.store(shifts + tiles * DIGITS + digit, lower)


@Kernel
def _move_runs(
    new_keys: tl.tensor, new_order: tl.tensor, keys: tl.tensor, order: tl.tensor, tiled: tl.tensor, shifts: tl.tensor,
    count: tl.int64, tiles: tl.int64, DIGITS: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tile, live = at // TILE, at < count.to(tl.int32)
    word = tl.load(tiled + at, live, other=0)
    digit, old = word // TILE, tile * TILE + word % TILE
    new = at % TILE + tl.load(shifts + tile * DIGITS + digit, live) + tl.load(shifts + tiles * DIGITS + digit, live)
    key = tl.load(keys + old, live)
    if order is not None:
        old = tl.load(order + old, live)
    tl.store(new_keys + new, key, live)
    tl.store(new_order + new, old, live)


@kernel_for(reference.sort_keys)
def sort_keys(keys: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """The keys, from 0 to `largest`, in ascending order, and where each came from."""
    count, bits = keys.size(0), largest.bit_length()
    if not FEWEST_KEYS <= count <= _MOST_KEYS or bits > 2 * _MOST_DIGIT_BITS:
        return reference.sort_keys(keys, largest)
    passes = blocks(bits, _MOST_DIGIT_BITS)
    digit_bits = max(blocks(bits, passes), 8)  # fewer would save nothing, and be compiled anew
    digits, tiles = 1 << digit_bits, blocks(count, TILE)
    sizes = [tiles * TILE, tiles * digits, (tiles + 1) * digits, *[blocks(count, 4) * 4] * (2 * passes - 1)]
    tiled, ends, shifts, *spare = keys.new_empty(sum(sizes), dtype=torch.int32).split(sizes)
    # The order outlives the rest, so it has its own allocation.
    spare.append(keys.new_empty(count, dtype=torch.int32))
    order = None
    for done in range(passes):
        new_keys, new_order = spare[2 * done : 2 * done + 2]
        _sort_tiles(tiles, WARPS, tiled, ends, keys, count, done * digit_bits, digits, TILE)
        _place_runs(digits // 4, 8, shifts, ends, tiles, digits, 512, 4)
        _move_runs(
            blocks(count, 512), 4, new_keys, new_order, keys, order, tiled, shifts, count, tiles, digits, TILE, 512
        )
        keys, order = new_keys, new_order
    return keys[:count], spare[-1]
