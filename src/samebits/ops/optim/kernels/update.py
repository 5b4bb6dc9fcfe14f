"""A step of an optimizer for many tensors, in one launch and one pass over their memory."""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import accumulator_of, store_rounded, widen
from samebits.ops._core.kernels.elementary import in_triton
from samebits.ops._core.kernels.launch import Kernel, float_bits
from samebits.ops.optim import formulas
from samebits.ops.optim.reference import update as reference
from samebits.ops.optim.reference.update import MOST_NUMBERS, MOST_RATES, MOST_STATES, Kind, Row
from samebits.ops.optim.tables import WIDTH, padded, table_of

# The elements of a program and of one of its rounds. They move no bit.
CHUNK, TILE, WARPS = 16384, 1024, 4

_adam, _sgd = in_triton(formulas.adam), in_triton(formulas.sgd)


@triton.jit
def _place(
    like: tl.tensor, address: tl.tensor, at: tl.tensor, TILE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:  # fmt: skip
    start = (address + at * (like.dtype.element_ty.primitive_bitwidth // 8)).to(like.dtype)
    if ALIGNED:
        start = tl.multiple_of(start, 16)
    return start + tl.arange(0, TILE)


@triton.jit
def _round(
    weight: tl.tensor, gradient: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor,
    addresses: tl.tuple, at: tl.tensor, mask: tl.tensor, rates: tl.tuple, n: tl.tuple,
    KIND: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """A tile without a mask is aligned."""
    weights = _place(weight, addresses[0], at, TILE, mask is None)
    x = widen(tl.load(weights, mask))
    slope = widen(tl.load(_place(gradient, addresses[1], at, TILE, mask is None), mask))
    one, three = tl.zeros_like(x), tl.zeros_like(x)
    if first is not None:
        firsts = _place(first, addresses[2], at, TILE, mask is None)
        one = widen(tl.load(firsts, mask))
    if third is not None:
        thirds = _place(third, addresses[4], at, TILE, mask is None)
        three = widen(tl.load(thirds, mask))
    if KIND == "adam":
        seconds = _place(second, addresses[3], at, TILE, mask is None)
        two = widen(tl.load(seconds, mask))
        x, one, two, three = _adam(
            x, slope, one, two, three, rates[0], rates[1], rates[2], n[0], n[1], n[2], n[3], n[4], n[5], n[6]
        )
        store_rounded(seconds, two, mask)
    else:
        x, one = _sgd(x, slope, one, rates[0], n[0], n[1], n[2], n[3], n[4], n[5])
    store_rounded(weights, x, mask)
    if first is not None:
        store_rounded(firsts, one, mask)
    if third is not None:
        store_rounded(thirds, three, mask)


@Kernel
def _update(
    weight: tl.tensor, gradient: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor,
    size: tl.tensor, shrink: tl.tensor, root: tl.tensor, table: tl.tensor, skip: tl.tensor, rows: tl.int64,
    n0: tl.int64, n1: tl.int64, n2: tl.int64, n3: tl.int64, n4: tl.int64, n5: tl.int64, n6: tl.int64,
    KIND: tl.constexpr, CHUNK: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """The first five tensors only give their types: the table has the addresses."""
    program = tl.program_id(0).to(tl.int64)
    row, above = tl.zeros_like(program), rows.to(tl.int64)
    while above - row > 1:
        middle = (row + above) // 2
        begun = tl.load(table + middle * WIDTH) <= program
        row, above = tl.where(begun, middle, row), tl.where(begun, above, middle)
    own = table + row * WIDTH
    at = (program - tl.load(own)) * CHUNK
    end = tl.minimum(at + CHUNK, tl.load(own + 1))
    if skip is not None:
        end = tl.where(tl.load(skip) == 0, end, at)
    addresses = tl.load(own + 2), tl.load(own + 3), tl.load(own + 4), tl.load(own + 5), tl.load(own + 6)
    if KIND == "adam":
        rates = tl.load(size + row), tl.load(shrink + row), tl.load(root + row)
    else:
        rates = (tl.load(size + row),)
    n = (
        accumulator_of(n0, size), accumulator_of(n1, size), accumulator_of(n2, size), accumulator_of(n3, size),
        accumulator_of(n4, size), accumulator_of(n5, size), accumulator_of(n6, size),
    )  # fmt: skip
    # A gradient that is a view of one of DDP's buckets may begin anywhere.
    aligned = (addresses[0] | addresses[1] | addresses[2] | addresses[3] | addresses[4]) & 15 == 0
    while aligned & (at + TILE <= end):
        _round(weight, gradient, first, second, third, addresses, at, None, rates, n, KIND, TILE)
        at += TILE
    while at < end:
        mask = tl.arange(0, TILE) < (end - at).to(tl.int32)
        _round(weight, gradient, first, second, third, addresses, at, mask, rates, n, KIND, TILE)
        at += TILE


@kernel_for(reference.update)
def update(kind: Kind, rows: list[Row], rates: Sequence[Tensor], numbers: Sequence[float], skip: Tensor | None) -> None:
    table, programs = table_of(rows, CHUNK)
    tensors = *padded(rows[0], 2 + MOST_STATES), *padded(rates, MOST_RATES), table, skip
    bits = [float_bits(x or 0) for x in padded(numbers, MOST_NUMBERS)]
    _update(programs, WARPS, *tensors, len(rows), *bits, kind, CHUNK, TILE, WIDTH)
