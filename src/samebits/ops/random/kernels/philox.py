"""`reference/philox.py` as device functions. `seed` and `call` are a key's two sizes, and words are uint32."""

from __future__ import annotations

import triton
import triton.language as tl

from samebits.ops.random.reference import philox as reference

_ROUNDS = tl.constexpr(reference.ROUNDS)
_FIRST_FACTOR, _SECOND_FACTOR = tl.constexpr(reference.FIRST_FACTOR), tl.constexpr(reference.SECOND_FACTOR)
_LOW_STEP, _HIGH_STEP = tl.constexpr(reference.LOW_STEP), tl.constexpr(reference.HIGH_STEP)


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    wide = x.to(tl.int64)
    return wide.to(tl.uint32), (wide >> 32).to(tl.uint32)


@triton.jit
def four_words(seed: tl.tensor, call: tl.tensor, group: tl.tensor) -> tl.tuple:
    """Words 4 * group to 4 * group + 3, each with the shape of `group`."""
    a, b = _halves(group)
    c, d = _halves(tl.zeros(group.shape, tl.int64) + call)
    low, high = _halves(seed)
    first, second = tl.full(group.shape, _FIRST_FACTOR, tl.uint32), tl.full(group.shape, _SECOND_FACTOR, tl.uint32)
    for _ in tl.static_range(_ROUNDS):
        a, b, c, d = tl.umulhi(c, second) ^ b ^ low, c * second, tl.umulhi(a, first) ^ d ^ high, a * first
        low, high = low + tl.full((), _LOW_STEP, tl.uint32), high + tl.full((), _HIGH_STEP, tl.uint32)
    return a, b, c, d


@triton.jit
def words_in_order(seed: tl.tensor, call: tl.tensor, group: tl.tensor) -> tl.tensor:
    """Each group's four words side by side, so the last dimension is four times as long as that of `group`."""
    a, b, c, d = four_words(seed, call, group)
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@triton.jit
def words(seed: tl.tensor, call: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The word at each index. It takes four times the work of `words_in_order`."""
    a, b, c, d = four_words(seed, call, index >> 2)
    odd = (index & 1) == 1
    return tl.where((index & 2) == 2, tl.where(odd, d, c), tl.where(odd, b, a))
