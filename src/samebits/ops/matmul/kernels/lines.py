"""Device functions for the `Lines` of `reference/slices.py`. In memory each of its four fields has a row."""

from __future__ import annotations

import triton.language as tl
from triton import jit

from samebits.ops.matmul.reference.slices import MOST_SPREAD

_MOST_SPREAD = tl.constexpr(MOST_SPREAD)


@jit
def takes_chain(
    a_lines: tl.tensor, rows: tl.tensor, r: tl.tensor, b_lines: tl.tensor, columns: tl.tensor, c: tl.tensor
) -> tl.tensor:
    """For a column of row numbers and a row of column numbers. Those past the end stand for the last."""
    left, right = a_lines + tl.minimum(r, rows - 1), b_lines + tl.minimum(c, columns - 1)
    wide = tl.load(left + rows) + tl.load(right + columns) > _MOST_SPREAD
    sparse_row = tl.load(left + 2 * rows) <= 4 * tl.load(right + 3 * columns)
    return wide | sparse_row | (tl.load(right + 2 * columns) <= 4 * tl.load(left + 3 * rows))


@jit
def _extremes(lines: tl.tensor, count: tl.tensor, at: tl.tensor, SIGN: tl.constexpr) -> tl.tuple:
    lines += tl.minimum(at, count - 1)
    spread, terms = tl.max(tl.load(lines + count) * SIGN), tl.min(tl.load(lines + 2 * count) * SIGN)
    return spread * SIGN, terms * SIGN, tl.max(tl.load(lines + 3 * count) * SIGN) * SIGN


@jit
def tile_takes_chain(
    a_lines: tl.tensor, rows: tl.tensor, top: tl.tensor, b_lines: tl.tensor, columns: tl.tensor, first: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, ALL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Whether any element of a tile does. Or with ALL, whether all do for one reason."""
    SIGN: tl.constexpr = -1 if ALL else 1
    a_spread, a_terms, a_rounded = _extremes(a_lines, rows, top + tl.arange(0, ROWS), SIGN)
    b_spread, b_terms, b_rounded = _extremes(b_lines, columns, first + tl.arange(0, COLUMNS), SIGN)
    return (a_spread + b_spread > _MOST_SPREAD) | (a_terms <= 4 * b_rounded) | (b_terms <= 4 * a_rounded)
