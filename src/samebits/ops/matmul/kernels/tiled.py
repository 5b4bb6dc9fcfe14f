"""The kernels of a product. `product.py` chooses among them."""

from __future__ import annotations

import triton.language as tl

from samebits.ops._core.kernels.arithmetic import accumulator_of, aligned, widen
from samebits.ops._core.kernels.launch import DotKernel, Kernel
from samebits.ops.matmul.kernels.steps import (
    accumulate,
    finish_tile,
    narrow,
    place,
    start_of,
    sum_terms,
    with_bias,
)


@DotKernel
def product_tiles(
    out: tl.tensor, a: tl.tensor, b: tl.tensor, bias: tl.tensor,
    rows: tl.int64, columns: tl.int64, inner: tl.int64, span: tl.int64, skip: tl.int64,
    a_batch: tl.int64, a_line: tl.int64, b_batch: tl.int64, b_line: tl.int64,
    A_INNER_LAST: tl.constexpr, A_VECTOR: tl.constexpr, B_INNER_LAST: tl.constexpr, B_VECTOR: tl.constexpr,
    TRANSPOSED: tl.constexpr, OUT_VECTOR: tl.constexpr, UNIT: tl.constexpr, SEGMENT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """`a @ b` for each matrix of a batch, into a dense `out`, which if TRANSPOSED holds the transposes.

    An operand's last dimension in memory is dense, and `line` is the stride of the other. Matrix i takes up to `span`
    of the terms that are left after `i * skip`, so a batch may also be the segments of one product.
    """
    down, across = tl.cdiv(rows, ROWS).to(tl.int32), tl.cdiv(columns, COLUMNS).to(tl.int32)
    matrix = (tl.program_id(0) // (down * across)).to(tl.int64)
    row, column = place(tl.program_id(0) % (down * across), down, across)
    top, first = row.to(tl.int64) * ROWS, column.to(tl.int64) * COLUMNS
    height, width = tl.minimum(rows - top, ROWS).to(tl.int32), tl.minimum(columns - first, COLUMNS).to(tl.int32)
    count = tl.minimum(inner - matrix * skip, span).to(tl.int32)
    r, c, k = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :], tl.arange(0, STEP)

    a_line, b_line = aligned(a_line, A_VECTOR), aligned(b_line, B_VECTOR)
    a, b = a + matrix * aligned(a_batch, A_VECTOR), b + matrix * aligned(b_batch, B_VECTOR)
    if A_INNER_LAST:
        left, in_a, a_count = a + (top + r) * a_line + k[None, :], r < height, aligned(count, A_VECTOR)
    else:
        left, in_a, a_count = a + k[None, :] * a_line + (top + r), r < aligned(height, A_VECTOR), count
    if B_INNER_LAST:
        right, in_b, b_count = b + (first + c) * b_line + k[:, None], c < width, aligned(count, B_VECTOR)
    else:
        right, in_b, b_count = b + k[:, None] * b_line + (first + c), c < aligned(width, B_VECTOR), count

    a_step, b_step = 1 if A_INNER_LAST else a_line, 1 if B_INNER_LAST else b_line
    # Even one segment is added to +0. A sum that underflowed to -0 must not tell whether zeros followed it.
    total = tl.zeros((ROWS, COLUMNS), tl.float64 if a.dtype.element_ty == tl.float64 else tl.float32)
    if SEGMENT > 0:
        for start in range(0, count, SEGMENT):
            total += sum_terms(
                left + start * a_step, in_a, a_count - start, a_step,
                right + start * b_step, in_b, b_count - start, b_step,
                tl.minimum(count - start, SEGMENT), total.dtype, UNIT, STAGES,
            )  # fmt: skip
    else:
        total += sum_terms(left, in_a, a_count, a_step, right, in_b, b_count, b_step, count, total.dtype, UNIT, STAGES)

    out += matrix * aligned(rows * columns, OUT_VECTOR)
    finish_tile(out, total, bias, rows, columns, top, first, TRANSPOSED, OUT_VECTOR)


@Kernel
def finish_product(
    out: tl.tensor, parts: tl.tensor, addend: tl.tensor,
    size: tl.int64, segments: tl.int64, rows: tl.int64, columns: tl.int64,
    addend_batch: tl.int64, addend_row: tl.int64, addend_column: tl.int64, beta: tl.int64, alpha: tl.int64,
    SCALED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Add up each element's segments in order, then scale the sum and join the addend."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    total = tl.zeros((BLOCK,), parts.dtype.element_ty)
    for done in range(0, segments, 8):
        # Eight loads are in flight at once.
        for i in tl.static_range(8):
            total += tl.load(parts + (done + i) * size + at, inside & (done + i < segments), other=0)
    if SCALED:
        total *= accumulator_of(alpha, parts)
    if addend is not None:
        line = at // columns
        addend += line // rows * addend_batch + line % rows * addend_row + at % columns * addend_column
        if SCALED:
            total += widen(tl.load(addend, inside)) * accumulator_of(beta, parts)
        else:
            total = with_bias(total, tl.load(addend, inside), out)
    tl.store(out + at, narrow(total, out), inside)


@DotKernel
def copied_tiles(
    out: tl.tensor, a: tl.tensor_descriptor, b: tl.tensor_descriptor, halves: tl.tensor_descriptor, bias: tl.tensor,
    rows: tl.int64, columns: tl.int64, inner: tl.int64,
    A_INNER_LAST: tl.constexpr, B_INNER_LAST: tl.constexpr, TRANSPOSED: tl.constexpr, OUT_VECTOR: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """`product_tiles` for one segment in a half type, fed by Hopper's copy engine.

    A program takes several tiles, and loads the next while it ends one. If `halves` describes `out`, the copy engine
    stores them too: half a tile at a time, which leaves shared memory for one more stage.
    """
    down, across = tl.cdiv(rows.to(tl.int32), ROWS), tl.cdiv(columns.to(tl.int32), COLUMNS)
    # A tile can start anywhere along a side that is dense in neither its factor nor the result.
    ROWS_MOVE: tl.constexpr = A_INNER_LAST and not TRANSPOSED
    COLUMNS_MOVE: tl.constexpr = B_INNER_LAST and TRANSPOSED
    # The end of a tile has a counter of its own, or the two loops could not be pipelined as one.
    ended = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True, num_stages=STAGES):
        row, column = place(tile, down, across)
        r, c = start_of(row, rows, ROWS, ROWS_MOVE), start_of(column, columns, COLUMNS, COLUMNS_MOVE)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in tl.range(tl.cdiv(inner.to(tl.int32), STEP), num_stages=STAGES):
            k = step * STEP
            x = a.load([r, k]) if A_INNER_LAST else a.load([k, r]).T
            y = b.load([c, k]).T if B_INNER_LAST else b.load([k, c])
            total = accumulate(x, y, total, "half")
        ended += tl.num_programs(0)
        row, column = place(ended, down, across)
        top, first = start_of(row, rows, ROWS, ROWS_MOVE), start_of(column, columns, COLUMNS, COLUMNS_MOVE)
        total += 0.0
        if halves is None:
            finish_tile(out, total, bias, rows, columns, top, first, TRANSPOSED, OUT_VECTOR)
        else:
            if bias is not None:
                at = first + tl.arange(0, COLUMNS)[None, :]
                total = with_bias(total, tl.load(bias + at, at < aligned(columns, OUT_VECTOR)), out)
            low, high = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, COLUMNS // 2)), (0, 2, 1)))
            halves.store([top, first], narrow(low, out))
            halves.store([top, first + COLUMNS // 2], narrow(high, out))
