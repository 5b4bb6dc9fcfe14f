"""Samples of convolutions."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv1d_weight

from samebits.ops._core.calls import Axis, Call, backward, forward
from samebits.ops._core.draws import BF16, F32, Draw
from samebits.ops._core.samples import Sample, about, any_shape, by_row, small, typical, upto


def _convolution(
    draw: Draw, batch: int, channels: int, outputs: int, taps: int, *sides: int, stride: int = 1, groups: int = 1,
    transposed: bool = False, channels_last: bool = False, dtype: torch.dtype = F32, tf32: bool = False,
) -> Call:  # fmt: skip
    """With as much padding as keeps the size, if the stride is 1."""
    rank, ends = len(sides), (channels, outputs // groups) if transposed else (outputs, channels // groups)
    x = draw.values(batch, *sides, channels, dtype=dtype).movedim(-1, 1)
    weight, bias = draw.values(*ends, *[taps] * rank, dtype=dtype), draw.values(outputs, dtype=dtype)
    options: Any = [stride] * rank, [taps // 2] * rank, [1] * rank, transposed, [0] * rank, groups

    def convolve(*operands: Tensor) -> Tensor:
        # This form takes the TF32 switch as an argument.
        result: Tensor = torch.ops.aten._convolution(*operands, *options, False, True, True, tf32)
        return result

    padded = Axis((2,), 2) if stride == 1 else None
    return forward(convolve, x if channels_last else x.contiguous(), weight, bias, rows=Axis((0,), 0), padded=padded)


def _depthwise(draw: Draw, /, batch: int, channels: int, *sizes: int, **options: Any) -> Call:
    return _convolution(draw, batch, channels, channels, *sizes, groups=channels, **options)


BATCHES: dict[str, list[Sample]] = {
    "convolution": [
        typical("ordered: 3x3 bf16", _convolution, 2, 24, 20, 3, 5, 6, dtype=BF16),
        typical("ordered: depthwise, channels last", _depthwise, 2, 8, 3, 5, 6, channels_last=True),
        small("ordered: transposed in groups", _convolution, 2, 6, 10, 4, 9, stride=2, groups=2, transposed=True),
        small("ordered: 1x1 bf16", _convolution, 3, 16, 20, 1, 2, 6, dtype=BF16),
        any_shape("3x3", _convolution, upto(4), about(16), about(16), 3, upto(20), upto(20), dtype=BF16),
        any_shape("depthwise", _depthwise, upto(4), about(8), 4, upto(300)),
        by_row("ordered: 3x3", _convolution, 5, 40, 24, 3, 6, 7, tf32=True),
        by_row("ordered: 1x1 bf16", _convolution, 5, 256, 24, 1, 4, 4, dtype=BF16),
        by_row("ordered: depthwise", _depthwise, 5, 12, 5, 30),
        by_row("ordered: transposed", _convolution, 5, 32, 8, 4, 5, 5, stride=2, transposed=True),
    ],
}


def _trained(draw: Draw, /, *sizes: int, depthwise: bool = False, **options: Any) -> Call:
    """With all three gradients."""
    call = (_depthwise if depthwise else _convolution)(draw, *sizes, **options)
    return backward(call.fn, *call.args, leaves=3, upstream=draw.upstream(), with_result=True)


def _to_weight(draw: Draw, batch: int, length: int, groups: int) -> Call:
    def gradient(x: Tensor, grad: Tensor) -> Any:
        return conv1d_weight(x, (4, 4 // groups, 3), grad, padding=1, groups=groups)  # type: ignore[no-untyped-call]

    return forward(gradient, *(draw.values(batch, length, 4).mT for _ in range(2)))


HARDWARE: dict[str, list[Sample]] = {
    "convolution": [
        small("ordered: two chains bf16", _convolution, 1, 16, 8, 3, 3, 4, dtype=BF16),
        by_row("ordered: 3x3", _convolution, 5, 20, 8, 3, 4, 5, tf32=True),
    ],
    "convolution_backward": [
        small("ordered: 3x3 by two", _trained, 2, 3, 5, 3, 11, 13, stride=2),
        small("ordered: depthwise", _trained, 2, 3, 3, 70, depthwise=True),
        typical("ordered: weight in three segments", _to_weight, 3, 350, 1),
        typical("ordered: weight in lanes", _to_weight, 2, 40, 4),
        any_shape("weight", _to_weight, upto(4), upto(400), 1),
        any_shape("weight in lanes", _to_weight, upto(4), upto(60), 4),
    ],
}
