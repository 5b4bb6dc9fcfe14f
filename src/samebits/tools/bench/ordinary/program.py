"""A program with its cycle of batches, and what the builders share."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from samebits.ops._core.draws import Draw

Batch = tuple[Any, ...]

# Batches in a cycle. cuDNN takes up to seconds to tune a convolution or plan an attention for each new size.
LONG_CYCLE, SHORT_CYCLE, ONE_SIZE = 10, 3, 2


@dataclass
class Program:
    """`fn(*batch)` gives a loss if there are `weights`, and else a list of tensors. No step changes a later one."""

    fn: Callable[..., Any]
    batches: list[Batch]
    weights: list[Tensor] = field(default_factory=list)
    compiled: bool = False
    # How many like calls a step loops over. Times are given for one.
    calls: int = 1

    def __call__(self, batch: int = 0) -> list[Tensor]:
        result = self.fn(*self.batches[batch])
        if self.weights:
            result = torch.autograd.grad(result, self.weights, allow_unused=True)
        return [tensor for tensor in result if tensor is not None]


@dataclass
class Sweep(Program):
    """Each of its batches is timed apart, and its time is their geometric mean."""

    labels: list[str] = field(default_factory=list)


def training(
    draw: Draw, network: nn.Module, loss: Callable[..., Tensor], batches: Iterable[Batch], amp: bool = False
) -> Program:
    """A forward and a backward pass. An optimiser would add the same time to every variant, and flatter the ratio."""
    network.to(draw.device).train()
    # Few CPUs have bfloat16 products, and emulating them is very slow.
    if amp and draw.device.type == "cuda":
        loss = torch.autocast("cuda", torch.bfloat16)(loss)
    return Program(loss, list(batches), [weight for weight in network.parameters() if weight.requires_grad])


def sizes(mean: int, count: int) -> list[int]:
    """Distinct, in no order, and within about a tenth of `mean`."""
    low = mean - mean // 10
    return random.Random(mean).sample(range(low, low + max(mean // 5, count)), count)


def is_tiny(draw: Draw) -> bool:
    """Whether to shrink the model as well as its batches, to suit a CPU."""
    return draw.scale < 0.05


def batch_size(draw: Draw, full: int) -> int:
    return max(round(full * draw.scale), 2)


def classes(draw: Draw, *shape: int, of: int) -> Tensor:
    return draw.index(*shape, size=of, skewed=False)


def padding_mask(draw: Draw, rows: int, length: int) -> Tensor:
    """True for the tokens of rows that fill from all to a half of `length`."""
    lengths = torch.linspace(length, length // 2 + 1, rows, device=draw.device).round()
    return torch.arange(length, device=draw.device) < lengths[:, None]
