"""The forward pass of pooling, to the bits of `reference.pools`. A thread takes an output."""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels.arithmetic import as_index, divide, store_rounded, widen
from samebits.ops._core.kernels.launch import Kernel, blocks
from samebits.ops.conv.kernels.windows import quotient, within
from samebits.ops.pooling.reference import pools as reference
from samebits.ops.pooling.reference.pools import Pooling, Window

BLOCK, WARPS = 256, 4


@triton.jit
def _span(
    rest: tl.tensor, numbers: tl.tuple, USED: tl.constexpr, ADAPTIVE: tl.constexpr, WIDE: tl.constexpr
) -> tl.tuple:
    """Takes an axis off `rest`. Then the window's start, its end within the input, and its length with padding."""
    start, end, padded = 0, as_index(numbers[0], WIDE), 1
    if USED:
        size, outputs, before = end, as_index(numbers[1], WIDE), as_index(numbers[2], WIDE)
        above = quotient(rest, outputs)
        j, rest = rest - above * outputs, above
        if ADAPTIVE:
            start, end = quotient(j * size, outputs), quotient((j + 1) * size - 1, outputs) + 1
        else:
            start = j * as_index(numbers[3], WIDE) - before
            end = start + as_index((numbers[4] - 1) * numbers[5] + 1, WIDE)
        end, padded = tl.minimum(end, size), tl.minimum(end, size + before) - start
    return rest, start, end, padded


@Kernel
def _pool(
    out: tl.tensor, winners: tl.tensor, x: tl.tensor, count: tl.int64, inner: tl.int64, divisor: tl.int64,
    a0: tl.int64, a1: tl.int64, a2: tl.int64, a3: tl.int64, a4: tl.int64, a5: tl.int64,
    b0: tl.int64, b1: tl.int64, b2: tl.int64, b3: tl.int64, b4: tl.int64, b5: tl.int64,
    c0: tl.int64, c1: tl.int64, c2: tl.int64, c3: tl.int64, c4: tl.int64, c5: tl.int64,
    HOW: tl.constexpr, ADAPTIVE: tl.constexpr, RANK: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at, inner = as_index(tl.program_id(0), WIDE) * BLOCK + tl.arange(0, BLOCK), as_index(inner, WIDE)
    live, rest = at < as_index(count, WIDE), quotient(at, inner)
    channel = at - rest * inner
    rest, start2, end2, padded2 = _span(rest, (c0, c1, c2, c3, c4, c5), True, ADAPTIVE, WIDE)
    rest, start1, end1, padded1 = _span(rest, (b0, b1, b2, b3, b4, b5), RANK > 1, ADAPTIVE, WIDE)
    rest, start0, end0, padded0 = _span(rest, (a0, a1, a2, a3, a4, a5), RANK > 2, ADAPTIVE, WIDE)
    origin = rest * as_index(a0 * b0 * c0, WIDE) * inner + channel

    total, winner = widen(tl.zeros((BLOCK,), x.dtype.element_ty)), at * 0 - 1
    if HOW == "max":
        total -= float("inf")
    for tap0 in range(as_index(a4, WIDE)):
        p0 = start0 + tap0 * as_index(a5, WIDE)
        for tap1 in range(as_index(b4, WIDE)):
            p1 = start1 + tap1 * as_index(b5, WIDE)
            meets = live & within(p0, end0) & within(p1, end1)
            line = (p0 * as_index(b0, WIDE) + p1) * as_index(c0, WIDE)
            for tap2 in range(as_index(c4, WIDE)):
                p2 = start2 + tap2 * as_index(c5, WIDE)
                inside = meets & within(p2, end2)
                value = widen(tl.load(x + (origin + (line + p2) * inner), inside, other=0))
                if HOW == "max":
                    takes = inside & ((value > total) | (value != value) | (winner < 0))
                    total, winner = tl.where(takes, value, total), tl.where(takes, line + p2, winner)
                else:
                    # No total is -0, so adding the +0 of a tap outside changes nothing.
                    total += value

    if HOW == "max":
        tl.store(winners + at, winner.to(tl.int64), live)
    else:
        if HOW == "scaled":
            terms = divisor + at * 0
        elif HOW == "padded_average":
            terms = padded0 * padded1 * padded2
        else:
            terms = (end0 - tl.maximum(start0, 0)) * (end1 - tl.maximum(start1, 0)) * (end2 - tl.maximum(start2, 0))
        total = divide(total, terms.to(total.dtype))
    store_rounded(out + at, total, live)


@kernel_for(reference.pool)
def pool(
    out: Tensor, winners: Tensor | None, x: Tensor,
    how: Pooling, adaptive: bool, windows: Sequence[Window], divisor: int,
) -> None:  # fmt: skip
    numbers = reference.numbers(windows)
    wide = max(out.numel(), x.numel(), *numbers, *(w.size * w.outputs * adaptive for w in windows)) >= 2**29
    _pool(
        blocks(out.numel(), BLOCK), WARPS, out, winners, x, out.numel(), out.size(-1), divisor, *numbers,
        how, adaptive, len(windows), wide, BLOCK,
    )  # fmt: skip
