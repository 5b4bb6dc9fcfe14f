"""The steps of a mixture of experts. Under the mode a row calls our op by name, and otherwise PyTorch's usual form."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from samebits import ops
from samebits.runtime import level
from samebits.tools.bench.areas.coverage import _both_ways
from samebits.tools.bench.workload import Builder, Case, Inputs, bytes_of

_TOKENS, _WIDTH, _EXPERTS, _K = 16384, 2048, 32, 8


def _picks(draw: Inputs, tokens: int, experts: int) -> tuple[Tensor, Tensor]:
    weights, picked = draw.normal(draw.scaled(tokens), experts).softmax(1).topk(_K)
    return weights.bfloat16(), picked


def _topk(draw: Inputs) -> Case:
    x = draw.normal(draw.scaled(65536), 256, dtype=torch.bfloat16)
    return Case(lambda: tuple(x.topk(_K)), bytes_of(x, *x.topk(_K)))


def _routing_map(draw: Inputs) -> Case:
    weights, experts = _picks(draw, 65536, 256)

    def call() -> tuple[Tensor, Tensor]:
        if level.current:
            return ops.routing_map(weights, experts, 256)
        probabilities = weights.new_zeros(len(weights), 256)
        taken = torch.zeros_like(probabilities, dtype=torch.bool)
        return probabilities.scatter(1, experts, weights), taken.scatter(1, experts, True)

    return Case(call, bytes_of(weights, experts, *call()))


def _permute(draw: Inputs) -> Case:
    """With the sort, which unpermuting then shares."""
    experts = _picks(draw, _TOKENS, _EXPERTS)[1]

    def permute(x: Tensor) -> Tensor:
        if level.current:
            return ops.permute_tokens(x, ops.TokenPlan(experts, _EXPERTS))
        return x.index_select(0, experts.flatten().argsort(stable=True) // _K)

    return _both_ways(permute, draw.normal(len(experts), _WIDTH, dtype=torch.bfloat16))


def _unpermute(draw: Inputs, backward: bool) -> Case:
    weights, experts = _picks(draw, _TOKENS, _EXPERTS)
    plan, order = ops.TokenPlan(experts, _EXPERTS), experts.flatten().argsort(stable=True)
    rows, tokens = draw.normal(len(order), _WIDTH, dtype=torch.bfloat16), order // _K

    def unpermute(rows: Tensor, weights: Tensor) -> Tensor:
        if level.current:
            return ops.unpermute_tokens(rows, plan, weights)
        return rows.new_zeros(len(weights), _WIDTH).index_add_(0, tokens, rows * weights.flatten()[order, None])

    if backward:
        return _both_ways(unpermute, rows, weights)
    return Case(partial(unpermute, rows, weights), bytes_of(rows, weights, rows[: len(weights)]))


def _grouped_mm(draw: Inputs) -> Case:
    experts = _picks(draw, _TOKENS, _EXPERTS)[1]
    offsets = ops.TokenPlan(experts, _EXPERTS).offsets

    def multiply(x: Tensor, weight: Tensor) -> Tensor:
        if level.current:
            return ops.grouped_mm(x, weight.mT, offsets)
        return functional.grouped_mm(x, weight.mT, offs=offsets)

    weight = draw.normal(_EXPERTS, 8 * draw.scaled(192), _WIDTH, dtype=torch.bfloat16)
    return _both_ways(multiply, draw.normal(experts.numel(), _WIDTH, dtype=torch.bfloat16), weight)


WORKLOADS: dict[str, Builder] = {
    "router topk 64kx256 top8": _topk,
    "moe routing map 64kx256 top8": _routing_map,
    "moe permute 16kx2048 top8 bwd": _permute,
    "moe unpermute 16kx2048 top8": partial(_unpermute, backward=False),
    "moe unpermute 16kx2048 top8 bwd": partial(_unpermute, backward=True),
    "moe grouped_mm 128kx2048x1536 bwd": _grouped_mm,
}
