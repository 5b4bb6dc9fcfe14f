"""Causal depthwise convolution of [batch, channels, time].

An output is its bias plus its taps, from the oldest step to the newest. A step before its sequence's start is zero.
"""

import torch
from torch import Tensor
from torch.nn import functional

from samebits.ops._core.reference.order import accumulator


def empty(like: Tensor, channels_last: bool) -> Tensor:
    """A dense tensor of that shape, in either layout."""
    _, channels, time = like.shape
    return like.new_empty_strided(like.shape, (channels * time, *((1, channels) if channels_last else (time, 1))))


def ages_of(cu_seqlens: Tensor | None, x: Tensor) -> Tensor:
    """For each step, how many come before it in its sequence."""
    steps = torch.arange(x.size(2), device=x.device)
    if cu_seqlens is None:
        return steps
    bounds = cu_seqlens.tolist()
    if bounds != sorted(bounds) or (bounds[0], bounds[-1]) != (0, len(steps)):
        raise ValueError(f"cu_seqlens must ascend from 0 to the number of steps ({len(steps)}); got {bounds}")
    return steps - cu_seqlens[torch.searchsorted(cu_seqlens.long(), steps, right=True) - 1]


def _taps(x: Tensor, ages: Tensor, width: int) -> list[Tensor]:
    padded = functional.pad(x.to(accumulator(x.dtype)), (width - 1, 0))
    return [padded[..., tap : tap + len(ages)].masked_fill(ages < width - 1 - tap, 0) for tap in range(width)]


def _convolve(taps: list[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
    total = torch.zeros_like(taps[0])
    if bias is not None:
        total += bias[:, None].to(total.dtype)
    for tap, factor in zip(taps, weight.to(total.dtype).unbind(1), strict=True):
        total += tap * factor[:, None]
    return total


def _sigmoid(z: Tensor) -> Tensor:
    if z.requires_grad:
        return z.sigmoid()  # The derivative of the form below overflows.
    # On a CPU the bits of `torch.sigmoid` depend on where in the tensor an element lies.
    return z.neg().exp_().add_(1).reciprocal_()


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None, silu: bool, channels_last: bool
) -> Tensor:
    z = _convolve(_taps(x, ages_of(cu_seqlens, x), weight.size(1)), weight, bias)
    return empty(x, channels_last).copy_(z * _sigmoid(z) if silu else z)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None,
    silu: bool, channels_last: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of the input, the weight and the bias, the last even if there is none."""
    ages, width = ages_of(cu_seqlens, x), weight.size(1)
    taps = _taps(x, ages, width)
    grad = grad.to(taps[0].dtype)
    if silu:
        z = _convolve(taps, weight, bias)
        gate = _sigmoid(z)
        grad = grad * (gate * (z * (1 - gate) + 1))
    to_x = torch.zeros_like(taps[0])
    for lag in range(min(width, len(ages))):
        later = grad.masked_fill(ages < lag, 0)[..., lag:]
        to_x[..., : len(ages) - lag] += later * weight[:, width - 1 - lag, None].to(grad.dtype)
    to_weight = torch.stack([_channel_sums(grad * tap) for tap in taps], 1).to(weight.dtype)
    return empty(x, channels_last).copy_(to_x), to_weight, _channel_sums(grad).to((x if bias is None else bias).dtype)


def _channel_sums(terms: Tensor) -> Tensor:
    """By halving, since the order of `sum` depends on the number of threads."""
    terms = terms.transpose(0, 1).flatten(1)
    while terms.size(1) > 1:
        terms = functional.pad(terms, (0, terms.size(1) % 2))
        terms = torch.add(*terms.chunk(2, 1))
    return terms[:, 0].clone()
