"""A router's choice of experts."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from samebits.ops._core import backend
from samebits.ops._core.arguments import expect
from samebits.ops._core.dtypes import FLOATS, INDEX_TYPES
from samebits.ops._core.registry import Served, always, implements
from samebits.ops.moe.reference import routing as reference
from samebits.runtime import custom_ops, usage

# The kernel holds a row in registers and goes over it k times. Beyond these, PyTorch's selection is the quicker.
_MOST_PICKS, _MOST_COLUMNS = 16, 1024


def is_short(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, **_: Tensor) -> bool:
    """Whether a call of `torch.topk` is a router's."""
    if not (input.dim() and dim in (-1, input.dim() - 1) and largest and input.dtype in FLOATS and input.numel()):
        return False
    return 0 < k <= _MOST_PICKS and k <= input.size(-1) <= _MOST_COLUMNS


@implements("topk", only_if=is_short, native_repeats=always)
def topk(input: Tensor, k: int, *_: Any) -> Served:
    """`torch.topk`, where `is_short`."""
    shape = (*input.shape[:-1], k)
    values, columns = backend.pick(reference.top, input)(input.reshape(-1, input.size(-1)), k)
    return (values.view(shape), columns.view(shape)), "passes"


@torch.library.custom_op("samebits::router_topk", mutates_args=())
def _top_op(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    short = is_short(scores, k)
    usage.count("topk", "passes" if short else "sort")
    return (backend.pick(reference.top, scores) if short else reference.top)(scores, k)


@_top_op.register_fake
def _(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return scores.new_empty(scores.size(0), k), scores.new_empty(scores.size(0), k, dtype=torch.int64)


@torch.library.custom_op("samebits::routing_map", mutates_args=())
def _lay_out_op(weights: Tensor, experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    usage.count("routing_map", "dense")
    return backend.pick(reference.lay_out, weights)(weights, experts, count)


@_lay_out_op.register_fake
def _(weights: Tensor, experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return weights.new_empty(weights.size(0), count), weights.new_empty(weights.size(0), count, dtype=torch.bool)


def _remember_picks(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.count = inputs[0].size(1)
    ctx.save_for_backward(output[1])


def _top_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None]:
    return _lay_out(grad, *ctx.saved_tensors, ctx.count)[0], None


def _remember_experts(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[1])


def _lay_out_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
    # The extra column is the gradient of a dropped choice.
    return functional.pad(grad, (0, 1)).gather(1, ctx.saved_tensors[0].long()), None, None


_top = custom_ops.served(_top_op, _top_backward, _remember_picks)
_lay_out = custom_ops.served(_lay_out_op, _lay_out_backward, _remember_experts)


def check_count(num_experts: int) -> None:
    if not isinstance(num_experts, int | torch.SymInt) or num_experts < 1:
        raise ValueError(f"num_experts must be an int of 1 or more, not {num_experts!r}")


def router_topk(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` greatest of each row of [tokens, experts], greatest first, and their int64 indices.

    Of equal scores the lowest index wins. NaN is greater than infinity, all NaNs are equal, and so are 0 and -0.
    """
    expect("scores", scores, FLOATS, tokens=None, experts=None)
    if not isinstance(k, int | torch.SymInt) or not 1 <= k <= scores.size(1):
        raise ValueError(f"k must be an int from 1 to the number of experts ({scores.size(1)}), not {k!r}")
    return cast(tuple[Tensor, Tensor], _top(scores, k))


def routing_map(weights: Tensor, experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """A router's [tokens, k] picks as two [tokens, num_experts] tensors: the weights or zero, and the bool map.

    A token's experts must be distinct. The index `num_experts` marks a choice that is dropped.
    """
    expect("experts", experts, INDEX_TYPES, tokens=None, k=None)
    expect("weights", weights, FLOATS, experts, tokens=experts.size(0), k=experts.size(1))
    check_count(num_experts)
    return cast(tuple[Tensor, Tensor], _lay_out(weights, experts, num_experts))
