"""Causal convolution. Its float64 form is `F.conv1d`."""

import torch
import torch.nn.functional as F

from samebits import ops
from tests.cases.base import BF16, F32, case
from tests.cases.moe import gradients, joined


def convolve(x, weight, bias=None, *, activation=None, cu_seqlens=None):
    pieces = [x] if cu_seqlens is None else x.tensor_split(cu_seqlens[1:-1].tolist(), 2)
    padded = [F.pad(piece, (weight.size(1) - 1, 0)) for piece in pieces if piece.size(2)]
    z = torch.cat([F.conv1d(piece, weight[:, None], bias, groups=len(weight)) for piece in padded], 2)
    return F.silu(z) if activation else z


@case("causal_conv1d bf16", "causal_conv1d/time_last", portable=False, shape=(2, 3, 40), dtype=BF16, width=4)
@case(
    "causal_conv1d packed", "causal_conv1d/channels_last", portable=False, sample=True,
    shape=(1, 8, 13), dtype=F32, width=2, bounds=[0, 1, 1, 8, 13],
)  # fmt: skip
def _(draw, shape, dtype, width, bounds=None):
    upstream, x, weight, bias = (draw.values(*s, dtype=dtype) for s in (shape, shape, (shape[1], width), shape[1:2]))
    if bounds:
        x, bounds = x.mT.contiguous().mT, torch.tensor(bounds, device=draw.device)
    op = convolve if draw.wide else ops.causal_conv1d
    return joined(gradients(lambda *args: op(*args, activation="silu", cu_seqlens=bounds), upstream, x, weight, bias))
