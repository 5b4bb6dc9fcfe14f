"""The short causal convolution in front of Mamba's and gated delta nets' recurrences."""

from typing import Any, Literal, cast

import torch
from torch import Tensor
from torch.nn import functional

from samebits.ops._core import backend
from samebits.ops._core.arguments import autocast, expect
from samebits.ops._core.dtypes import FLOATS, INDEX_TYPES
from samebits.ops._core.reference.order import accumulator
from samebits.ops.sequence.reference import causal_conv as reference
from samebits.ops.sequence.reference.causal_conv import backward as plain_backward
from samebits.ops.sequence.reference.causal_conv import empty
from samebits.runtime import casting, custom_ops, level, usage
from samebits.runtime.level import Level

# The kernels keep every tap in registers.
_MOST_TAPS = 8


def _count(channels_last: bool) -> None:
    usage.count("causal_conv1d", "channels_last" if channels_last else "time_last")


@torch.library.custom_op("samebits::causal_conv1d", mutates_args=())
def _convolve_op(
    x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None, silu: bool, channels_last: bool
) -> Tensor:
    if not x.numel():
        return empty(x, channels_last)
    _count(channels_last)
    return backend.pick(reference.forward, x)(x, weight, bias, cu_seqlens, silu, channels_last)


@_convolve_op.register_fake
def _(
    x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None, silu: bool, channels_last: bool
) -> Tensor:
    return empty(x, channels_last)


def _zero_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None,
    silu: bool, channels_last: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    to_bias = (x if bias is None else bias).new_zeros(x.size(1))
    return empty(x, channels_last).zero_(), weight.new_zeros(weight.shape), to_bias


@torch.library.custom_op("samebits::causal_conv1d_backward", mutates_args=())
def _gradients_op(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None,
    silu: bool, channels_last: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    if not x.numel():
        return _zero_gradients(grad, x, weight, bias, cu_seqlens, silu, channels_last)
    _count(channels_last)
    return backend.pick(reference.backward, x)(grad, x, weight, bias, cu_seqlens, silu, channels_last)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, cu_seqlens = ctx.saved_tensors
    # For a second derivative, autograd follows the plain-torch form.
    gradients = plain_backward if torch.is_grad_enabled() and x.numel() else _gradients
    to_x, to_weight, to_bias = gradients(grad, x, weight, bias, cu_seqlens, *ctx.options)
    return to_x, to_weight, None if bias is None else to_bias, None, None, None


_gradients_op.register_fake(_zero_gradients)
_gradients = custom_ops.served(_gradients_op)
_convolve = custom_ops.served(_convolve_op, _backward, _remember)


def _portably(x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None, silu: bool) -> Tensor:
    """By the level's own convolution, with zeros in front of each sequence."""
    dtype, (batch, channels, time), gap = accumulator(x.dtype), x.shape, weight.size(1) - 1
    places = None
    if cu_seqlens is None:
        spaced = functional.pad(x.to(dtype), (gap, 0))
    else:
        steps = torch.arange(time, device=x.device)
        places = steps + gap * (reference.ages_of(cu_seqlens, x) == 0).cumsum(0)
        spaced = x.new_zeros(batch, channels, time + gap * len(cu_seqlens), dtype=dtype)
        spaced = spaced.index_copy(2, places, x.to(dtype))
    with casting.off():
        z = functional.conv1d(
            spaced, weight.to(dtype)[:, None], bias if bias is None else bias.to(dtype), groups=channels
        )
    z = z if places is None else z.index_select(2, places - gap)
    return functional.silu(z) if silu else z


def causal_conv1d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    *, activation: Literal["silu"] | None = None, cu_seqlens: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Convolve each channel of [batch, channels, time] with its row of [channels, width], which ends at the present.

    The result has the input's layout: time last, or channels last as in a transposed [batch, time, channels].
    `cu_seqlens` cuts a batch of one into sequences, each of which gets the output and input gradient that it would get
    alone. Sums are in float32 or wider and round once; those for the weight and bias have an order fixed by the shape
    and the layout, and across hardware by the shape alone.
    """
    expect("input", input, FLOATS, batch=None if cu_seqlens is None else 1, channels=None, time=None)
    channels = input.size(1)
    expect("weight", weight, FLOATS, input, channels=channels, width=None)
    if not 1 <= weight.size(1) <= _MOST_TAPS:
        raise ValueError(f"the width must be from 1 to {_MOST_TAPS}, not {weight.size(1)}; use F.conv1d for others")
    if bias is not None:
        expect("bias", bias, FLOATS, input, channels=channels)
    if activation not in (None, "silu"):
        raise ValueError(f"activation must be 'silu' or None, not {activation!r}; apply any other to the result")
    if cu_seqlens is not None:
        expect("cu_seqlens", cu_seqlens, INDEX_TYPES, input, bounds=None)
        if not cu_seqlens.size(0):
            raise ValueError("cu_seqlens is empty; it holds 0 and then the end of each sequence")
    channels_last = bool(input.stride(1) == 1 and channels > 1)
    x, silu = autocast(input), activation == "silu"
    if level.current is Level.HARDWARE and x.numel():
        return empty(x, channels_last).copy_(_portably(x, weight, bias, cu_seqlens, silu))
    return cast(Tensor, _convolve(x, weight, bias, cu_seqlens, silu, channels_last))
