"""Device functions for conversions and reductions, with the same bits on a GPU and in Triton's interpreter."""

from __future__ import annotations

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Convert to the accumulator's type."""
    if x.dtype == tl.bfloat16:
        # By hand, because the interpreter converts bfloat16 wrongly.
        x = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype == tl.float16:
        x = x.to(tl.float32)
    elif x.dtype.is_int():
        x = x.to(tl.int64)
    return x


@triton.jit
def store_rounded(pointer: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Store an accumulator, rounded to nearest even."""
    if pointer.dtype.element_ty == tl.bfloat16:
        bits = x.to(tl.float32).to(tl.int32, bitcast=True)
        upper = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        tl.store(pointer, upper.to(tl.int16).to(tl.bfloat16, bitcast=True), mask)
    else:
        tl.store(pointer, x.to(pointer.dtype.element_ty), mask)


@triton.jit
def store_quickly(pointer: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """`store_rounded` but for the payload of NaN, by the GPU's own conversion. For kernels bound by arithmetic."""
    if _INTERPRETED:
        store_rounded(pointer, x, mask)
    else:
        tl.store(pointer, x.to(pointer.dtype.element_ty), mask)


@triton.jit
def identity(like: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, REDUCE: tl.constexpr) -> tl.tensor:
    """A tile that leaves any value unchanged, in the accumulator's type for the pointer `like`."""
    kind: tl.constexpr = like.dtype.element_ty
    if kind.is_int():
        if REDUCE == "amax":
            x = tl.full((ROWS, COLUMNS), -0x8000000000000000, tl.int64)
        elif REDUCE == "amin":
            x = tl.full((ROWS, COLUMNS), 0x7FFFFFFFFFFFFFFF, tl.int64)
        else:
            x = tl.full((ROWS, COLUMNS), 1 if REDUCE == "prod" else 0, tl.int64)
    else:
        x = tl.full((ROWS, COLUMNS), 1, tl.float64 if kind == tl.float64 else tl.float32)
        if REDUCE == "amax":
            x = x * float("-inf")
        elif REDUCE == "amin":
            x = x * float("inf")
        elif REDUCE != "prod":
            x = (x * -1.0) * 0.0  # -0, whose sign Triton drops from a literal
    return x


@triton.jit
def combine(a: tl.tensor, b: tl.tensor, REDUCE: tl.constexpr) -> tl.tensor:
    if REDUCE == "amax":
        x = tl.where((b > a) | (b != b), b, a)
    elif REDUCE == "amin":
        x = tl.where((b < a) | (b != b), b, a)
    elif REDUCE == "prod":
        x = a * b
    else:
        x = a + b
    return x


@triton.jit
def add_pairs(x: tl.tensor, ROWS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """The [ROWS, 1] sums of each LANES neighbours, added in pairs. The order of `tl.sum` depends on the layout."""
    for level in tl.static_range(1, 11):
        if LANES >> level > 0:
            x = tl.sum(tl.reshape(x, (ROWS, LANES >> level, 2)), 2)
    return tl.reshape(x, (ROWS, 1))


@triton.jit
def split_four(tile: tl.tensor) -> tl.tuple:
    """The columns of a tile that has 4."""
    even, odd = tl.split(tl.reshape(tile, (tile.shape[0], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def join_four(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(tl.join(first, third), tl.join(second, fourth)), (first.shape[0], 4))


@triton.jit
def finish(
    pointer: tl.tensor, total: tl.tensor, count: tl.tensor, mask: tl.tensor, REDUCE: tl.constexpr, OLD: tl.constexpr
) -> None:
    """Join the total of `count` terms with the destination's old value, and store it."""
    if OLD != "zero":
        mask = mask & (count > 0)
    if OLD == "include":
        total = combine(widen(tl.load(pointer, mask)), total, REDUCE)
        count = count + 1
    elif REDUCE == "sum" or REDUCE == "mean":
        total = tl.where(total == 0, 0, total)
    if REDUCE == "mean":
        count = tl.maximum(count, 1)
        if total.dtype == tl.int64:
            # As in PyTorch, the sum and the count both wrap around, and the quotient is rounded down.
            total = total.to(pointer.dtype.element_ty).to(tl.int64)
            wrapped = count.to(pointer.dtype.element_ty).to(tl.int64)
            wrapped = tl.where(wrapped == 0, 1, wrapped)
            total = total // wrapped - (total % wrapped * wrapped < 0).to(tl.int64)
        else:
            # Triton's float32 division is approximate. This one rounds to the exact float32 quotient.
            total = (total.to(tl.float64) / count.to(total.dtype).to(tl.float64)).to(total.dtype)
    store_rounded(pointer, total, mask)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded, which float32 `/` is not."""
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def accumulator_of(bits: tl.tensor, like: tl.tensor) -> tl.tensor:
    """The number that `launch.float_bits` passed, in the accumulator's type for the pointer `like`."""
    x = bits.to(tl.int64).to(tl.float64, bitcast=True)
    return x if like.dtype.element_ty == tl.float64 else x.to(tl.float32)


@triton.jit
def as_index(size: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    """Division takes several times as long in 64 bits."""
    return size.to(tl.int64 if WIDE else tl.int32)


@triton.jit
def to_tf32(x: tl.tensor) -> tl.tensor:
    """Rounded to nearest. Tensor cores would cut the low bits off, which makes every product too small."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x != x, 0x7FC00000, (bits + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def aligned(size: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Shows the compiler that a size is a multiple of VECTOR."""
    return size // VECTOR * VECTOR
