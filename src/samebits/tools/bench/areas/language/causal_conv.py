"""Causal depthwise convolution with SiLU, over 8 sequences of 4096 steps and 4096 channels."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from samebits import ops
from samebits.runtime import level
from samebits.tools.bench.areas.coverage import _both_ways
from samebits.tools.bench.workload import Builder, Case, Inputs, bytes_of

_BATCH, _WIDTH = 8, 4


def _stock(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    padded = functional.conv1d(x, weight[:, None], bias, padding=_WIDTH - 1, groups=len(weight))
    return functional.silu(padded[..., : x.size(2)])


def _inputs(draw: Inputs, channels_last: bool) -> tuple[Tensor, Tensor, Tensor]:
    side = max(round(4096 * draw.scale**0.5), 8)
    x, weight, bias = (draw.normal(*s, dtype=torch.bfloat16) for s in ((_BATCH, side, side), (side, _WIDTH), (side,)))
    return x.mT if channels_last else x, weight, bias


def _by_name(draw: Inputs, channels_last: bool, packed: bool = False) -> Case:
    """Our op under the mode, and otherwise `F.conv1d`, which takes packed sequences as a batch."""
    x, weight, bias = _inputs(draw, channels_last)
    bounds = torch.arange(_BATCH + 1, device=x.device) * x.size(2)

    def convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if not level.current:
            return _stock(x, weight, bias)
        if not packed:
            return ops.causal_conv1d(x, weight, bias, activation="silu")
        joined = ops.causal_conv1d(x.mT.flatten(0, 1).T[None], weight, bias, activation="silu", cu_seqlens=bounds)
        return joined.mT.view(x.mT.shape).mT

    # In the input's layout, as the layers after it would hand it back.
    upstream, inputs = torch.randn_like(x), [each.requires_grad_() for each in (x, weight, bias)]
    return Case(lambda: torch.autograd.grad(convolve(*inputs), inputs, upstream), 2 * bytes_of(*inputs, upstream))


WORKLOADS: dict[str, Builder] = {
    "causal depthwise conv1d bwd bf16": lambda draw: _both_ways(_stock, *_inputs(draw, False)[:2]),
    "causal_conv1d bwd bf16": partial(_by_name, channels_last=False),
    "causal_conv1d channels last bwd bf16": partial(_by_name, channels_last=True),
    "causal_conv1d packed bwd bf16": partial(_by_name, channels_last=True, packed=True),
}
