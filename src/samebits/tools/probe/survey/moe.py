"""A call for each step of a mixture of experts, and for causal convolution.

Outside the mode the control for an op by name is the PyTorch code that it stands in for.
"""

import torch
from torch import Tensor
from torch.nn import functional

from samebits import ops
from samebits.runtime import level
from samebits.tools.bench.workload import Inputs
from samebits.tools.probe.survey.call import Builder, Probe, backward, forward

_EXPERTS, _K, _WIDTH = 16, 8, 64


def _picks(draw: Inputs) -> tuple[Tensor, Tensor]:
    weights, experts = draw.normal(draw.scaled(2**10), _EXPERTS).topk(_K)
    return weights, experts


def _routing_map(weights: Tensor, experts: Tensor) -> Tensor:
    if level.current:
        return ops.routing_map(weights, experts, _EXPERTS)[0]
    return weights.new_zeros(len(weights), _EXPERTS).scatter(1, experts, weights)


def _permute(x: Tensor, experts: Tensor) -> Tensor:
    if level.current:
        return ops.permute_tokens(x, ops.TokenPlan(experts, _EXPERTS))
    return x.index_select(0, experts.flatten().argsort(stable=True) // _K)


def _unpermute(rows: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    if level.current:
        return ops.unpermute_tokens(rows, ops.TokenPlan(experts, _EXPERTS), weights)
    order = experts.flatten().argsort(stable=True)
    return rows.new_zeros(len(experts), _WIDTH).index_add(0, order // _K, rows * weights.flatten()[order, None])


def _multiply(weight: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    if level.current:
        return ops.grouped_mm(x, weight, offsets)
    return torch.cat([rows @ each for rows, each in zip(x.tensor_split(offsets[:-1].tolist()), weight, strict=True)])


def _convolve(weight: Tensor, x: Tensor) -> Tensor:
    if level.current:
        return ops.causal_conv1d(x, weight, activation="silu")
    return functional.silu(functional.conv1d(x, weight[:, None], padding=3, groups=_WIDTH)[..., :-3])


def _permuting(draw: Inputs) -> Probe:
    experts = _picks(draw)[1]
    return backward(_permute, draw.normal(len(experts), _WIDTH), experts)


def _unpermuting(draw: Inputs) -> Probe:
    weights, experts = _picks(draw)
    return backward(_unpermute, draw.normal(experts.numel(), _WIDTH), weights.requires_grad_(), experts)


def _multiplying(draw: Inputs) -> Probe:
    experts = _picks(draw)[1]
    weight, x = (draw.normal(*s, _WIDTH, dtype=torch.bfloat16) for s in ((_EXPERTS, _WIDTH), (experts.numel(),)))
    return backward(_multiply, weight, x, ops.TokenPlan(experts, _EXPERTS).offsets)


CALLS: dict[str, Builder] = {
    "topk": lambda draw: forward(lambda x: tuple(x.topk(_K)), draw.normal(draw.scaled(2**12), 256).round()),
    "routing_map": lambda draw: backward(_routing_map, *_picks(draw)),
    "permute_tokens": _permuting,
    "unpermute_tokens": _unpermuting,
    "grouped_mm": _multiplying,
    "causal_conv1d": lambda draw: backward(
        _convolve, draw.normal(_WIDTH, 4), draw.normal(4, _WIDTH, draw.scaled(2**12))
    ),
}
