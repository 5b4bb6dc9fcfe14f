"""`scaled_dot_product_attention` across hardware: one forward and one backward pass, whatever backend was asked for."""

import math
from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.native import native
from samebits.ops._core.reference.order import accumulator
from samebits.ops._core.registry import Served, implements
from samebits.ops.attention import invariant, layouts
from samebits.ops.attention.gradients import repeated
from samebits.ops.attention.reference import portable as reference
from samebits.ops.random.keys import draw_key
from samebits.ops.random.reference import philox
from samebits.runtime import custom_ops, transforms
from samebits.runtime.plans.sizes import needs_python

_FUSED = torch.float32, torch.bfloat16, torch.float16
_Gradients = tuple[Tensor, Tensor, Tensor, Tensor]


@implements(
    "scaled_dot_product_attention", name="attention", across="hardware", devices=("CUDA", "CPU"), composite=True
)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Served:
    if not (_are_valid(query, key, value, mask) and 0 <= dropout <= 1):
        return None
    # Not a power, which would come from the machine's C library.
    scale = 1 / math.sqrt(int(query.shape[-1]) or 1) if scale is None else scale
    fusable = query.dtype in _FUSED and not transforms.transformed() and invariant.are_plain(query, key, value, mask)
    if not fusable or 0 in (*query.shape, *value.shape) or key.shape[-2] > reference.MOST_KEYS:
        if enable_gqa:
            if not all(_serves_groups(x, query) for x in (key, value)):
                return None
            key, value = (repeated(x, query.shape[-3]) for x in (key, value))
        weights = _probabilities(query, key, mask, causal, scale)
        # Inside a rule of vmap's, `F.dropout` would take another way on each device.
        weights = torch.native_dropout(weights, dropout, True)[0] if dropout else weights
        return _product(weights, value).to(query.dtype), "composed"
    if mask is not None and mask.dim() < query.dim():
        mask = mask[(None,) * (query.dim() - mask.dim())]
    if invariant.fit(query, key, value, mask) and (enable_gqa or query.shape[1] == key.shape[1]):
        return _fused(query, key, value, mask, causal, scale, dropout), "fused"
    if (found := invariant.broadcast(query, key, value, mask, enable_gqa)) is None:
        return None
    out = _fused(*found[1:], causal, scale, dropout)
    return out.reshape(*found[0], *out.shape[2:]), "fused"


def _are_valid(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """But for their sizes."""
    for x in (query, key, value) if mask is None else (query, key, value, mask):
        if x.is_nested or x.layout != torch.strided or x.device != query.device:
            return False
    if min(query.dim(), key.dim(), value.dim()) < 2 or not query.dtype == key.dtype == value.dtype:
        return False
    return query.is_floating_point() and (mask is None or mask.dtype in (torch.bool, torch.float32, query.dtype))


def _serves_groups(x: Tensor, query: Tensor) -> bool:
    return min(x.dim(), query.dim()) > 2 and x.shape[-3] > 0 and query.shape[-3] % x.shape[-3] == 0


def _fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float, dropout: float
) -> Tensor:
    seed, call = draw_key(query.device) if dropout else (0, 0)
    out: Tensor = _attention(query, key, value, mask, causal, scale, dropout, seed, call)[0]
    return out


def _options(key: Tensor, causal: bool, scale: float, dropout: float, seed: int, call: int) -> reference.Options:
    diagonal = 0 if causal else key.shape[2]
    if not dropout:
        return reference.Options(diagonal, scale)
    needs_python("a random draw")
    threshold, factor = min(philox.threshold(dropout), 2**32 - 1), 1 / (1 - dropout) if dropout < 1 else 0.0
    return reference.Options(diagonal, scale, threshold, factor if threshold else 1.0, seed, call)


def _new_results(query: Tensor, _: Tensor, value: Tensor, *__: object) -> tuple[Tensor, Tensor]:
    out = layouts.like_query(query, value.shape[3])
    return out, query.new_empty((*query.shape[:3], 2), dtype=torch.float32)


@torch.library.custom_op("samebits::portable_attention", mutates_args=())
def _attention_op(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None,
    causal: bool, scale: float, dropout: float, seed: int, call: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    results, options = _new_results(query, key, value), _options(key, causal, scale, dropout, seed, call)
    backend.pick(reference.attend, query)(query, key, value, mask, options, *results)
    return results


def _new_gradients(query: Tensor, key: Tensor, value: Tensor, *args: object) -> _Gradients:
    to_query, to_key, to_value = (layouts.like_query(x, x.shape[3]) for x in (query, key, value))
    if args[-1]:
        return to_query, to_key, to_value, query.new_zeros((*query.shape[:3], key.shape[2]), dtype=torch.float32)
    return to_query, to_key, to_value, query.new_empty(0, dtype=torch.float32)


@torch.library.custom_op("samebits::portable_attention_backward", mutates_args=())
def _gradients_op(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, out: Tensor, statistics: Tensor, grad: Tensor,
    causal: bool, scale: float, dropout: float, seed: int, call: int, learned: bool,
) -> _Gradients:  # fmt: skip
    """Those of the query, the key and the value, and of all scores if the mask is `learned`."""
    found, options = _new_gradients(query, key, value, learned), _options(key, causal, scale, dropout, seed, call)
    backend.pick(reference.gradients, query)(
        query, key, value, mask, options, out, statistics.contiguous(), grad,
        *found[:3], found[3] if learned else None,
    )  # fmt: skip
    return found


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[4:]


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    saved, learned = ctx.saved_tensors, ctx.needs_input_grad[3]
    if torch.is_grad_enabled() or transforms.transformed() or not invariant.are_plain(grad, grad, grad, None):
        found = _differentiable_gradients(grad, *saved[:4], *ctx.options)
    else:
        found = _gradients(*saved, grad, *ctx.options, learned)
    to_mask = found[3].sum_to_size(saved[3].shape).to(saved[3].dtype) if learned else None
    return *found[:3], to_mask, *[None] * len(ctx.options)


_attention_op.register_fake(_new_results)
_gradients_op.register_fake(_new_gradients)
_attention = custom_ops.served(_attention_op, _backward, _remember)
_gradients = custom_ops.served(_gradients_op)


def _product(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return a.to(accumulator(a.dtype)) @ b.to(accumulator(b.dtype))


def _probabilities(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """In ops that any transform or subclass takes, with all scores in memory."""
    scores = _product(query, key.mT) * scale
    if mask is not None:
        mask = mask.expand_as(scores)
        scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def _differentiable_gradients(grad: Tensor, *args: Any) -> list[Tensor]:
    query, key, value, mask, causal, scale, *_ = args
    k, v, options = repeated(key, query.shape[1]), repeated(value, query.shape[1]), _options(key, *args[4:])
    shares = used = _probabilities(query, k, mask, causal, scale)
    if options.threshold:
        used = torch.where(native(reference.kept, query, key, slice(None), options), shares * options.factor, 0)
    weighted = used * _product(grad, v.mT)
    slopes = weighted - shares * weighted.sum(-1, keepdim=True)
    shared = _product(slopes.mT, query) * scale, _product(used.mT, grad)
    found = _product(slopes, k) * scale, *(x.reshape(x.shape[0], key.shape[1], -1, *x.shape[2:]).sum(2) for x in shared)
    return [*(x.to(query.dtype) for x in found), slopes]
