"""Samples of causal convolution and the linear recurrences. The timed ones are layers of Qwen3-Next and Mamba-2."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from samebits import ops
from samebits.ops._core.calls import Axis, Call, backward, either, forward
from samebits.ops._core.draws import BF16, F32, Draw
from samebits.ops._core.samples import Sample, about, any_shape, by_row, probed, small, timed, typical, upto
from samebits.ops.sequence.reference.recurrent import Operands, Options, chunked


def convolve(x: Tensor, weight: Tensor, bias: Any = None, *, activation: Any = None, cu_seqlens: Any = None) -> Tensor:
    pieces = [x] if cu_seqlens is None else x.tensor_split(cu_seqlens[1:-1].tolist(), 2)
    padded = [F.pad(piece, (weight.size(1) - 1, 0)) for piece in pieces if piece.size(2)]
    z = torch.cat([F.conv1d(piece, weight[:, None], bias, groups=len(weight)) for piece in padded], 2)
    return F.silu(z) if activation else z


def _conv(draw: Draw, batch: int, channels: int, time: int, width: int, *cuts: int, dtype: torch.dtype = F32) -> Call:
    """With `cuts`, packed sequences with the channels last in memory."""
    shape, bounds = (batch, channels, draw.scaled(time)), None
    upstream, x, weight, bias = (draw.values(*s, dtype=dtype) for s in (shape, shape, (channels, width), (channels,)))
    if cuts:
        x, bounds = x.mT.contiguous().mT, torch.tensor([0, *cuts, time], device=draw.device).clamp(max=time)
    op = partial(either(ops.causal_conv1d, convolve), activation="silu", cu_seqlens=bounds)
    return backward(op, x, weight, bias, leaves=3, upstream=upstream, with_result=True)


def conv_layer(draw: Draw, channels_last: bool = False, packed: bool = False, by_name: bool = True) -> Call:
    """8 sequences of 4096 steps and 4096 channels. `F.conv1d` takes packed sequences as a batch."""
    side = max(round(4096 * draw.scale**0.5), 8)
    x, weight, bias = (draw.values(*shape, dtype=BF16) for shape in ((8, side, side), (side, 4), (side,)))
    x, bounds = x.mT if channels_last else x, torch.arange(9, device=x.device) * side

    def plain(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.silu(F.conv1d(x, weight[:, None], bias, padding=3, groups=side)[..., :side])

    def ours(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if not packed:
            return ops.causal_conv1d(x, weight, bias, activation="silu")
        joined = ops.causal_conv1d(x.mT.flatten(0, 1).T[None], weight, bias, activation="silu", cu_seqlens=bounds)
        return joined.mT.view(x.mT.shape).mT

    if not by_name:
        return backward(plain, x, weight, leaves=2)
    # The gradient has the input's layout, as the layers after it would hand it back.
    return backward(either(ours, plain), x, weight, bias, leaves=3, upstream=torch.randn_like(x))


def _one_head(draw: Draw, op: str, batch: int, time: int, width: int) -> Call:
    a, b, c = (draw.between(-1, 1, batch, time, 1, width) for _ in range(3))
    if op == "delta":
        gates = draw.between(-0.5, 0, batch, time, 1), draw.between(0, 1, batch, time, 1)
        fn, inputs = partial(ops.gated_delta_rule, normalize_qk=True), (a, b, c, *gates)
    else:
        gates = draw.between(-2, 1, batch, time, 1), draw.between(-1, -0.5, 1)
        fn, inputs = partial(ops.mamba2_scan, dt_softplus=True), (a, *gates, b, c)

    def flat(*inputs: Tensor) -> Tensor:
        return torch.cat([x.flatten() for x in fn(*inputs)])

    return backward(flat, *inputs, leaves=5, upstream=lambda y: draw.between(-1, 1, len(y)), signed_zeros=False)


def _layer(ours: Any, plain: Any, inputs: list[Tensor], result: Tensor) -> Call:
    fn = either(ours, plain) if plain else ours
    return backward(fn, *inputs, leaves=len(inputs), upstream=torch.randn_like(result), cpu_control=False)


def delta_layer(draw: Draw, batch: int, time: int = 4096, packed: bool = False, plain: bool = True) -> Call:
    """If `plain`, the chunked form in plain torch runs outside the mode. It takes packed sequences as a batch."""
    normal = partial(draw.values, batch, draw.scaled(time), dtype=BF16)
    inputs = [normal(16, 128), normal(16, 128), normal(32, 128), -normal(32).float().abs() / 8, normal(32).sigmoid()]
    bounds = torch.arange(batch + 1, device=draw.device) * draw.scaled(time)

    def ours(*args: Any) -> Any:
        if not packed:
            return ops.gated_delta_rule(*args, normalize_qk=True)[0]
        rows: Any = (x.flatten(0, 1).unsqueeze(0) for x in args)
        return ops.gated_delta_rule(*rows, normalize_qk=True, cu_seqlens=bounds)[0].view_as(args[2])

    def in_torch(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        return chunked(Operands(q, k, v, g, beta, None, None, None, None), Options(128**-0.5, normalize=True))[0]

    return _layer(ours, plain and in_torch, inputs, inputs[2])


def mamba_layer(draw: Draw, batch: int, time: int = 4096, plain: bool = True) -> Call:
    normal = partial(draw.values, batch, draw.scaled(time), dtype=BF16)
    (skip, bias), rates = draw.values(2, 64, dtype=BF16), -torch.arange(1.0, 65, device=draw.device)
    inputs = [normal(64, 64), normal(64), rates, normal(1, 128), normal(1, 128), skip.clone(), bias - 4]

    def ours(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, bias: Tensor) -> Tensor:
        return ops.mamba2_scan(x, dt, A, B, C, D=D, dt_bias=bias, dt_softplus=True)[0]

    def in_torch(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, bias: Tensor) -> Tensor:
        return chunked(Operands(C, B, x, dt, None, A, D, bias, None), Options(softplus=True))[0]

    return _layer(ours, plain and in_torch, inputs, inputs[0])


SAMPLES: dict[str, list[Sample]] = {
    "causal_conv1d": [
        small("time_last: causal_conv1d bf16", _conv, 2, 3, 40, 4, dtype=BF16),
        typical("channels_last: causal_conv1d packed", _conv, 1, 8, 13, 2, 1, 1, 8),
        any_shape("batch", _conv, upto(3), about(8), upto(300), 4),
        any_shape("packed", _conv, 1, about(8), upto(300), 4, upto(100)),
        probed("batch", _conv, 4, 64, 4096, 4),
        timed("causal_conv1d bwd bf16", conv_layer),
        timed("causal_conv1d channels last bwd bf16", conv_layer, channels_last=True),
        timed("causal_conv1d packed bwd bf16", conv_layer, channels_last=True, packed=True),
    ],
    "gated_delta_rule": [
        typical("chunked: gated_delta_rule", _one_head, "delta", 1, 35, 8),
        any_shape("one head", _one_head, "delta", upto(2), upto(100), about(16, 8)),
        probed("layer", delta_layer, 1, 1000, plain=False),
        timed("gated_delta_rule 4x4096 bwd bf16", delta_layer, 4),
        timed("gated_delta_rule packed bwd bf16", delta_layer, 16, 1000, packed=True),
    ],
    "mamba2_scan": [
        small("chunked: mamba2_scan", _one_head, "mamba", 1, 35, 8),
        any_shape("one head", _one_head, "mamba", upto(2), upto(100), about(16, 8)),
        probed("layer", mamba_layer, 1, 1000, plain=False),
        timed("mamba2_scan 1x4096 bwd bf16", mamba_layer, 1),
    ],
}


def _rows(draw: Draw, op: str, batch: int, time: int, width: int, signed_zeros: bool = True) -> Call:
    """Two heads share a group. Padding is zeros."""
    q, k, v = (draw.between(-1, 1, batch, time, heads, width) for heads in (1, 1, 2))
    gate, beta = draw.between(-0.5, 0, batch, time, 2), draw.between(0, 1, batch, time, 2)
    axes: Any = {"rows": Axis((0,) * 5, 0), "padded": Axis((1,) * 5, 1), "signed_zeros": signed_zeros}
    if op == "delta":
        return forward(lambda *args: ops.gated_delta_rule(*args, normalize_qk=True)[0], q, k, v, gate, beta, **axes)
    rates, skip = draw.between(-1, -0.5, 2), draw.between(-1, 1, 2)
    return forward(
        lambda x, dt, B, C, _: ops.mamba2_scan(x, dt, rates, B, C, D=skip, dt_softplus=True)[0],
        v,
        gate,
        k,
        q,
        beta,
        **axes,
    )


BATCHES: dict[str, list[Sample]] = {
    "gated_delta_rule": [
        typical("stepwise: few tokens", _rows, "delta", 2, 5, 24, signed_zeros=False),
        any_shape("two heads", _rows, "delta", upto(2), upto(20), about(16, 8)),
        by_row("stepwise: two chunks", _rows, "delta", 4, 70, 16),
    ],
    "mamba2_scan": [
        small("stepwise: few tokens", _rows, "mamba", 2, 5, 24, signed_zeros=False),
        by_row("stepwise: two chunks", _rows, "mamba", 4, 70, 16),
    ],
}

HARDWARE: dict[str, list[Sample]] = {
    "gated_delta_rule": [typical("stepwise: few tokens", _rows, "delta", 2, 5, 24, signed_zeros=False)],
    "mamba2_scan": [small("stepwise: gradients", _one_head, "mamba", 1, 5, 8)],
}
