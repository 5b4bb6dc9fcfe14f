"""The backward pass of attention across batches. It need only repeat, so PyTorch's fused ones serve where they can."""

from math import inf

import torch
from torch import Tensor
from torch.nn import functional

from samebits.ops._core.reference.order import accumulator
from samebits.ops.attention import choice, tiles
from samebits.ops.attention import ops as attention
from samebits.ops.attention.layouts import with_dense_rows
from samebits.runtime import cudnn, custom_ops

aten = torch.ops.aten

_SCORES_AT_ONCE = 1 << 24


def of(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, out: Tensor, logsumexp: Tensor,
    causal: bool, scale: float, learned: bool,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """Those of the query, the key, the value, and the mask if it is `learned`."""
    if torch.is_grad_enabled():
        found = _recomputed(grad, query, key, value, mask, causal, scale, learned)
    else:
        found = _gradients(grad, query, key, value, mask, out, logsumexp, causal, scale, learned)
    return *found[:3], found[3] if learned else None


def repeated(x: Tensor, heads: int) -> Tensor:
    """Keys or values, for each of the query's heads."""
    if x.shape[-3] == heads:
        return x
    return x.unsqueeze(-3).expand(*x.shape[:-2], heads // x.shape[-3], *x.shape[-2:]).flatten(-4, -3)


def _for_groups(grad: Tensor, like: Tensor) -> Tensor:
    return grad if grad.shape[1] == like.shape[1] else grad.unflatten(1, (like.shape[1], -1)).sum(2)


@torch.library.custom_op("samebits::attention_backward", mutates_args=())
def _gradients_op(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, out: Tensor, logsumexp: Tensor,
    causal: bool, scale: float, learned: bool,
) -> list[Tensor]:  # fmt: skip
    fused = _on_gpu if query.is_cuda else _on_cpu
    found = fused(grad, query, key, value, mask, out, logsumexp, causal, scale, learned)
    found = found or _recomputed(grad, query, key, value, mask, causal, scale, learned)
    inputs = [query, key, value, mask] if learned and mask is not None else [query, key, value]
    return [_like(x, given) for x, given in zip(found, inputs, strict=True)]


@_gradients_op.register_fake
def _(grad: Tensor, *args: Tensor) -> list[Tensor]:
    return [torch.empty_like(x) for x in args[: 4 if args[-1] else 3]]


_gradients = custom_ops.served(_gradients_op)


def _like(x: Tensor, given: Tensor) -> Tensor:
    """Compiled code counts on an op's strides."""
    return x if x.stride() == given.stride() else torch.empty_like(given).copy_(x)


def _on_cpu(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, out: Tensor, logsumexp: Tensor,
    causal: bool, scale: float, learned: bool,
) -> list[Tensor] | None:  # fmt: skip
    if learned or key.shape != value.shape or (mask is not None and mask.dtype not in (torch.bool, query.dtype)):
        return None
    q, k, v = (tiles.readable(repeated(x, query.shape[1])) for x in (query, key, value))
    if mask is not None:
        mask = with_dense_rows(attention.additive(mask, query.dtype).expand(-1, -1, -1, key.shape[2]))
    to_query, to_key, to_value = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        grad, q, k, v, out, logsumexp, 0.0, causal, attn_mask=mask, scale=scale
    )
    return [to_query, _for_groups(to_key, key), _for_groups(to_value, value)]


def _on_gpu(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, out: Tensor, logsumexp: Tensor,
    causal: bool, scale: float, learned: bool,
) -> list[Tensor] | None:  # fmt: skip
    """The mode's overrides of these ops make them repeat, through cuDNN where that is quicker."""
    (samples, heads, queries, width), (_, _, keys, value_width) = query.shape, value.shape
    if query.dtype == torch.float64 or not choice.has_fused_kernels(query.device) or (width | value_width) % 8:
        return None
    if (mask is not None and mask.dtype not in (torch.bool, query.dtype)) or max(samples, heads) > 65535:
        return None
    grad, q, k, v = map(tiles.readable, (grad, query, key, value))
    plain = query.dtype in attention.HALVES and mask is None and width == value_width
    # Flash attention's diagonal ends in the last key. Some GPUs lack its backward pass for wider heads.
    if plain and (not causal or queries == keys) and width <= (256 if cudnn.generation(query.device) else 192):
        state = query.new_empty(2, dtype=torch.uint64)
        return list(
            aten._scaled_dot_product_flash_attention_backward.default(
                grad, q, k, v, out, logsumexp, None, None, queries, keys, 0.0, causal, state, state[0], scale=scale
            )
        )
    bias, unused = None if mask is None else choice.aligned_bias(mask, query, keys), torch.empty((), dtype=torch.int64)
    to_query, to_key, to_value, to_mask = aten._scaled_dot_product_efficient_attention_backward.default(
        grad, q, repeated(k, heads), repeated(v, heads), bias, out.transpose(1, 2).contiguous().transpose(1, 2),
        attention.padded(logsumexp), unused, unused, 0.0, [True, True, True, learned], causal, scale=scale,
    )  # fmt: skip
    found = [to_query, _for_groups(to_key, key), _for_groups(to_value, value)]
    return [*found, to_mask.sum_to_size(mask.shape)] if learned and mask is not None else found


def _recomputed(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float,
    learned: bool,
) -> list[Tensor]:  # fmt: skip
    """In differentiable ops, for some queries at a time."""
    (samples, heads, queries, _), keys, wide = query.shape, key.shape[2], accumulator(query.dtype)
    k, v = (repeated(x.to(wide), heads) for x in (key, value))
    to_query, to_key, to_value, to_mask = [], torch.zeros_like(k), torch.zeros_like(v), []
    step = max(1, _SCORES_AT_ONCE // (samples * heads * keys))
    with torch.autocast(query.device.type, enabled=False):
        for start in range(0, queries, step):
            q, upstream = (x[:, :, start : start + step].to(wide) for x in (query, grad))
            scores = q @ k.mT * scale
            if mask is not None:
                part = mask if mask.shape[2] == 1 else mask[:, :, start : start + step]
                scores = scores + attention.additive(part, wide)
            if causal:
                later = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu(start + 1)
                scores = scores.masked_fill(later, -inf)
            empty = attention.empty_rows(scores)
            weights = functional.softmax(scores.masked_fill(empty, 0), -1).masked_fill(empty, 0)
            shares = weights * (upstream @ v.mT)
            to_scores = shares - weights * shares.sum(-1, keepdim=True)
            to_query.append(to_scores @ k * scale)
            to_key, to_value = to_key + to_scores.mT @ q * scale, to_value + weights.mT @ upstream
            if learned:
                to_mask.append(to_scores.sum_to_size(part.shape))
    found = [
        x.to(query.dtype) for x in (torch.cat(to_query, 2), _for_groups(to_key, key), _for_groups(to_value, value))
    ]
    if learned and mask is not None:
        found.append(torch.cat(to_mask, 2).sum_to_size(mask.shape).to(mask.dtype))
    return found
