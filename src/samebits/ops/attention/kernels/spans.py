"""Finds the keys that each row of a mask shows, so that attention skips the others and seldom reads the mask."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor, int32

from samebits.ops._core.kernels.arithmetic import widen
from samebits.ops._core.kernels.launch import Kernel, blocks
from samebits.ops.attention.reference.forward import hiding_gap

# For each row: its first visible key, its origin, the end of its visible keys, and the bits of its lowest visible bias.
# A row with holes has an end of 0 there, which leaves it to `holes.py`. Only such a row uses the other four: its true
# end, the number of its visible keys, the bits of its highest bias, and flags.
FIELDS = tl.constexpr(8)
# In the fourth field: the span has no bias. As a float it is a NaN, which no bias is below.
PLAIN = tl.constexpr(-1)
# The flags: a visible key has a bias; some key is faint; the next query's list starts with this one's.
BIASED, HAS_FAINT, CONTINUED = tl.constexpr(1), tl.constexpr(2), tl.constexpr(4)
# Many programs mask with -10,000. A key that far below the row's highest bias is *faint*: computed, but no origin.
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


@triton.jit
def classify(bias: tl.tensor, highest: tl.tensor, GAP: tl.constexpr) -> tl.tuple:
    """Which keys are visible, and which of them are not faint."""
    return is_visible(bias, highest - GAP), is_visible(bias, highest - _FAINT)


@triton.jit
def _highest(starts: tl.tensor, limit: tl.tensor, count: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    highest = tl.zeros((starts.shape[0],), tl.float32)
    if starts.dtype.element_ty.is_floating():
        highest = tl.full((starts.shape[0],), float("-inf"), tl.float32)
        for at in range(0, count, KEYS):
            key = at + tl.arange(0, KEYS)[None, :]
            bias = load_bias(starts + key, key < limit)
            highest = tl.maximum(highest, tl.max(tl.where(bias == bias, bias, float("-inf")), 1))
    return highest


@triton.jit
def _agree(one: tl.tuple, other: tl.tuple, stop: tl.tensor, GAP: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """Whether the same keys before `stop` are hidden, and the same are faint, in each pair of rows."""
    starts, limit, highest = one
    other_starts, other_limit, other_highest = other
    differing = tl.zeros((starts.shape[0], KEYS), tl.int32)
    for at in range(0, tl.max(stop), KEYS):
        key = at + tl.arange(0, KEYS)[None, :]
        compared = key < stop[:, None]
        visible, strong = classify(load_bias(starts + key, compared & (key < limit)), highest[:, None], GAP)
        bias = load_bias(other_starts + key, compared & (key < other_limit))
        other_visible, other_strong = classify(bias, other_highest[:, None], GAP)
        differing |= ((visible != other_visible) | (strong != other_strong)).to(tl.int32)
    return tl.max(differing, 1) == 0


@Kernel
def _spans(
    mask: tl.tensor, spans: tl.tensor,
    rows: tl.int64, heads: tl.int64, queries: tl.int64, keys: tl.int64, diagonal: tl.int64,
    sample_step: tl.int64, head_step: tl.int64, query_step: tl.int64,
    GAP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, REGISTERS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    query, head, count = row % queries, row // queries, keys.to(tl.int32)
    starts = (mask + head // heads * sample_step + head % heads * head_step + query * query_step)[:, None]
    limit = tl.where(row < rows, tl.minimum(keys, query + diagonal + 1), 0).to(tl.int32)[:, None]

    highest = _highest(starts, limit, count, KEYS)

    first, origin = tl.zeros((ROWS, KEYS), tl.int32) + count, tl.zeros((ROWS, KEYS), tl.int32) + count
    end, zeros = tl.zeros((ROWS, KEYS), tl.int32), tl.zeros((ROWS, KEYS), tl.int32)
    strong_end, strongs = tl.zeros((ROWS, KEYS), tl.int32), tl.zeros((ROWS, KEYS), tl.int32)
    visibles = tl.zeros((ROWS, KEYS), tl.int32)
    for at in range(0, count, KEYS):
        key = at + tl.arange(0, KEYS)[None, :]
        bias = load_bias(starts + key, key < limit)
        visible, strong = classify(bias, highest[:, None], GAP)
        first, origin = (
            tl.minimum(first, tl.where(visible, key, count)),
            tl.minimum(origin, tl.where(strong, key, count)),
        )
        end, strong_end = tl.where(visible, key + 1, end), tl.where(strong, key + 1, strong_end)
        zeros += (visible & (bias == 0)).to(tl.int32)
        visibles += visible.to(tl.int32)
        strongs += strong.to(tl.int32)

    lowest, start, stop, unbiased = tl.min(first, 1), tl.min(origin, 1), tl.max(end, 1), tl.sum(zeros, 1)
    seen, broken, faint = unbiased, unbiased < stop - lowest, row < 0
    if mask.dtype.element_ty.is_floating():
        seen, strong_count = tl.sum(visibles, 1), tl.sum(strongs, 1)
        broken, faint = (seen < stop - lowest) | (strong_count < tl.max(strong_end, 1) - start), strong_count < seen

    continued = query == queries - 1
    if tl.max((broken & ~continued).to(tl.int32)) > 0:
        next_starts = starts + query_step
        next_limit = tl.where((row < rows) & ~continued, tl.minimum(keys, query + diagonal + 2), 0).to(tl.int32)[
            :, None
        ]
        following = next_starts, next_limit, _highest(next_starts, next_limit, count, KEYS)
        # Faint keys may end a list, and then the next query may see nothing more.
        continued |= _agree((starts, limit, highest), following, tl.where(faint, count, stop), GAP, KEYS)

    span, inside, plain = spans + row * FIELDS, row < rows, broken | (unbiased == seen)
    tl.store(span, lowest, inside)
    tl.store(span + 1, start, inside)
    tl.store(span + 2, tl.where(broken, 0, stop), inside)
    tl.store(span + 3, tl.where(plain, PLAIN, (highest - GAP).to(tl.int32, bitcast=True)), inside)
    tl.store(span + 4, stop, inside)
    tl.store(span + 5, tl.where(broken, seen, 0), inside)
    tl.store(span + 6, highest.to(tl.int32, bitcast=True), inside)
    flags = tl.where(unbiased < seen, BIASED, 0) | tl.where(faint, HAS_FAINT, 0) | tl.where(continued, CONTINUED, 0)
    tl.store(span + 7, flags, inside)


def spans_of(mask: Tensor, diagonal: int) -> Tensor:
    """[samples, heads, queries, FIELDS] for a 4-D mask with dense rows. Query i sees no key past i + `diagonal`."""
    samples, heads, queries, keys = mask.shape
    spans, rows = mask.new_empty((samples, heads, queries, FIELDS.value), dtype=int32), samples * heads * queries
    sizes = rows, heads, queries, keys, diagonal, *mask.stride()[:3]
    # Comparing rows with holes would take more, and slow down the masks that have none.
    registers = 96 if mask.dtype.is_floating_point else 56
    _spans(blocks(rows, _ROWS), 4, mask, spans, *sizes, hiding_gap(mask.dtype), _ROWS, _KEYS, registers)
    return spans
