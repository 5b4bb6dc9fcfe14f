"""Attention across hardware, forward and backward. The C and the Triton kernels both give these bits.

All is computed in float32. A sum of products is a chain of fused multiply-adds in order, to which a hidden key adds a
zero, so a kernel may skip it. That holds since infinities and NaN are kept out of the rows that get weighted, and since
every zero in a result is made positive.
"""

from collections.abc import Iterator
from math import inf, nan
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.ops._core.reference import elementary
from samebits.ops.attention.reference.forward import hiding_gap
from samebits.ops.random.reference import philox

# A score further than this below its row's highest has a weight of 0. Subnormal weights would slow a CPU down.
LEAST = -87.0
# A row's weights are added as integers, in units of 2^-40. That limits their number.
UNITS, MOST_KEYS = 2.0**40, 2**23 - 1
_SCORES_AT_ONCE = 1 << 22


class Options(NamedTuple):
    # Query i sees no key past i + `diagonal`.
    diagonal: int
    scale: float
    # Dropout keeps the weights whose random word is not below `threshold`, and multiplies them by `factor`.
    threshold: int = 0
    factor: float = 1.0
    seed: int = 0
    call: int = 0


def segments(dtype: torch.dtype) -> tuple[int, int]:
    """The terms after which a chain over keys starts anew, forward and backward. 0 is never.

    One long chain would lose more than PyTorch's blocks do, but far less than the rounding to a half type.
    """
    return (256, 128) if dtype == torch.float32 else (0, 0)


