"""Samples of the steps of a mixture of experts. In the small ones, expert number `count` marks a dropped choice."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from samebits import ops
from samebits.ops._core.calls import Axis, Call, backward, either, forward
from samebits.ops._core.draws import BF16, F16, F32, F64, Draw
from samebits.ops._core.samples import Sample, about, any_shape, by_row, probed, small, timed, typical, upto


def permute(x: Tensor, experts: Tensor, count: int | None = None) -> Tensor:
    ids, order = experts.flatten().sort(stable=True)
    rows = x.index_select(0, order // experts.size(1))
    return rows if count is None else rows.masked_fill(ids[:, None] == count, 0)


def unpermute(rows: Tensor, experts: Tensor, count: int, weights: Tensor | None = None) -> Tensor:
    ids, order = experts.flatten().sort(stable=True)
    rows = rows.masked_fill(ids[:, None] == count, 0)
    if weights is not None:
        rows = rows * weights.masked_fill(experts == count, 0).flatten()[order, None]
    return rows.new_zeros(len(experts), rows.size(1)).index_add(0, order // experts.size(1), rows)


def multiply(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    *groups, rest = x.tensor_split(offsets.tolist())
    products = [rows @ each for rows, each in zip(groups, weight, strict=True)]
    return torch.cat([*products, x.new_zeros(len(rest), weight.size(2))])


def _dense_map(weights: Tensor, experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    dense = weights.new_zeros(len(weights), count)
    return dense.scatter(1, experts, weights), torch.zeros_like(dense, dtype=torch.bool).scatter(1, experts, True)


def _topk(draw: Draw, rows: int, width: int, k: int, dtype: torch.dtype) -> Call:
    def pick(x: Tensor) -> list[Tensor]:
        return [each[..., :k] for each in (x.sort(descending=True, stable=True) if draw.wide else x.topk(k))]

    return forward(pick, draw.values(2, draw.scaled(rows), width, dtype=dtype, special=60).round())


def _map(draw: Draw, tokens: int, count: int) -> Call:
    weights = draw.values(tokens, 3, dtype=BF16, special=60)
    experts = draw.index(tokens, count + 1, size=2**20).argsort(stable=True)[:, :3]
    route = either(ops.routing_map, lambda w, at, count: [x[:, :count] for x in _dense_map(w, at, count + 1)])
    return forward(route, weights, experts, count)


def _permuted(x: Tensor, experts: Tensor, count: int) -> Tensor:
    return ops.permute_tokens(x, ops.TokenPlan(experts, count))


def _permute(draw: Draw, tokens: int, k: int, width: int, dtype: torch.dtype, count: int = 5) -> Call:
    experts = draw.index(draw.scaled(tokens), k, size=count + 1)
    x, upstream = draw.values(len(experts), width, dtype=dtype), draw.upstream(dtype=dtype)
    return backward(either(_permuted, permute), x, experts, count, upstream=upstream, with_result=True)


def _unpermute(draw: Draw, tokens: int, k: int, width: int, dtype: torch.dtype, count: int = 5) -> Call:
    tokens = draw.scaled(tokens)
    experts = draw.index(tokens, k, size=count + 1)
    upstream, *inputs = (draw.values(*s, dtype=dtype) for s in ((tokens, width), (tokens * k, width), (tokens, k)))
    combine = either(
        lambda rows, weights, experts: ops.unpermute_tokens(rows, ops.TokenPlan(experts, count), weights),
        lambda rows, weights, experts: unpermute(rows, experts, count, weights),
    )
    # The sign of a dropped choice's zeros is not PyTorch's to define.
    return backward(combine, *inputs, experts, leaves=2, upstream=upstream, with_result=True, signed_zeros=False)


def _grouped(draw: Draw, rows: int, inner: int, outer: int, dtype: torch.dtype) -> Call:
    """With empty groups, and rows that are in none."""
    rows, op = draw.scaled(rows), either(ops.grouped_mm, multiply)
    offsets = torch.tensor([0, rows - 12, rows - 12, rows - 3], device=draw.device).relu()
    upstream, *inputs = (draw.values(*s, dtype=dtype) for s in ((rows, outer), (rows, inner), (4, outer, inner)))
    fields: dict[str, Any] = {"upstream": upstream, "with_result": True, "signed_zeros": False}
    return backward(lambda x, weight, offsets: op(x, weight.mT, offsets), *inputs, offsets, leaves=2, **fields)


def _routed(draw: Draw, tokens: int = 16384, count: int = 32) -> tuple[Tensor, Tensor]:
    """A router's weights and its 8 experts for each token."""
    weights, experts = draw.values(draw.scaled(tokens), count).softmax(1).topk(8)
    return weights.bfloat16(), experts


def _router_topk(draw: Draw) -> Call:
    return forward(lambda x: tuple(x.topk(8)), draw.values(draw.scaled(65536), 256, dtype=BF16))


def _routed_map(draw: Draw, tokens: int, count: int, passes: Callable[..., Call]) -> Call:
    return passes(either(ops.routing_map, _dense_map), *_routed(draw, tokens, count), count)


