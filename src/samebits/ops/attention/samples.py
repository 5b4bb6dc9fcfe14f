"""Samples of attention. At the default level none is small, since the bits are cuDNN's and PyTorch's."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from samebits.ops._core.calls import Axis, Call, Unavailable, backward, forward, needed
from samebits.ops._core.draws import BF16, F16, F32, Draw
from samebits.ops._core.samples import Sample, about, any_shape, by_row, probed, small, timed, typical, upto
from samebits.ops.attention.ops import suits_cudnn


def _causal(draw: Draw, backend: SDPBackend | None, batch: int = 4, heads: int = 16, length: int = 4096) -> Call:
    *inputs, upstream = (draw.values(batch, heads, draw.scaled(length), 128, dtype=BF16) for _ in range(4))

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # The CPU has none of these backends.
        with sdpa_kernel(backend) if backend is not None and q.is_cuda else nullcontext():
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    return backward(attend, *inputs, leaves=3, upstream=upstream)


def _heads(draw: Draw, count: int = 4, ampere: bool = False) -> list[Tensor]:
    gpu = torch.device(draw.device).type == "cuda"
    if ampere and not (gpu and torch.cuda.get_device_capability(draw.device) >= (8, 0)):
        raise Unavailable("needs a GPU of compute capability 8.0 or more")
    return [draw.values(1, count, draw.scaled(2048), 64, dtype=F16 if gpu else F32).requires_grad_() for _ in range(3)]


def _through_cudnn(draw: Draw) -> Call:
    q, k, v = _heads(draw)
    if not suits_cudnn(q, k, v, None, True):
        raise Unavailable("needs a GPU of compute capability 9.0 or 10.0, and cuDNN 9.15.1 or later")
    return backward(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), q, k, v)


def _through_pytorch(draw: Draw, backend: SDPBackend) -> Call:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel([backend, SDPBackend.MATH]):
            return F.scaled_dot_product_attention(q, k, v)

    # Too few heads for cuDNN to be chosen.
    return backward(attend, *_heads(draw, 2))


def _oblong(draw: Draw) -> Call:
    """cuDNN's op itself, causal and oblong, which the public function never gives it under the mode."""

    op = torch.ops.aten._scaled_dot_product_cudnn_attention

    def attend(q: Tensor, k: Tensor, v: Tensor) -> object:
        return op(q[:, :, : q.size(2) // 2], k, v, None, True, 0.0, True)[0]

    return backward(attend, *_heads(draw, ampere=True), cpu_control=False)


def _learned_bias(draw: Draw) -> Call:
    from torch.nn.attention.flex_attention import flex_attention

    def attend(bias: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Any:
        return flex_attention(q, k, v, score_mod=lambda score, _batch, _head, _query, key: score + bias[key])

    heads, _ = _heads(draw, ampere=True), needed("triton")
    compiled = torch.compile(attend, fullgraph=True, dynamic=False)

    # Probe's own backward retains the graph, which compiled code may refuse.
    def gradient(bias: Tensor, upstream: Tensor, *qkv: Tensor) -> object:
        return torch.autograd.grad(compiled(bias, *qkv), bias, upstream)

    bias = draw.values(heads[0].size(2)).requires_grad_()
    return forward(gradient, bias, torch.randn_like(heads[0]), *heads, cpu_control=False)


def _relative_bias(draw: Draw) -> Call:
    from torch.nn.attention.flex_attention import flex_attention

    heads, _ = _heads(draw, 16, ampere=True), needed("triton")
    length = heads[0].size(2)

    def attend(bias: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Any:
        return flex_attention(q, k, v, score_mod=lambda score, _, head, i, j: score + bias[head, i - j + length])

    # In float32, the bias's tiles would not fit Inductor's kernel into shared memory.
    return backward(attend, draw.values(16, 2 * length, dtype=heads[0].dtype), *heads, leaves=4, compiled=True)


def _masked(draw: Draw, batch: int, queries: int, keys: int, width: int, dtype: torch.dtype) -> Call:
    """Grouped heads, and a mask with holes."""
    query, key, value = (draw.values(batch, *sizes, width, dtype=dtype) for sizes in ((4, queries), *[(2, keys)] * 2))
    mask = draw.index(batch, 1, queries, keys, size=4, skewed=False) > 0

    def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)

    return forward(attend, query, key, value, mask, rows=Axis((0, 0, 0, 0), 0), padded=Axis((None, 2, 2, 3), None))


def _of_one_sign(draw: Draw) -> Call:
    """A GPU rounds the weights to the inputs' type, which would show in a result whose terms cancel."""
    call = _masked(draw, 1, 5, 70, 16, F16)
    call.args[2].copy_(draw.between(0.5, 2, *call.args[2].shape, dtype=F16))
    return call


def _both_passes(
    draw: Draw, queries: int, keys: int, width: int, value_width: int, dtype: torch.dtype, kind: str, heads: int = 2
) -> Call:
    """The heads share their keys. Values have one sign, since the backward pass reads the rounded result."""
    query, key = draw.values(1, heads, queries, width, dtype=dtype), draw.values(1, 1, keys, width, dtype=dtype)
    inputs = [query, key, draw.between(0.5, 2, 1, 1, keys, value_width, dtype=dtype)]
    if kind == "bias":
        inputs.append(draw.values(heads, queries, keys, dtype=dtype))
    elif kind == "holes":
        inputs.append(draw.index(queries, keys, size=16, skewed=False) > 0)

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=kind == "causal", enable_gqa=True)

    fields = {"upstream": draw.upstream(dtype=dtype), "with_result": True, "signed_zeros": False}
    if dtype != F32:
        return forward(attend, *inputs)
    return backward(attend, *inputs, leaves=3 + (kind == "bias"), **fields)


SAMPLES: dict[str, list[Sample]] = {
    "attention": [
        probed("causal", _through_cudnn),
        timed("sdpa auto causal 1x8x16384x128 bwd", _causal, None, 1, 8, 16384),
        timed("sdpa auto causal 4x16x4096x128 bwd", _causal, None),
        timed("sdpa cudnn bwd", _causal, SDPBackend.CUDNN_ATTENTION),
        timed("sdpa efficient bwd", _causal, SDPBackend.EFFICIENT_ATTENTION),
        timed("sdpa flash bwd", _causal, SDPBackend.FLASH_ATTENTION),
    ],
    "attention_backward": [
        probed("flash", _through_pytorch, SDPBackend.FLASH_ATTENTION),
        probed("efficient", _through_pytorch, SDPBackend.EFFICIENT_ATTENTION),
    ],
    "cudnn_attention_backward": [probed("oblong", _oblong)],
    "flex_attention_captured_backward": [
        probed("bias", _learned_bias),
        timed("flex relative bias bwd", _relative_bias),
    ],
}

BATCHES: dict[str, list[Sample]] = {
    "attention": [
        typical("fused: masked", _of_one_sign),
        any_shape("fused: any lengths", _masked, upto(4), upto(200), upto(300), about(64, 32), BF16),
        any_shape("fused: both passes", _both_passes, upto(100), upto(100), 32, 32, F32, "holes"),
        by_row("fused: float32", _masked, 5, 40, 150, 64, F32),
        by_row("fused: bfloat16", _masked, 5, 1, 700, 64, BF16),
    ],
}

HARDWARE: dict[str, list[Sample]] = {
    "attention": [
        typical("fused: holes", _both_passes, 5, 40, 16, 16, F32, "holes"),
        small("fused: causal", _both_passes, 130, 20, 12, 5, F32, "causal", 1),
        small("fused: many keys", _both_passes, 17, 290, 3, 5, F32, "holes", 1),
        small("fused: learned bias", _both_passes, 7, 20, 20, 16, F32, "bias"),
        small("fused: bfloat16", _both_passes, 5, 30, 16, 16, BF16, "holes"),
        any_shape("fused: any lengths", _masked, upto(4), upto(200), upto(300), about(64, 32), BF16),
        any_shape("fused: both passes", _both_passes, upto(100), upto(100), 32, 32, F32, "holes"),
        by_row("fused: float32", _masked, 5, 40, 400, 64, F32),
        by_row("fused: bfloat16", _masked, 5, 1, 700, 64, BF16),
    ],
}
