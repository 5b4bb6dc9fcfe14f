"""Loops of one small call, in which the way to the kernel costs more than the kernel."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from samebits.ops._core.draws import Draw
from samebits.tools.bench.ordinary.program import Batch, Program, classes, sizes

_LOOPS, _CALLS, _WIDTH = 4, 50, 128


def _looped(call: Callable[..., Tensor], arguments: list[Batch], reset: Callable[[], object] = tuple) -> Program:
    def loop(*batch: Batch) -> list[Tensor]:
        reset()
        # In every variant, since handing a pass to autograd's thread takes longer than these calls.
        with torch.autograd.set_multithreading_enabled(False):
            for each in batch:
                result = call(*each)
        return [result.clone()]

    return Program(loop, [tuple(arguments[start::_LOOPS]) for start in range(_LOOPS)], calls=_CALLS)


def indexed(draw: Draw, call: Callable[..., Tensor], expanded: bool = False, backward: bool = False) -> Program:
    """`call(table, index, terms)`, with about 7,000 terms for 3,000 rows."""
    counts, heights = (sizes(draw.scaled(mean), _LOOPS * _CALLS) for mean in (7000, 3000))
    terms, table = draw.values(max(counts), _WIDTH), torch.zeros(max(heights), _WIDTH, device=draw.device)
    arguments: list[Batch] = []
    for count, height in zip(counts, heights, strict=True):
        index = classes(draw, count, of=height)
        index = index[:, None].expand(-1, _WIDTH) if expanded else index
        arguments.append((table[:height].detach().requires_grad_(backward), index, terms[:count]))
    return _looped(call, arguments, table.zero_)


def assign(table: Tensor, index: Tensor, terms: Tensor) -> Tensor:
    table[index] = terms
    return table


def select_with_backward(table: Tensor, index: Tensor, upstream: Tensor) -> Tensor:
    return torch.autograd.grad(table.index_select(0, index), table, upstream)[0]


def attention(draw: Draw) -> Program:
    # In float32, which cuDNN doesn't serve: it would make a plan for each length.
    lengths = [16 + 7 * number % 47 for number in range(_LOOPS * _CALLS)]
    return _looped(F.scaled_dot_product_attention, [tuple(draw.values(3, 2, 4, n, 32)) for n in lengths])