def segment_of(queries: int) -> int:
    """Chains over few queries, where there are segments, take shorter ones. So do PyTorch's."""
    return 64 if queries <= 256 else 128


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options, out: Tensor, statistics: Tensor
) -> None:
    """Fill the last two. A query's statistics are its highest score and the total of its weights."""
    segment, heads = segments(query.dtype)[0], query.shape[1]
    k, v = (x.float().repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    specials = torch.where(v.isfinite(), 0, v)
    for rows in _some_rows(query, key):
        scores, visible = _scores(query[:, :, rows].float(), k, mask, rows, options)
        scores = torch.where(visible, torch.where(scores.isnan(), inf, scores), -inf)
        highest = scores.amax(-1, keepdim=True) + 0.0
        weights = _weights(torch.where(highest.isfinite(), scores - highest, -inf))
        total = ((weights * UNITS).long().sum(-1, keepdim=True).double() * (1 / UNITS)).float()
        total = torch.where(highest == inf, nan, torch.where(highest == -inf, 1, total))
        statistics[:, :, rows] = torch.cat([torch.where(highest == -inf, inf, highest), total], -1)

        # Segments count the weights that are not 0, so no padding or hole moves their ends.
        counted = weights != 0
        ends = counted & (counted.cumsum(-1) % segment == 0) if segment else None
        if options.threshold:
            weights = torch.where(kept(query, key, rows, options), weights, 0)
        result = _chains(weights, _finite(v), ends) / total * options.factor + 0.0
        for at in specials.ne(0).flatten(0, 1).any(2).any(0).nonzero()[:, 0].tolist():
            result = result + torch.where(visible[..., at, None], specials[:, :, at, None], 0)
        out[:, :, rows] = result


def gradients(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options, out: Tensor, statistics: Tensor,
    grad: Tensor, to_query: Tensor, to_key: Tensor, to_value: Tensor, to_scores: Tensor | None,
) -> None:  # fmt: skip
    """Fill the last four. `to_scores` is dense float32, and comes filled with zeros."""
    segment, (_, heads, queries, _), key_heads = segments(query.dtype)[1], query.shape, key.shape[1]
    # Each head of keys takes its heads of queries in order, and their queries in order.
    k, v, group = key.float(), value.float(), heads // key_heads
    ends = (torch.arange(1, key.shape[2] + 1, device=key.device) % segment == 0) if segment else None
    of_keys, of_values = k.new_zeros(k.shape), v.new_zeros(v.shape)
    for member in range(group):
        own = slice(member, None, group)
        shown = mask if mask is None or mask.shape[1] == 1 else mask[:, own]
        for start in range(0, queries, step := segment_of(queries)):
            rows = slice(start, min(start + step, queries))
            q, upstream = _finite(query[:, own, rows].float()), grad[:, own, rows].float()
            highest, total = statistics[:, own, rows].split(1, -1)
            # An infinity or a NaN in a query's gradient makes NaN of all that the query adds to.
            inverse = torch.where(upstream.isfinite().all(-1, keepdim=True), torch.ones_like(total) / total, nan)
            upstream = _finite(upstream)
            mean = _chains(upstream[..., None, :], out[:, own, rows, :, None].float())[..., 0]

            scores, visible = _scores(q, k, shown, rows, options)
            shares = _weights(scores - highest) * inverse
            slopes, used = _chains(upstream, v.mT), shares
            if options.threshold:
                stays = kept(query, key, rows, options)[:, own]
                slopes, used = (torch.where(stays, x * options.factor, 0) for x in (slopes, used))
            slopes, used = torch.where(visible, shares * (slopes - mean), 0), torch.where(visible, used, 0)

            to_query[:, own, rows] = _chains(slopes, _finite(k), ends) * options.scale + 0.0
            if to_scores is not None:
                to_scores[:, own, rows] = slopes + 0.0
            if segment:
                of_keys, of_values = of_keys + _chains(slopes.mT, q), of_values + _chains(used.mT, upstream)
            else:
                of_keys, of_values = _chains(slopes.mT, q, None, of_keys), _chains(used.mT, upstream, None, of_values)
    to_key.copy_(of_keys * options.scale + 0.0)
    to_value.copy_(of_values + 0.0)


def kept(query: Tensor, key: Tensor, rows: slice, options: Options) -> Tensor:
    """Which weights of these queries dropout keeps. Each query's random words start a new group of four."""
    (samples, heads, queries, _), keys = query.shape, key.shape[2]
    numbers = torch.arange(samples * heads * queries, device=query.device).view(samples, heads, queries, 1)
    groups = numbers[:, :, rows] * ((keys + 3) // 4) + torch.arange((keys + 3) // 4, device=query.device)
    words = philox.four_words(philox.Key(options.seed, options.call), groups)
    return words.flatten(-2)[..., :keys] >= options.threshold


def _some_rows(query: Tensor, key: Tensor) -> Iterator[slice]:
    samples, heads, queries, _ = query.shape
    step = max(1, _SCORES_AT_ONCE // (samples * heads * key.shape[2]))
    return (slice(start, min(start + step, queries)) for start in range(0, queries, step))


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, rows: slice, options: Options) -> tuple[Tensor, Tensor]:
    """With their bias, and which of them are visible."""
    places = torch.arange(rows.start, rows.stop, device=k.device)
    visible = torch.arange(k.shape[2], device=k.device) <= places[:, None] + options.diagonal
    scores = _chains(q, k.mT) * options.scale
    if mask is None:
        return scores, visible
    part = mask if mask.shape[2] == 1 else mask[:, :, rows]
    if mask.dtype == torch.bool:
        return scores, visible & part
    bias = torch.where(visible, part.float(), -inf)
    highest = torch.where(bias.isnan(), -inf, bias).amax(-1, keepdim=True)
    return scores + bias, ~(bias < highest - hiding_gap(mask.dtype)) & (bias != -inf)


def _weights(below: Tensor) -> Tensor:
    return elementary.exp(torch.where(below < LEAST, -inf, below))


def _finite(x: Tensor) -> Tensor:
    return torch.where(x.isfinite(), x, 0)


def _chains(a: Tensor, b: Tensor, ends: Tensor | None = None, start: Tensor | None = None) -> Tensor:
    """`start + a @ b`. After a term that `ends` marks, the chain is added to the total of those before it."""
    total = a.new_zeros(())
    chain = total if start is None else start
    marked = set() if ends is None else set(ends.reshape(-1, ends.shape[-1]).any(0).nonzero()[:, 0].tolist())
    for at, (left, right) in enumerate(zip(a.unbind(-1), b.unbind(-2), strict=True)):
        chain = elementary.multiply_add(left[..., None], right[..., None, :], chain)
        if ends is not None and at in marked:
            ended = ends[..., at, None]
            total, chain = torch.where(ended, total + chain, total), torch.where(ended, 0, chain)
    return total + chain
