"""`reference.shares`, each function in one launch."""

from __future__ import annotations

import triton.language as tl
from torch import Tensor

from samebits.ops._core.backend import kernel_for
from samebits.ops._core.kernels import elementary
from samebits.ops._core.kernels.arithmetic import store_quickly, widen
from samebits.ops._core.kernels.launch import Kernel, blocks, vector_for
from samebits.ops.losses.reference import shares as reference
from samebits.ops.reductions.kernels.tiles import SPAN, carried, extremes, is_finite, place, reach, to_fixed, value_of

# Columns and warps. Neither moves a bit. Wide programs keep few rows in flight, so the cache serves the second walk.
SUMS, GRADIENT = (4096, 16), (2048, 4)
LOWEST = tl.constexpr(-3.4028234663852886e38)


@Kernel
def _peaks_and_sums(
    peaks: tl.tensor, sums: tl.tensor, x: tl.tensor, rows: tl.int64, width: tl.int64, stride: tl.int64,
    TERMS: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    end, step = width.to(tl.int64), stride.to(tl.int64)
    row, tile = place(tl.program_id(0), rows, rows, step, step, step, 1, TERMS, "along", VECTOR)
    top = extremes(x, tile, 0 * end, end, "exp", "along", VECTOR)[1]
    top = tl.where(top == 0, 0, tl.maximum(top, LOWEST))
    words = tl.zeros(top.shape, tl.int64), tl.zeros(top.shape, tl.int64)
    for span in range(0, end, SPAN):
        fixed = tl.zeros((1, TERMS), tl.int64)
        for first in range(span, tl.minimum(span + SPAN, end), TERMS):
            offsets, inside = reach(tile, first, end, "along", VECTOR)
            below = widen(tl.load(x + offsets, inside, other=float("-inf"))) - top
            fixed += to_fixed(elementary.exp(below).to(tl.float64))
        words = carried(words, fixed, 1)
    tl.store(peaks + row, top, tile[1])
    tl.store(sums + row, tl.where(is_finite(top), value_of(words).to(tl.float32), float("nan")), tile[1])


@kernel_for(reference.peaks_and_sums)
def peaks_and_sums(peaks: Tensor, sums: Tensor, x: Tensor) -> None:
    (rows, width), (terms, warps) = x.shape, SUMS
    _peaks_and_sums(rows, warps, peaks, sums, x, rows, width, x.stride(0), terms, vector_for(x, width, x.stride(0)))


@Kernel
def _share_gradient(
    out: tl.tensor, x: tl.tensor, columns: tl.tensor, counted: tl.tensor, factors: tl.tensor,
    rows: tl.int64, vectors: tl.int64, out_stride: tl.int64, stride: tl.int64,
    BLOCK: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """The width and the strides arrive in units of VECTOR, which shows the compiler that wide loads are aligned."""
    width, program = vectors.to(tl.int64) * VECTOR, tl.program_id(0).to(tl.int64)
    row, at = program // tl.cdiv(width, BLOCK), program % tl.cdiv(width, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    below = widen(tl.load(x + row * stride * VECTOR + at, at < width, other=0)) - tl.load(factors + row)
    own, spread = tl.load(factors + row + 3 * rows), tl.load(factors + row + 2 * rows)
    taken = tl.where(at == tl.load(columns + row), own, spread)
    result = tl.where(tl.load(counted + row) != 0, elementary.exp(below) * tl.load(factors + row + rows) - taken, 0)
    store_quickly(out + row * out_stride * VECTOR + at, result, at < width)


@kernel_for(reference.gradient)
def gradient(out: Tensor, x: Tensor, columns: Tensor, counted: Tensor, factors: Tensor) -> None:
    (rows, width), (block, warps) = x.shape, GRADIENT
    vector = vector_for(x, width, x.stride(0), out.stride(0))
    _share_gradient(
        rows * blocks(width, block), warps, out, x, columns, counted, factors,
        rows, width // vector, out.stride(0) // vector, x.stride(0) // vector, block, vector,
    )  # fmt: skip
