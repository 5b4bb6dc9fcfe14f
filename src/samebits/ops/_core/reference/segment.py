"""Ordered segment reduction, for rows and sparse products."""

from collections.abc import Callable

import torch
from torch import Tensor

from samebits.ops._core.reference.order import Old, Reduce, Segments, accumulator, chunk_length
from samebits.ops._core.reference.terms import in_range


def segment_reduce(
    out: Tensor,
    values: Tensor,
    segments: Segments,
    reduce: Reduce,
    old: Old,
    source: Tensor | None = None,
    weights: Tensor | None = None,
    lanes: int = 1,
    chosen: Tensor | None = None,
    chunk: int | None = None,
) -> None:
    """Reduce each segment's terms into its row of `out[outer, rows, width]`.

    Term t is `values[o, source[t]] * weights[o, t]`, the product rounded to the accumulator's type. A segment is cut
    into chunks of fixed length from its own start. A chunk's terms are dealt in turn to `lanes` accumulators, each of
    which adds in order, and neighbouring accumulators are then added in pairs until one is left. The later chunks'
    totals are reduced likewise, with the first chunk's total already in the first accumulator. The old value joins
    last, and the result is rounded once.

    With `chosen`, a contiguous `[sources, width]`, term t is 0 in the columns where `chosen[source[t]]` is not t.
    """
    dtype = accumulator(out.dtype)
    if source is not None:
        source = in_range(source, values.size(1), wrap=False)
    offsets = segments.offsets.long().clamp(0, segments.terms)
    filled = (offsets.diff() > 0).nonzero().view(-1)
    first, count = offsets[filled], offsets.diff()[filled]
    rows = filled if segments.rows is None else segments.rows[filled].long()

    def term(position: Tensor) -> Tensor:
        t = position if segments.order is None else segments.order[position]
        row = t if source is None else source[t]
        x = values.index_select(1, row).to(dtype)
        if chosen is not None:
            x = x.masked_fill_(chosen[row] != t.unsqueeze(1), 0)
        return x if weights is None else x * weights.index_select(1, t).to(dtype).unsqueeze(2)

    def fold(fetch: Callable[[Tensor], Tensor], first: Tensor, count: Tensor, head: Tensor | None = None) -> Tensor:
        shape = (lanes, out.size(0), len(first), out.size(2))
        acc = torch.full(shape, _identity(reduce, dtype), dtype=dtype, device=out.device)
        if head is not None:
            acc[0] = head
        return _tree(_fold(acc, fetch, first, count, reduce), reduce)

    if reduce == "last":
        out.index_copy_(1, rows, term(first + count - 1).to(out.dtype))
        return
    chunk = chunk or chunk_length(lanes)
    later = (count - 1) // chunk
    first_later = later.cumsum(0) - later
    owner = torch.repeat_interleave(later)
    skipped = (torch.arange(len(owner), device=out.device) - first_later[owner] + 1) * chunk
    totals = fold(term, first[owner] + skipped, (count[owner] - skipped).clamp(max=chunk))
    head = fold(term, first, count.clamp(max=chunk))
    total = fold(lambda position: totals.index_select(1, position), first_later, later, head)

    if old == "include":
        total = _combine(out.index_select(1, rows).to(dtype), total, reduce)
    elif reduce in ("sum", "mean"):
        total = total + 0  # PyTorch starts from +0, so no such sum is -0
    if reduce == "mean":
        count = (count + (old == "include")).view(-1, 1)
        total = total / count if dtype.is_floating_point else _integer_mean(total, count, out.dtype)
    if old == "zero":
        out.zero_()
    out.index_copy_(1, rows, total.to(out.dtype))


def _integer_mean(total: Tensor, count: Tensor, dtype: torch.dtype) -> Tensor:
    """As in PyTorch, the sum and the count both wrap around in `dtype`, and a count of 0 divides as 1."""
    total, count = total.to(dtype).long(), count.to(dtype).long()
    return total // count.masked_fill(count == 0, 1)


def _identity(reduce: Reduce, dtype: torch.dtype) -> float:
    if reduce in ("amax", "amin"):
        low, high = (-torch.inf, torch.inf) if dtype.is_floating_point else (-(2**63), 2**63 - 1)
        return low if reduce == "amax" else high
    return 1 if reduce == "prod" else -0.0


def _combine(a: Tensor, b: Tensor, reduce: Reduce) -> Tensor:
    if reduce in ("amax", "amin"):
        # Of equal values, such as -0 and +0, the earlier stays.
        return torch.where((b > a if reduce == "amax" else b < a) | b.isnan(), b, a)
    return a * b if reduce == "prod" else a + b


def _fold(acc: Tensor, fetch: Callable[[Tensor], Tensor], first: Tensor, count: Tensor, reduce: Reduce) -> Tensor:
    """Deal `count` addends from `first` on to each list's accumulators, all lists at once."""
    # Longest first, so that the lists still running are always a prefix.
    count, by_length = count.sort(descending=True, stable=True)
    acc, first = acc.index_select(2, by_length), first[by_length]
    steps = torch.arange(int(count[0]) if len(count) else 0, device=acc.device)
    for step, running in enumerate(torch.searchsorted(-count, -steps).tolist()):
        lane = acc[step % len(acc), :, :running]
        lane.copy_(_combine(lane, fetch(first[:running] + step), reduce))
    return acc.index_select(2, by_length.argsort())


def _tree(acc: Tensor, reduce: Reduce) -> Tensor:
    while len(acc) > 1:
        acc = _combine(acc[0::2], acc[1::2], reduce)
    return acc[0]
