"""A stable radix sort of small keys. It looks at the bits in use only, in a third of the launches of `torch.sort`.

Each pass sorts tiles by one digit, works out where each tile's run of each digit belongs, and moves the runs there.
One workspace serves all passes, since an allocation costs the host about as much as a launch.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.deferral import catch_up
from samebits.ops._core.kernels.launch import Kernel
from samebits.ops._core.kernels.terms import assert_in_range, keys
from samebits.ops._core.reference import sort as reference
from samebits.ops._core.reference.terms import key_type

TILE, WARPS = 1024, 4
_MOST_DIGIT_BITS = 10
# Above this, launches no longer count, and PyTorch's passes are quicker.
_MOST_KEYS = 1 << 22
# Up to this many runs, each program finds its own runs' places, which saves a launch.
FEW_RUNS = 1 << 15


@triton.jit
def _parts(work: tl.tensor, tiles: tl.tensor, DIGITS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """After two arrays of keys come the order between passes, the sorted tiles, the runs' ends and their shifts."""
    room = tiles * TILE
    return work + 2 * room, work + 3 * room, work + 4 * room, work + 4 * room + tiles * DIGITS


@triton.jit
def _place_by(kind: tl.tensor, at: tl.tensor) -> tl.tensor:
    """Each place's rank in a stable sort of up to 1,024 kinds from 0 to 3. One word counts the first three kinds."""
    one = tl.where(kind < 3, 1 << 11 * tl.minimum(kind, 2), 0).to(tl.uint32)
    earlier, total = tl.cumsum(one, 0) - one, tl.sum(one)
    zeros, ones, twos = earlier & 2047, earlier >> 11 & 2047, earlier >> 22
    start = tl.where(kind > 0, total & 2047, 0) + tl.where(kind > 1, total >> 11 & 2047, 0)
    rank = tl.where(kind == 0, zeros, tl.where(kind == 1, ones, twos))
    return (start + tl.where(kind < 3, rank, (total >> 22) + at.to(tl.uint32) - zeros - ones - twos)).to(tl.int32)


