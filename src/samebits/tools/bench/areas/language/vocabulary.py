"""Losses over a vocabulary, and a shard of its embedding. Under the mode a "by name" row calls `samebits.ops`."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from samebits import ops
from samebits.runtime import level
from samebits.tools.bench.workload import Builder, Case, Inputs, bytes_of, with_backward


def cross_entropy(draw: Inputs, by_name: bool) -> Case:
    tokens, classes = draw.scaled(8192), 128_000
    logits, target = draw.normal(tokens, classes, dtype=torch.bfloat16), draw.index(tokens, classes)

    def loss(x: Tensor) -> Tensor:
        return (ops.fused_cross_entropy if by_name and level.current else functional.cross_entropy)(x, target)

    logits.requires_grad_()
    return Case(lambda: torch.autograd.grad(loss(logits), [logits]), bytes_of(logits, target, logits))


def projected(draw: Inputs) -> Case:
    tokens, classes, width = draw.scaled(8192), draw.scaled(128_000), 4096
    x, target = draw.normal(tokens, width, dtype=torch.bfloat16).requires_grad_(), draw.index(tokens, classes)
    weight = (draw.normal(classes, width, dtype=torch.bfloat16) / width**0.5).requires_grad_()

    def loss() -> Tensor:
        if level.current:
            return ops.linear_cross_entropy(x, weight, target)
        return functional.cross_entropy(functional.linear(x, weight).float(), target)

    return Case(lambda: torch.autograd.grad(loss(), [x, weight]), 2 * bytes_of(x, weight))


def shard(draw: Inputs, by_name: bool) -> Case:
    """One of 8 ranks. Plain PyTorch sends the other ranks' tokens to row 0, and zeroes what comes back."""
    count, rows, width = draw.scaled(65_536), draw.scaled(16_000), 4096
    tokens, table = draw.index(count, 8 * rows), draw.normal(rows, width, dtype=torch.bfloat16)
    upstream = draw.normal(count, width, dtype=torch.bfloat16)

    def lookup(weight: Tensor) -> Tensor:
        if by_name and level.current:
            return ops.embedding_shard(tokens, weight, rows)
        foreign = (tokens < rows) | (tokens >= 2 * rows)
        return functional.embedding((tokens - rows).masked_fill_(foreign, 0), weight).masked_fill_(foreign[:, None], 0)

    return Case(with_backward(lookup, table, upstream), bytes_of(tokens, upstream, table) + upstream.nbytes // 4)


WORKLOADS: dict[str, Builder] = {
    "cross_entropy 8192x128k bf16 bwd": partial(cross_entropy, by_name=False),
    "fused_cross_entropy 8192x128k bf16 bwd by name": partial(cross_entropy, by_name=True),
    "linear_cross_entropy 8192x4096x128k bf16 bwd by name": projected,
    "embedding shard 1/8 64kx4096 bf16 bwd": partial(shard, by_name=False),
    "embedding shard 1/8 64kx4096 bf16 bwd by name": partial(shard, by_name=True),
}
