"""Copies an operand so that its channels are last, and fill whole vectors."""

from __future__ import annotations

import triton.language as tl
from torch import Tensor

from samebits.ops._core.kernels.arithmetic import to_tf32
from samebits.ops._core.kernels.launch import Kernel, block_for, blocks, vector_for

TILE, MOST_CHANNELS = 4096, 64


@Kernel
def _pack(
    out: tl.tensor, src: tl.tensor,
    inner: tl.int64, channels: tl.int64, places: tl.int64, vectors: tl.int64,
    src_a: tl.int64, src_b: tl.int64, src_c: tl.int64, src_p: tl.int64,
    out_a: tl.int64, out_b: tl.int64, out_p: tl.int64,
    ALONG: tl.constexpr, RUN: tl.constexpr, VECTOR: tl.constexpr, TF32: tl.constexpr,
    PLACES: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """`src` is dense ALONG "places", "channels" or neither, in runs of RUN, which is the unit of its other strides."""
    if ALONG == "places":
        places *= RUN
    elif ALONG == "channels":
        channels *= RUN
    across, down = tl.cdiv(vectors * VECTOR, CHANNELS).to(tl.int32), tl.cdiv(places, PLACES).to(tl.int32)
    program = tl.program_id(0)
    c = (program % across).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    p = (program // across % down).to(tl.int64) * PLACES + tl.arange(0, PLACES)[:, None]
    plane = program // across // down
    a, b = plane // inner.to(tl.int32), plane % inner.to(tl.int32)
    src += (a * src_a + b * src_b) * RUN
    src += (c if ALONG == "channels" else c * src_c * RUN) + (p if ALONG == "places" else p * src_p * RUN)
    x = tl.load(src, (c < channels) & (p < places), other=0)
    x = to_tf32(x) if TF32 else x
    tl.store(out + (a * out_a + b * out_b + p * out_p) * VECTOR + c, x, (c < vectors * VECTOR) & (p < places))


def pack(out: Tensor, src: Tensor, vector: int, tf32: bool = False) -> None:
    """Write `src[a, b, channel, place]` to `out[a, b, place, channel]`, and zeros to the channels that `src` lacks."""
    (outer, inner, channels, places), padded = src.shape, out.size(3)
    strides = [0 if size == 1 else stride for size, stride in zip(src.shape, src.stride(), strict=True)]
    along, run = None, 1
    if strides[2] == 1:
        along, run = "channels", vector_for(src, channels, strides[0], strides[1], strides[3])
    elif strides[3] == 1:
        along, run = "places", vector_for(src, places, *strides[:3])
    across = block_for(padded, MOST_CHANNELS)
    down = 16 if places <= 16 else TILE // across
    _pack(
        outer * inner * blocks(padded, across) * blocks(places, down), 4, out, src,
        inner, channels // run if along == "channels" else channels, places // run if along == "places" else places,
        padded // vector, *[stride // run for stride in strides], *[stride // vector for stride in out.stride()[:3]],
        along, run, vector, tf32, down, across,
    )  # fmt: skip