@Kernel
def _sort_tiles(
    work: tl.tensor, index: tl.tensor,
    count: tl.int64, tiles: tl.int64, side: tl.int64, shift: tl.int64, bits: tl.int64,
    step: tl.int64, size: tl.int64, wrap: tl.int64, DIGITS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The first pass checks the `index`, and copies it to one `side` of the keys."""
    tile, at = tl.program_id(0), tl.arange(0, TILE)
    _, tiled, ends, _ = _parts(work, tiles, DIGITS, TILE)
    live, own = tile * TILE + at < count.to(tl.int32), work + (side * tiles + tile) * TILE + at
    if index is None:
        key = tl.load(own, live)
    else:
        n = tl.load(index + (tile * TILE + at).to(tl.int64) * step, live, other=0).to(tl.int64)
        n = tl.where(n < 0, n + wrap, n)
        valid = live & (n.to(tl.uint64) < size.to(tl.uint64))
        assert_in_range(valid, live)
        key = tl.where(valid, n, size).to(tl.int32)
        tl.store(own, key, live)
    tiled += tile * TILE
    # Two bits at a time, in a loop: `tl.sort` is unrolled, and takes seconds to compile. Dead places stay last.
    word = tl.where(live, (key >> shift.to(tl.int32)) & (DIGITS - 1), 2 * DIGITS - 1) * TILE + at
    for done in range(0, bits.to(tl.int32), 2):
        tl.store(tiled + _place_by(word // TILE % DIGITS >> done & 3, at), word)
        tl.debug_barrier()
        word = tl.load(tiled + at)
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
    work: tl.tensor, tiles: tl.int64, DIGITS: tl.constexpr, TILE: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr
) -> None:
    """For each tile and digit, how far the run moves, less a part common to all tiles, which goes in the last row."""
    _, _, ends, shifts = _parts(work, tiles, DIGITS, TILE)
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


@triton.jit
def _own_shifts(ends: tl.tensor, tile: tl.tensor, tiles: tl.tensor, DIGITS: tl.constexpr) -> tl.tensor:
    """A run follows the earlier tiles' words up to its digit, and the later tiles' words below it."""
    DOWN: tl.constexpr = 4096 // DIGITS
    digit, total = tl.arange(0, DIGITS)[None, :], tl.zeros((DOWN, DIGITS), tl.int32)
    for top in range(0, tiles.to(tl.int32), DOWN):
        other = top + tl.arange(0, DOWN)[:, None]
        last = digit - (other > tile).to(tl.int32)
        total += tl.load(ends + other * DIGITS + last, (other < tiles) & (other != tile) & (last >= 0), other=0)
    return tl.sum(total, 0)


@Kernel
def _move_runs(
    work: tl.tensor, result: tl.tensor, count: tl.int64, tiles: tl.int64, side: tl.int64, later: tl.int64,
    PLACED: tl.constexpr, DIGITS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Moves the keys to their other side. The last pass, which leaves them on side 0, writes the order to `result`."""
    tile, at = tl.program_id(0), tl.arange(0, TILE)
    between, tiled, ends, shifts = _parts(work, tiles, DIGITS, TILE)
    live = tile * TILE + at < count.to(tl.int32)
    word = tl.load(tiled + tile * TILE + at, live, other=0)
    digit, old = word // TILE, tile * TILE + word % TILE
    if PLACED:
        new = at + tl.load(shifts + tile * DIGITS + digit, live) + tl.load(shifts + tiles * DIGITS + digit, live)
    else:
        new = at + tl.gather(_own_shifts(ends, tile, tiles, DIGITS), digit, 0)
    key = tl.load(work + side * tiles * TILE + old, live)
    old = tl.where(later > 0, tl.load(between + old, live & (later > 0)), old)
    tl.store(work + (1 - side) * tiles * TILE + new, key, live)
    tl.store(between + new, old, live & (side == 0))
    tl.store(result + new, old, live & (side == 1))


def _sort(index: Tensor, count: int, step: int, size: int, largest: int, wrap: bool) -> tuple[Tensor, Tensor]:
    bits = largest.bit_length()
    passes = 1 if bits <= _MOST_DIGIT_BITS else 2
    bits = max(-(-bits // passes), 8)  # fewer would save nothing, and be compiled anew
    digits, tiles = 1 << bits, -(-count // TILE)
    work = index.new_empty((4 * TILE + 2 * digits) * tiles + digits, dtype=torch.int32)
    # The order outlives the rest, so it has its own allocation.
    order = index.new_empty(count, dtype=torch.int32)
    for done in range(passes):
        side, placed = (passes - done) % 2, tiles * digits > FEW_RUNS
        _sort_tiles(
            tiles, WARPS, work, None if done else index,
            count, tiles, side, done * bits, bits, step, size, size * wrap, digits, TILE,
        )  # fmt: skip
        if placed:
            _place_runs(digits // 4, 8, work, tiles, digits, TILE, 512, 4)
        _move_runs(tiles, 8, work, order, count, tiles, side, done, placed, digits, TILE)
    return work.narrow(0, 0, count), order


def _suits(count: int, largest: int) -> bool:
    return 0 < count <= _MOST_KEYS and largest < 1 << 2 * _MOST_DIGIT_BITS


@kernel_for(reference.sort_keys)
def sort_keys(keys: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    if _suits(count := keys.size(0), largest):
        return _sort(keys, count, keys.stride(0), largest + 1, largest, False)
    catch_up()
    return reference.sort_keys(keys, largest)


@kernel_for(reference.sort_index)
def sort_index(index: Tensor, size: int, wrap: bool) -> tuple[Tensor, Tensor]:
    """An index out of range gets the key `size`, so that it joins no segment."""
    if _suits(count := index.size(1), size):
        return _sort(index, count, index.stride(1), size, size, wrap)
    return sort_keys(keys(index, size, wrap, key_type(size)), size)
