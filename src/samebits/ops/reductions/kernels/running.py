"""`reference.running`. Sums of rows longer than a tile take three launches: totals of tiles, their scan, the rest."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import widen
from samebits.ops._core.kernels.launch import Kernel, blocks
from samebits.ops.reductions.kernels.tiles import store_result
from samebits.ops.reductions.reference import running as reference
from samebits.ops.reductions.reference.running import Running, digits_of
from samebits.ops.reductions.rows import around

# The longest row that a tile serves, then its rows and terms. None moves a bit.
_TILES = (32, 32, 32), (256, 4, 256), (None, 1, 1024)


@triton.jit
def _parts(term: tl.tuple, digit: tl.tensor) -> tl.tensor:
    mantissa, position, negative = term
    shift = position - digit * 32
    right, left = tl.minimum(tl.maximum(-shift, 0), 63), tl.minimum(tl.maximum(shift, 0), 32)
    parts = ((mantissa >> right.to(tl.int64)) << left.to(tl.int64)) & 0xFFFFFFFF
    return tl.where(negative, -parts, parts)


@Kernel
def _running_sum(
    out: tl.tensor, x: tl.tensor, carries: tl.tensor, rows: tl.int64, terms: tl.int64, totals_only: tl.int64,
    DIGITS: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr, TERMS: tl.constexpr,
) -> None:  # fmt: skip
    """`carries` is [rows, tiles, SLOTS]. The slot after the digits counts infinities, of each sign in one half."""
    WIDE: tl.constexpr = x.dtype.element_ty == tl.float64
    FRACTION: tl.constexpr = 52 if WIDE else 23
    TOP: tl.constexpr = 2047 if WIDE else 255
    program, slot = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS)
    row = program // tl.cdiv(terms, TERMS) * ROWS + tl.arange(0, ROWS)[:, None]
    at = program % tl.cdiv(terms, TERMS) * TERMS + tl.arange(0, TERMS)[None, :]
    offsets, inside = row * terms + at, (row < rows) & (at < terms)
    values = widen(tl.load(x + offsets, inside, other=0))
    bits = values.to(tl.int64 if WIDE else tl.int32, bitcast=True)
    field = (bits >> FRACTION).to(tl.int32) & TOP
    mantissa = (bits & ((1 << FRACTION) - 1)).to(tl.int64) | ((field > 0).to(tl.int64) << FRACTION)
    mantissa, position = tl.where(field == TOP, 0, mantissa), tl.maximum(field, 1) - 1
    term = mantissa, position, bits < 0
    # A NaN counts as both.
    special = tl.where(field == TOP, (~(values < 0)).to(tl.int64) + ((~(values > 0)).to(tl.int64) << 32), 0)
    lowest = tl.min(tl.where(mantissa != 0, position // 32, DIGITS))
    highest = tl.max(tl.where(mantissa != 0, (position + FRACTION) // 32, -1))

    if carries is not None and totals_only != 0:
        totals = tl.where(slot == DIGITS, tl.sum(special), 0)
        for digit in range(lowest, highest + 1):
            totals = tl.where(slot == digit, tl.sum(_parts(term, digit)), totals)
        tl.store(carries + program * SLOTS + slot, totals)
    else:
        if carries is not None:
            used = (tl.load(carries + program * SLOTS + slot) != 0) & (slot < DIGITS)
            lowest = tl.minimum(lowest, tl.min(tl.where(used, slot, DIGITS)))
            highest = tl.maximum(highest, tl.max(tl.where(used, slot, -1)))
        total = tl.zeros((ROWS, TERMS), tl.float64)
        for done in range(highest + 1 - lowest):
            digit = highest - done
            sums = tl.cumsum(_parts(term, digit), 1)
            if carries is not None:
                sums += tl.load(carries + program * SLOTS + digit)
            # The digit's unit in two factors, since it may be subnormal.
            half = ((digit * 16 + (1023 - 537 if WIDE else 1023 - 74)).to(tl.int64) << 52).to(tl.float64, bitcast=True)
            total += sums.to(tl.float64) * (half if WIDE else half * 0.5) * half
        if tl.max(field) == TOP:
            special = tl.cumsum(special, 1)
        if carries is not None:
            special += tl.load(carries + program * SLOTS + DIGITS)
        infinite = tl.where(special & 0xFFFFFFFF != 0, float("inf"), 0) - tl.where(special >> 32 != 0, float("inf"), 0)
        store_result(out + offsets, tl.where(special == 0, total, infinite.to(tl.float64)), inside)


@Kernel
def _before_each_tile(carries: tl.tensor, tiles: tl.int64, SLOTS: tl.constexpr, TILES: tl.constexpr) -> None:
    own = carries + tl.program_id(0).to(tl.int64) * tiles * SLOTS + tl.arange(0, SLOTS)[None, :]
    before = tl.zeros((1, SLOTS), tl.int64)
    for first in range(0, tiles, TILES):
        tile = first + tl.arange(0, TILES)[:, None]
        totals = tl.load(own + tile * SLOTS, tile < tiles, other=0)
        tl.store(own + tile * SLOTS, before + tl.cumsum(totals, 0) - totals, tile < tiles)
        before += tl.sum(totals, 0, keep_dims=True)


@kernel_for(reference.running_sum)
def running_sum(out: Tensor, x: Tensor) -> None:
    (rows, terms), digits = x.shape, digits_of(x.dtype)
    height, width = next(tile for most, *tile in _TILES if most is None or terms <= most)
    tiles, slots, carries = blocks(terms, width), 1 << digits.bit_length(), None
    programs, constants = blocks(rows, height) * tiles, (digits, slots, height, width)
    if tiles > 1:
        carries = x.new_empty(programs * slots, dtype=torch.int64)
        _running_sum(programs, 4, out, x, carries, rows, terms, 1, *constants)
        _before_each_tile(rows, 8, carries, tiles, slots, 4096 // slots)
    _running_sum(programs, 4, out, x, carries, rows, terms, 0, *constants)


@Kernel
def _in_order(
    out: tl.tensor, x: tl.tensor, rows: tl.int64, inner: tl.int64, terms: tl.int64,
    outer_step: tl.int64, inner_step: tl.int64, step: tl.int64,
    KIND: tl.constexpr, EACH: tl.constexpr, ROWS: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """A thread for each row. A log's total is `total + log1p(rest)`, where `total` is the greatest term so far."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    start, live = row // inner * outer_step + row % inner * inner_step, row < rows
    NOTHING: tl.constexpr = 1.0 if KIND == "product" else float("-inf")
    total, rest = tl.full((ROWS,), NOTHING, tl.float64), tl.zeros((ROWS,), tl.float64)
    for first in range(0, terms, UNROLL):
        found = ()
        for k in tl.static_range(UNROLL):
            loaded = tl.load(x + start + (first + k) * step, live & (first + k < terms), other=NOTHING)
            found += (widen(loaded).to(tl.float64),)
        for k in tl.static_range(UNROLL):
            term = found[k]  # type: ignore[var-annotated]
            if KIND == "product":
                total *= term
                result = total
            else:
                leads = term > total
                share = tl.where(term == float("-inf"), 0, tl.exp(tl.where(term == total, 0, -tl.abs(term - total))))
                rest, total = tl.where(leads, (1 + rest) * share, rest + share), tl.where(leads, term, total)
                # log1p: the quotient restores what the addition rounded away.
                result = total + (tl.log(1 + rest) + (rest - ((1 + rest) - 1)) / (1 + rest))
            if EACH:
                store_result(out + start + (first + k) * step, result, live & (first + k < terms))
    if not EACH:
        store_result(out + row, total, live)


@kernel_for(reference.in_order)
def in_order(out: Tensor, x: Tensor, dim: int, kind: Running, each: bool) -> None:
    view = around(x, dim)
    outer, inner, terms = view.shape
    unroll = 16 if kind == "product" else 2
    _in_order(blocks(outer * inner, 64), 2, out, x, outer * inner, inner, terms, *view.stride(), kind, each, 64, unroll)
