"""Attention in which every sum is one chain, in the order of the width or of the keys, so hidden keys change no bit.

The CPU's kernel gives these bits. The GPU's uses tensor cores, and has bits of its own.
"""

from math import inf

import torch
from torch import Tensor

from samebits.ops._core.reference import elementary
from samebits.ops._core.reference.order import accumulator

# Below this, all of a row's keys are masked by a finite number, which has swallowed their scores. A backward pass that
# subtracts such a logsumexp can overflow, so it is given as 0, and the row passes no gradient on.
LOWEST_LOGSUMEXP = -(2.0**24)
_SCORES_AT_ONCE = 1 << 24


def hiding_gap(mask: torch.dtype) -> float:
    """A key is hidden if its bias is -inf, or further than this below its row's highest, as `finfo.min` is."""
    return 2.0**15 if mask == torch.float16 else 2.0**27


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, diagonal: int, scale: float,
    out: Tensor, logsumexp: Tensor,
) -> None:  # fmt: skip
    """Fill the last two. Query i sees no key past i + `diagonal`, and one that sees none gets zeros."""
    (samples, heads, queries, _), keys = query.shape, key.shape[2]
    query, key, value = (x.to(logsumexp.dtype).unflatten(1, (key.shape[1], -1)) for x in (query, key, value))
    places, step = torch.arange(keys, device=key.device), max(1, _SCORES_AT_ONCE // (samples * heads * keys))
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        visible = places <= torch.arange(queries, device=key.device)[rows, None] + diagonal
        scores = _products(query[..., rows, :], key).flatten(1, 2) * scale
        if mask is not None:
            part = mask.expand(-1, -1, queries, keys)[:, :, rows]
            if mask.dtype == torch.bool:
                visible = visible & part
            else:
                bias = torch.where(visible, part.to(accumulator(mask.dtype)), -inf)
                highest = torch.where(bias.isnan(), -inf, bias).amax(-1, keepdim=True)
                visible, scores = ~(bias < highest - hiding_gap(mask.dtype)) & (bias != -inf), scores + bias
        out[:, :, rows], logsumexp[:, :, rows] = _averages(scores, visible.expand_as(scores), value)


def _products(query: Tensor, key: Tensor) -> Tensor:
    total = query.new_zeros(())
    for q, k in zip(query.unbind(-1), key.unbind(-1), strict=True):
        total = elementary.multiply_add(q[..., None], k[..., None, :], total)
    return total


def _averages(scores: Tensor, visible: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    scores = torch.where(visible, scores, -inf)
    highest = scores.amax(-1).clamp(min=torch.finfo(scores.dtype).min)
    weights = elementary.exp(scores - highest[..., None])
    weights, visible = (x.unflatten(1, (value.shape[1], -1)) for x in (weights, visible))
    weighted, total = scores.new_zeros(()), scores.new_zeros((), dtype=torch.float64)
    for weight, seen, v in zip(weights.unbind(-1), visible.unbind(-1), value.unbind(-2), strict=True):
        more = elementary.multiply_add(weight[..., None], v[..., None, :], weighted)
        weighted, total = torch.where(seen[..., None], more, weighted), total + weight.double()
    total = torch.where(total == 0, 1, total).to(scores.dtype).flatten(1, 2)
    logarithm = highest + elementary.log(total)
    # Adding 0 drops the sign of a zero, which a weight of 0 can change.
    return weighted.flatten(1, 2) / total[..., None] + 0.0, torch.where(logarithm < LOWEST_LOGSUMEXP, 0, logarithm)
