"""Finds the keys that each row of a mask shows, so that attention skips the others and seldom reads the mask."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor, int32

from samebits.ops._core.kernels.arithmetic import widen
from samebits.ops._core.kernels.launch import Kernel, blocks
from samebits.ops.attention.reference.forward import hiding_gap

# For each row: its first visible key, its origin, the end of its visible keys, and the bits of its lowest visible bias.
FIELDS = tl.constexpr(4)
# In the last field: the span has no holes and no bias. As a float it is a NaN, which no bias is below.
PLAIN = tl.constexpr(-1)
# Many programs mask with -10,000. A key that far below the row's highest bias is still computed, but is no origin.
_FAINT = tl.constexpr(9000.0)
_ROWS, _KEYS = 4, 256


@triton.jit
def load_bias(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Any mask as a float32 bias."""
    if pointers.dtype.element_ty.is_floating():
        bias = widen(tl.load(pointers, inside, 0.0)).to(tl.float32)
    else:
        bias = tl.where(tl.load(pointers, inside, 0) != 0, 0.0, float("-inf"))
    return tl.where(inside, bias, float("-inf"))


@triton.jit
def is_visible(bias: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """NaN is, so that it reaches the result."""
    return ~(bias < floor) & (bias != float("-inf"))


@Kernel
def _spans(
    mask: tl.tensor, spans: tl.tensor,
    rows: tl.int64, heads: tl.int64, queries: tl.int64, keys: tl.int64, diagonal: tl.int64,
    sample_step: tl.int64, head_step: tl.int64, query_step: tl.int64,
    GAP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    query, head, count = row % queries, row // queries, keys.to(tl.int32)
    starts = (mask + head // heads * sample_step + head % heads * head_step + query * query_step)[:, None]
    limit = tl.where(row < rows, tl.minimum(keys, query + diagonal + 1), 0).to(tl.int32)[:, None]

    highest = tl.zeros((ROWS,), tl.float32)
    if mask.dtype.element_ty.is_floating():
        highest = tl.full((ROWS,), float("-inf"), tl.float32)
        for at in range(0, count, KEYS):
            key = at + tl.arange(0, KEYS)[None, :]
            bias = load_bias(starts + key, key < limit)
            highest = tl.maximum(highest, tl.max(tl.where(bias == bias, bias, float("-inf")), 1))
    floor = highest - GAP

    first, origin = tl.zeros((ROWS, KEYS), tl.int32) + count, tl.zeros((ROWS, KEYS), tl.int32) + count
    end, zeros = tl.zeros((ROWS, KEYS), tl.int32), tl.zeros((ROWS, KEYS), tl.int32)
    for at in range(0, count, KEYS):
        key = at + tl.arange(0, KEYS)[None, :]
        bias = load_bias(starts + key, key < limit)
        visible = is_visible(bias, floor[:, None])
        first = tl.minimum(first, tl.where(visible, key, count))
        origin = tl.minimum(origin, tl.where(is_visible(bias, highest[:, None] - _FAINT), key, count))
        end = tl.where(visible, key + 1, end)
        zeros += (visible & (bias == 0)).to(tl.int32)

    lowest, stop, inside = tl.min(first, 1), tl.max(end, 1), row < rows
    plain = tl.sum(zeros, 1) >= stop - lowest
    tl.store(spans + row * FIELDS, lowest, inside)
    tl.store(spans + row * FIELDS + 1, tl.min(origin, 1), inside)
    tl.store(spans + row * FIELDS + 2, stop, inside)
    tl.store(spans + row * FIELDS + 3, tl.where(plain, PLAIN, floor.to(tl.int32, bitcast=True)), inside)


def spans_of(mask: Tensor, diagonal: int) -> Tensor:
    """[samples, heads, queries, FIELDS] for a 4-D mask with dense rows. Query i sees no key past i + `diagonal`."""
    samples, heads, queries, keys = mask.shape
    spans, rows = mask.new_empty((samples, heads, queries, FIELDS.value), dtype=int32), samples * heads * queries
    sizes = rows, heads, queries, keys, diagonal, *mask.stride()[:3]
    _spans(blocks(rows, _ROWS), 4, mask, spans, *sizes, hiding_gap(mask.dtype), _ROWS, _KEYS)
    return spans
