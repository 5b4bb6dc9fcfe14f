"""Sorts tokens by expert, and adds the experts' results up again. Each direction is the other's backward."""

from typing import Any, cast

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.arguments import expect
from samebits.ops._core.dtypes import FLOATS, INDEX_TYPES
from samebits.ops._core.grouping import group_index
from samebits.ops.moe.reference import tokens as reference
from samebits.ops.moe.routing import check_count
from samebits.runtime import custom_ops, usage


@torch.library.custom_op("samebits::token_plan", mutates_args=())
def _plan_op(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    if not experts.numel():
        return experts.new_empty(experts.shape, dtype=torch.int32), experts.new_zeros(count, dtype=torch.int32)
    # Dropped choices sort last, as those of one more expert.
    starts, _, order, _ = group_index(experts.reshape(1, -1, 1), count + 1, every_slot=True)
    assert order is not None
    places = backend.pick(reference.place, experts)(order, starts[count : count + 1])
    return places.view(experts.shape), starts[1:-1].to(torch.int32, copy=True)


@_plan_op.register_fake
def _(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return experts.new_empty(experts.shape, dtype=torch.int32), experts.new_empty(count, dtype=torch.int32)


_plan = custom_ops.served(_plan_op)


class TokenPlan:
    """The rows that each token takes when its [tokens, k] choices of `experts` are sorted by expert, then by token.

    The index `num_experts` marks a choice that is dropped. Such rows come last, hold zeros and are never read.
    """

    offsets: Tensor
    """Where each expert's rows end, as int32: what `grouped_mm` takes."""

    def __init__(self, experts: Tensor, num_experts: int) -> None:
        expect("experts", experts, INDEX_TYPES, tokens=None, k=None)
        check_count(num_experts)
        self._places, self.offsets = _plan(experts, num_experts)

    def __repr__(self) -> str:
        (tokens, k), device = self._places.shape, self._places.device
        return f"TokenPlan({tokens} tokens to {k} of {len(self.offsets)} experts, device='{device}')"


@torch.library.custom_op("samebits::permute_tokens", mutates_args=())
def _permute_op(tokens: Tensor, places: Tensor) -> Tensor:
    usage.count("permute_tokens", "spread")
    return backend.pick(reference.spread, tokens)(tokens, places, None, None)[0]


@_permute_op.register_fake
def _(tokens: Tensor, places: Tensor) -> Tensor:
    return tokens.new_empty(places.numel(), tokens.size(1))


@torch.library.custom_op("samebits::unpermute_tokens", mutates_args=())
def _unpermute_op(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    usage.count("unpermute_tokens", "collect")
    return backend.pick(reference.collect, rows)(rows, places, weights)


@_unpermute_op.register_fake
def _(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    return rows.new_empty(places.size(0), rows.size(1))


@torch.library.custom_op("samebits::unpermute_tokens_backward", mutates_args=())
def _weighted_gradients_op(grad: Tensor, places: Tensor, weights: Tensor, rows: Tensor | None) -> tuple[Tensor, Tensor]:
    """Those of the rows and, given the rows, of the weights."""
    usage.count("unpermute_tokens", "spread")
    to_rows, to_weights = backend.pick(reference.spread, grad)(grad, places, weights, rows)
    return to_rows, weights.new_empty(0) if to_weights is None else to_weights


@_weighted_gradients_op.register_fake
def _(grad: Tensor, places: Tensor, weights: Tensor, rows: Tensor | None) -> tuple[Tensor, Tensor]:
    return grad.new_empty(places.numel(), grad.size(1)), weights.new_empty((0,) if rows is None else places.shape)


def _remember_places(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _permute_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return _unpermute(grad, *ctx.saved_tensors, None), None


def _remember_rows(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, places, weights = inputs
    ctx.save_for_backward(places, weights, rows if weights is not None and weights.requires_grad else None)


def _unpermute_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
    places, weights, rows = ctx.saved_tensors
    if weights is None:
        return _permute(grad, places), None, None
    to_rows, to_weights = _weighted_gradients(grad, places, weights, rows)
    return to_rows, None, None if rows is None else to_weights


def _remember_all(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs)


def _second_backward(ctx: Any, of_rows: Tensor, of_weights: Tensor) -> tuple[Tensor | None, ...]:
    grad, places, weights, rows = ctx.saved_tensors
    to_grad = _unpermute(of_rows, places, weights)
    if rows is None:
        return to_grad, None, None, None
    to_rows, to_weights = _weighted_gradients(grad, places, of_weights, of_rows)
    return to_grad + _unpermute(rows, places, of_weights), None, to_weights, to_rows


_weighted_gradients = custom_ops.served(_weighted_gradients_op, _second_backward, _remember_all)
_permute = custom_ops.served(_permute_op, _permute_backward, _remember_places)
_unpermute = custom_ops.served(_unpermute_op, _unpermute_backward, _remember_rows)


def _places_of(plan: TokenPlan) -> Tensor:
    if not isinstance(plan, TokenPlan):
        raise TypeError(f"plan must be a TokenPlan, not {type(plan).__name__}; pass TokenPlan(experts, num_experts)")
    return cast(Tensor, plan._places)


def permute_tokens(input: Tensor, plan: TokenPlan) -> Tensor:
    """[tokens, width] to [tokens * k, width]: a copy of each token for each of its experts, sorted by expert."""
    places = _places_of(plan)
    expect("input", input, FLOATS, places, tokens=places.size(0), width=None)
    return cast(Tensor, _permute(input, places))


def unpermute_tokens(input: Tensor, plan: TokenPlan, weights: Tensor | None = None) -> Tensor:
    """[tokens * k, width] to [tokens, width]: the sum of each token's rows, times its [tokens, k] `weights`.

    The terms are added from the first choice to the last, in float32 or wider, and rounded once to the input's dtype.
    """
    places = _places_of(plan)
    expect("input", input, FLOATS, places, rows=places.numel(), width=None)
    if weights is not None:
        expect("weights", weights, FLOATS, places, tokens=places.size(0), k=places.size(1))
    return cast(Tensor, _unpermute(input, places, weights))
