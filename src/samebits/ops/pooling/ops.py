"""Backward of pooling, and unpooling. Each takes ATen's arguments, and declines those that PyTorch would refuse."""

from collections.abc import Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.dtypes import BITS, FLOATS
from samebits.ops._core.paths import Rule, scatter_into
from samebits.ops._core.registry import Served, implements
from samebits.ops.pooling.planes import Planes, gathered, is_gradient
from samebits.ops.pooling.reference import maxima
from samebits.ops.pooling.reference.maxima import Placing, without_strays
from samebits.ops.pooling.reference.windows import Axis
from samebits.runtime import level
from samebits.runtime.inspection import prefers_channels_last
from samebits.runtime.level import Level

_MOST_NEIGHBOURS = 343  # beyond that, a sort is quicker


@implements("_adaptive_avg_pool2d_backward", name="adaptive_avg_pool_backward", given={"rank": 2})
@implements("_adaptive_avg_pool3d_backward", name="adaptive_avg_pool_backward", given={"rank": 3})
def adaptive_average_backward(grad: Tensor, input: Tensor, *, rank: int) -> Served:
    if not is_gradient(grad, input, rank) or grad.is_complex():
        return None
    return gathered(grad, "adaptive", paired_axes(grad, input, rank), input if rank == 2 else None)


def paired_axes(grad: Tensor, input: Tensor, rank: int) -> list[Axis]:
    return [Axis(*pair) for pair in zip(input.shape[-rank:], grad.shape[-rank:], strict=True)]


def sliding(
    input: Tensor, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int],
    ceil_mode: bool, rank: int = 3,
) -> list[Axis] | None:  # fmt: skip
    options = [
        list(given) * (rank if len(given) == 1 else 1) for given in (kernel, stride or kernel, padding, dilation)
    ]
    if any(len(given) != rank for given in options):
        return None
    axes = []
    for size, taps, step, before, gap in zip(input.shape[-rank:], *options, strict=True):
        width = (taps - 1) * gap + 1
        if min(taps, step, gap) < 1 or not 0 <= 2 * before <= width:
            return None
        outputs = (size + 2 * before - width + (step - 1) * ceil_mode) // step + 1
        # No window starts in the padding after the input.
        axes.append(Axis(size, outputs - ((outputs - 1) * step >= size + before), before, step, width))
    return axes


@implements("avg_pool3d_backward")
def average_3d_backward(
    grad: Tensor, input: Tensor, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int],
    ceil_mode: bool, count_padding: bool, divisor: int | None,
) -> Served:  # fmt: skip
    if not is_gradient(grad, input, 3) or grad.is_complex() or divisor == 0:
        return None
    if (axes := sliding(input, kernel, stride, padding, [1], ceil_mode)) is None:
        return None
    if divisor is None:
        return gathered(grad, "padded_average" if count_padding else "average", axes)
    return gathered(grad, "scaled", [*axes[:2], axes[2]._replace(scale=rounded(1 / divisor, grad.dtype))])


def rounded(number: float, dtype: torch.dtype) -> float:
    """To the type in which `dtype` is computed."""
    return number if dtype == torch.float64 else float(np.float32(number))


def to_winners(
    grad: Tensor, input: Tensor, winners: Tensor, placing: Placing, axes: Sequence[Axis], reach: Sequence[int],
    like: Tensor | None,
) -> Served:  # fmt: skip
    """`reach` is how far apart two windows can be along each axis and still overlap."""
    if grad.dtype not in FLOATS or (winners.shape, winners.dtype, winners.device) != (
        grad.shape,
        torch.int64,
        grad.device,
    ):
        return None
    if not (grad.numel() and input.numel()):
        return grad.new_zeros(input.shape), "empty"
    rank = len(reach)
    planes, sizes = Planes.of(input.shape, rank, like), input.shape[-rank:]
    reach = [min(far, outputs - 1) for far, outputs in zip(reach, grad.shape[-rank:], strict=True)]
    grad, winners = planes.view(grad), planes.view(winners)
    if prod(2 * far + 1 for far in reach) <= _MOST_NEIGHBOURS:
        result = backend.pick(maxima.to_winners, grad)(grad, winners, placing, axes, reach)
        mechanism = "gather"
    else:
        if placing == "sliding":
            grad, winners = without_strays(grad, winners, axes)
        # A plane at a time in either format, since the choice of mechanism looks at the shape.
        index, terms = (x.flatten(1, -2).mT.reshape(prod(planes.leading), -1, 1) for x in (winners, grad))
        result = grad.new_zeros(len(index), prod(sizes), 1)
        mechanism = scatter_into(result, index, terms, Rule("sum"))
        result = result.view(len(grad), grad.size(-1), -1).mT.contiguous()
    return planes.restore(result, sizes), mechanism


