"""The digest of the reference on a GPU: one warp runs XXH3 over each chunk, and adds it to a slot."""

from __future__ import annotations

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.ops._core.kernels.launch import Kernel, blocks
from samebits.ops.digest.reference.digest import BLOCK, CHUNK

ALIGNMENT = 16

# XXH3's default secret and first accumulators.
_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
    "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac8334d3ebc3c581a0fffa1363eb"
    "170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_START = (
    0xC2B2AE3D, 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
    0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, 0x9E3779B1,
)  # fmt: skip


def key_table(device: torch.device) -> Tensor:
    """Rows of 8 words: 16 for a block's stripes, 16 for the last block's, then scramble, merge, start and factors."""
    offsets = [*range(0, 128, 8), *range(0, 120, 8), 121, 128, 11]
    table = b"".join(_SECRET[at : at + 64] for at in offsets)
    table += b"".join(word.to_bytes(8, "little") for word in (*_START, 0x9E3779B185EBCA87, 0x165667919E3779F9))
    return torch.frombuffer(bytearray(table), dtype=torch.int64).to(device)


@triton.jit
def _pair(keys: tl.tensor, at: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(keys + at).to(tl.uint64), tl.load(keys + at + 1).to(tl.uint64)


@triton.jit
def _by_lane(block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd words of 16 stripes. Loading flat and reshaping afterwards keeps the loads coalesced."""
    return tl.split(tl.reshape(block, (16, 4, 2)))  # type: ignore[no-any-return]


@triton.jit
def _product(word: tl.tensor) -> tl.tensor:
    return (word & 0xFFFFFFFF) * (word >> 32)


@triton.jit
def _sums(words: tl.tensor, even_key: tl.tensor, odd_key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    even, odd = _by_lane(words)
    return tl.sum(_product(even ^ even_key) + odd, 0), tl.sum(_product(odd ^ odd_key) + even, 0)


@triton.jit
def _scrambled(total: tl.tensor, key: tl.tensor) -> tl.tensor:
    return (total ^ (total >> 47) ^ key) * 0x9E3779B1


@triton.jit
def _absorb(
    even: tl.tensor, odd: tl.tensor, words: tl.tensor, live: tl.tensor,
    even_key: tl.tensor, odd_key: tl.tensor, even_mix: tl.tensor, odd_mix: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    even_sum, odd_sum = _sums(words, even_key, odd_key)
    return (
        tl.where(live, _scrambled(even + even_sum, even_mix), even),
        tl.where(live, _scrambled(odd + odd_sum, odd_mix), odd),
    )


@Kernel
def _hash_chunks(
    slots: tl.tensor, keys: tl.tensor, address: tl.int64, size: tl.int64, slot: tl.int64,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    chunk = tl.program_id(0).to(tl.int64)
    start = address.to(tl.int64) + chunk * CHUNK
    length = tl.minimum(size - chunk * CHUNK, CHUNK).to(tl.int32)
    last = (length - 1) // BLOCK
    lane = tl.arange(0, 4) * 2
    word = tl.arange(0, 128)
    source = tl.multiple_of(start.to(tl.pointer_type(tl.uint64)), 16) + word

    # The last block may end anywhere, even inside a word.
    whole = length // 8 - last * 128
    tail = tl.load(source + last * 128, word < whole, 0)
    byte = tl.arange(0, 8)
    rest = tl.load(start.to(tl.pointer_type(tl.uint8)) + length // 8 * 8 + byte, byte < length % 8, 0)
    tail = tl.where(word == whole, tl.sum(rest.to(tl.uint64) << (byte * 8).to(tl.uint64), 0), tail)

    even_key, odd_key = _by_lane(tl.load(keys + word).to(tl.uint64))
    even_mix, odd_mix = _pair(keys, 256 + lane)
    even, odd = _pair(keys, 272 + lane)
    block = 0
    while block < last:
        # Four loads in flight, since each block's sum waits for the one before.
        a = tl.load(source + block * 128)
        b = tl.load(source + block * 128 + 128, block + 1 < last, 0)
        c = tl.load(source + block * 128 + 256, block + 2 < last, 0)
        d = tl.load(source + block * 128 + 384, block + 3 < last, 0)
        even, odd = _absorb(even, odd, a, block < last, even_key, odd_key, even_mix, odd_mix)
        even, odd = _absorb(even, odd, b, block + 1 < last, even_key, odd_key, even_mix, odd_mix)
        even, odd = _absorb(even, odd, c, block + 2 < last, even_key, odd_key, even_mix, odd_mix)
        even, odd = _absorb(even, odd, d, block + 3 < last, even_key, odd_key, even_mix, odd_mix)
        block += 4

    even_last, odd_last = _by_lane(tl.load(keys + 128 + word).to(tl.uint64))
    even_sum, odd_sum = _sums(tail, even_last, odd_last)
    even_merge, odd_merge = _pair(keys, 264 + lane)
    x, y = (even + even_sum) ^ even_merge, (odd + odd_sum) ^ odd_merge
    # The high half of x * y, from 32-bit parts.
    low, cross = (x & 0xFFFFFFFF) * (y & 0xFFFFFFFF), (x >> 32) * (y & 0xFFFFFFFF)
    middle = (low >> 32) + (cross & 0xFFFFFFFF) + (x & 0xFFFFFFFF) * (y >> 32)
    high = (cross >> 32) + (middle >> 32) + (x >> 32) * (y >> 32)
    prime, avalanche = _pair(keys, 280)
    hashed = ((last + 1) * BLOCK).to(tl.uint64) * prime + tl.sum((x * y) ^ high, 0)
    hashed = (hashed ^ (hashed >> 37)) * avalanche
    hashed = (hashed ^ (hashed >> 32)) * (2 * chunk + 1).to(tl.uint64)
    tl.atomic_add(slots + slot, hashed.to(tl.int64), sem="relaxed")


def adder(slots: Tensor, keys: Tensor) -> Callable[[int, int, int], None]:
    """What adds the digest of `size` > 0 bytes at an aligned address to `slots[slot]`, on the current stream.

    It takes `(address, size, slot)`, so one compilation serves all dtypes.
    """
    return lambda address, size, slot: _hash_chunks(
        blocks(size, CHUNK), 1, slots, keys, address, size, slot, CHUNK, BLOCK
    )