def _routed_permute(draw: Draw) -> Call:
    """With the sort, which unpermuting then shares."""
    experts = _routed(draw)[1]
    op = either(partial(_permuted, count=32), permute)
    return backward(op, draw.values(len(experts), 2048, dtype=BF16), experts)


def _routed_unpermute(draw: Draw, passes: Callable[..., Call]) -> Call:
    weights, experts = _routed(draw)
    plan, order = ops.TokenPlan(experts, 32), experts.flatten().argsort(stable=True)
    tokens = order // 8
    combine = either(
        lambda rows, weights: ops.unpermute_tokens(rows, plan, weights),
        lambda rows, w: rows.new_zeros(len(w), 2048).index_add_(0, tokens, rows * w.flatten()[order, None]),
    )
    return passes(combine, draw.values(len(order), 2048, dtype=BF16), weights)


def _routed_product(draw: Draw) -> Call:
    experts = _routed(draw)[1]
    offsets, weight = ops.TokenPlan(experts, 32).offsets, draw.values(32, 8 * draw.scaled(192), 2048, dtype=BF16)
    op = either(lambda x, w: ops.grouped_mm(x, w.mT, offsets), lambda x, w: F.grouped_mm(x, w.mT, offs=offsets))
    return backward(op, draw.values(experts.numel(), 2048, dtype=BF16), weight, leaves=2)


def _by_expert(draw: Draw, rows: int, inner: int, columns: int, dtype: torch.dtype) -> Call:
    """Each row times its expert's weight, as transformers does it."""

    def run(x: Tensor, experts: Tensor, weight: Tensor) -> Tensor:
        order, ends = experts.argsort(stable=True), experts.bincount(minlength=len(weight)).cumsum(0)
        # PyTorch takes only dense, aligned weights.
        rows, weight = x[order], weight.clone(memory_format=torch.contiguous_format).mT
        products = multiply(rows, weight, ends) if draw.wide else F.grouped_mm(rows, weight, offs=ends.int())
        return products[order.argsort()]

    x, weight = draw.values(rows, inner, dtype=dtype), draw.values(5, columns, inner, dtype=dtype)
    return forward(run, x, draw.index(rows, size=5), weight, rows=Axis((0, 0), 0))


SAMPLES: dict[str, list[Sample]] = {
    "topk": [
        typical("passes: topk bf16", _topk, 9, 256, 8, BF16),
        small("passes: topk odd", _topk, 9, 37, 5, F32),
        small("passes: topk f64", _topk, 9, 6, 6, F64),
        any_shape("ties", _topk, upto(30), about(8, 2), 2, F16),
        probed("ties", _topk, 2048, 256, 8, F32),
        timed("router topk 64kx256 top8", _router_topk),
    ],
    "routing_map": [
        typical("dense: routing_map", _map, 35, 40),
        any_shape("top 3", _map, upto(60), about(9, 3)),
        probed("top 8", _routed_map, 1024, 16, backward),
        timed("moe routing map 64kx256 top8", _routed_map, 65536, 256, forward),
    ],
    "permute_tokens": [
        typical("spread: permute_tokens", _permute, 7, 3, 40, BF16),
        any_shape("top 2", _permute, upto(60), 2, about(24, 8), F16, about(8)),
        probed("top 8", _permute, 1024, 8, 64, F32, 16),
        timed("moe permute 16kx2048 top8 bwd", _routed_permute),
    ],
    "unpermute_tokens": [
        typical("collect: unpermute_tokens bf16", _unpermute, 3, 8, 264, BF16),
        small("spread: unpermute_tokens odd", _unpermute, 3, 11, 515, F32),
        any_shape("top 2", _unpermute, upto(60), 2, about(24, 8), F16, about(8)),
        probed("top 8", _unpermute, 1024, 8, 64, F32, 16),
        timed("moe unpermute 16kx2048 top8", _routed_unpermute, forward),
        timed("moe unpermute 16kx2048 top8 bwd", _routed_unpermute, partial(backward, leaves=2)),
    ],
    "grouped_mm": [
        typical("tiles: grouped_mm", _grouped, 143, 72, 24, F16),
        any_shape("f16", _grouped, upto(200, 2), about(24, 8), about(24, 8), F16),
        any_shape("bf16", _grouped, upto(200, 2), about(24, 8), about(24, 8), BF16),
        probed("bf16", _grouped, 8192, 64, 64, BF16),
        timed("moe grouped_mm 128kx2048x1536 bwd", _routed_product),
    ],
}

BATCHES = {
    "grouped_mm": [
        small("groups: routed rows", _by_expert, 20, 24, 16, F32),
        *(by_row(f"groups: routed rows in {x}", _by_expert, 150, 520, 40, x) for x in (F32, BF16)),
    ],
}

HARDWARE = {
    "grouped_mm": [
        small("groups: routed rows", _by_expert, 20, 24, 16, F32),
        small("tiles: with gradients", _grouped, 40, 24, 16, BF16),
        by_row("groups: routed rows", _by_expert, 150, 520, 40, BF16),
    ],
}