@implements("adaptive_max_pool2d_backward", name="adaptive_max_pool_backward", given={"rank": 2})
@implements("adaptive_max_pool3d_backward", name="adaptive_max_pool_backward", given={"rank": 3})
def adaptive_max_backward(grad: Tensor, input: Tensor, winners: Tensor, *, rank: int) -> Served:
    if not is_gradient(grad, input, rank) or 0 in input.shape[-rank:]:
        return None
    axes = paired_axes(grad, input, rank)
    reach = [0 if not outputs or size % outputs == 0 else -(-outputs // size) for size, outputs, *_ in axes]
    return to_winners(grad, input, winners, "adaptive", axes, reach, input if rank == 2 else None)


@implements("max_pool3d_with_indices_backward", name="max_pool3d_backward")
def max_3d_backward(
    grad: Tensor, input: Tensor, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int],
    dilation: Sequence[int], ceil_mode: bool, winners: Tensor,
) -> Served:  # fmt: skip
    axes = sliding(input, kernel, stride, padding, dilation, ceil_mode) if is_gradient(grad, input, 3) else None
    if axes is None or list(grad.shape[-3:]) != [axis.outputs for axis in axes]:
        return None
    return to_winners(grad, input, winners, "sliding", axes, [(axis.width - 1) // axis.step for axis in axes], input)


@implements("fractional_max_pool2d_backward", name="fractional_max_pool_backward", given={"rank": 2})
@implements("fractional_max_pool3d_backward", name="fractional_max_pool_backward", given={"rank": 3})
def fractional_max_backward(
    grad: Tensor, input: Tensor, kernel: Sequence[int], outputs: Sequence[int], winners: Tensor, *, rank: int
) -> Served:
    if not (is_gradient(grad, input, rank) and len(kernel) == rank and grad.shape[-rank:] == tuple(outputs)):
        return None
    reach = []
    for size, width, count in zip(input.shape[-rank:], kernel, outputs, strict=True):
        if width < 1 or count + width - 1 > size:
            return None
        # Starts are even steps of (size - width) / (count - 1), shifted at random and rounded down in float32.
        reach.append(int((width + size * 2**-20) * (count - 1) / (size - width)) if count > 1 else 0)
    return to_winners(grad, input, winners, "random", paired_axes(grad, input, rank), reach, None)


@implements("max_unpool2d", name="max_unpool", devices=("CUDA", "CPU"), given={"rank": 2})
@implements("max_unpool3d", name="max_unpool", devices=("CUDA", "CPU"), given={"rank": 3})
def max_unpool(input: Tensor, winners: Tensor, sizes: Sequence[int], *window: Sequence[int], rank: int) -> Served:
    # Under the flag PyTorch refuses this op before it looks at the arguments, so the errors must be ours.
    name = f"max_unpool{rank}d"
    if winners.dtype != torch.int64 or winners.device != input.device:
        raise RuntimeError(
            f"{name}: elements in indices should be type int64, on {input.device}; "
            f"got {winners.dtype} on {winners.device}"
        )
    if input.dim() - rank not in (1, 2) or input.shape != winners.shape or 0 in input.shape[1:]:
        raise RuntimeError(
            f"{name} takes an input and indices of one shape, with {rank + 1} or {rank + 2} dimensions of which only "
            f"the first may be empty; got {list(input.shape)} and {list(winners.shape)}"
        )
    if any(len(given) != rank for given in (sizes, *window)) or min(sizes) < 0 or (window and min(window[0]) < 1):
        raise RuntimeError(
            f"{name} takes {rank} output sizes of 0 or more, and as many positive strides and paddings if any; "
            f"got {', '.join(str(list(given)) for given in (sizes, *window))}"
        )
    leading, size = input.shape[:-rank], prod(sizes)
    index, values = (x.reshape(prod(leading), prod(input.shape[-rank:])) for x in (winners, input))
    if size and values.numel() and input.element_size() in BITS:
        bits = values.view(BITS[input.element_size()])
        out = backend.pick(maxima.unpool, input)(bits, index, size).view(input.dtype)
    else:
        out = input.new_zeros(len(values), size)
        scatter_into(out.unsqueeze(2), index.unsqueeze(2), values.unsqueeze(2), Rule("last"))
    out = out.view(*leading, *sizes)
    if rank == 2 and (out.is_cpu or level.current is Level.HARDWARE) and prefers_channels_last(input):
        out = out.contiguous(memory_format=torch.channels_last)
    return out, "last_write"
