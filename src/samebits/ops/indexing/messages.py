"""Message passing in one step: rows are gathered, weighted and summed without being written out.

Compiled graphs call these ops in the place of a gather and a scatter. They work on graphs that are already
differentiated, and so have no autograd formula.
"""

from typing import Any

import torch
from torch import Tensor

from samebits.ops._core import backend
from samebits.ops._core.grouping import group_index, in_chains, keys_of
from samebits.ops._core.paths import WIDE, Rule, scatter_into
from samebits.ops._core.reference.chain import chain_reduce
from samebits.ops._core.reference.order import Old, Segments
from samebits.ops._core.reference.segment import segment_reduce
from samebits.runtime import custom_ops, usage


@torch.library.custom_op("samebits::group_edges", mutates_args=())
def group_edges(receivers: Tensor, rows: int, wrap: bool) -> tuple[Tensor, Tensor]:
    """The offsets and the order of each row's edges. An op of its own, so that all layers can share one sort."""
    if not receivers.numel():
        return receivers.new_zeros(rows + 1, dtype=torch.int32), receivers.new_empty(0, dtype=torch.int32)
    offsets, _, order, _ = group_index(receivers.reshape(1, -1, 1), rows, wrap, every_slot=True)
    assert order is not None
    return offsets.int(), order.int()


@group_edges.register_fake
def _(receivers: Tensor, rows: int, wrap: bool) -> tuple[Tensor, Tensor]:
    return receivers.new_empty(rows + 1, dtype=torch.int32), receivers.new_empty(receivers.size(0), dtype=torch.int32)


@torch.library.custom_op("samebits::sum_messages", mutates_args=())
def sum_messages(
    values: Tensor, senders: Tensor, wrap: bool, weights: Tensor | None,
    receivers: Tensor, offsets: Tensor, order: Tensor, start: Tensor | None,
) -> Tensor:  # fmt: skip
    """`start.index_add(0, receivers, values[senders] * weights)`, where no `start` stands for zeros.

    The weights have the rank of the values, and their trailing dimensions have size 1. `offsets` and `order` come from
    `group_edges`, which has checked the receivers. With `wrap`, negative senders count from the end.
    """
    usage.count("index_add", "messages")
    out = _result(values, offsets)
    edges = order.size(0)
    if not edges or not out.numel():
        return out.zero_() if start is None else out.copy_(start)
    if start is not None:
        out.copy_(start)
    if wrap or senders.stride(0) != 1:
        senders = keys_of(senders.reshape(1, -1, 1), values.size(0), wrap)

    heads = 1 if weights is None else weights.numel() // edges
    width = out.numel() // out.size(0) // heads
    if heads * width < WIDE:
        # A scatter may add narrower rows in fixed point, which gives other bits than the ordered sum.
        # Only a width that was dynamic when the graph was compiled gets here.
        messages = values.index_select(0, senders.view(-1))
        if weights is not None:
            messages = messages * weights
        flat = (out.zero_() if start is None else out).view(1, out.size(0), -1)
        scatter_into(flat, receivers.reshape(1, -1, 1), messages.reshape(1, edges, -1), Rule("sum", wrap=True))
        return out

    def by_head(rows: Tensor) -> Tensor:
        return rows.reshape(rows.size(0), heads, width).transpose(0, 1) if heads > 1 else rows.reshape(1, -1, width)

    weights = None if weights is None else weights.reshape(edges, heads).T
    old: Old = "zero" if start is None else "include"
    segments = Segments(offsets, edges, order)
    add = backend.pick(chain_reduce, out) if in_chains() else backend.pick(segment_reduce, out)
    add(by_head(out), by_head(values), segments, "sum", old, senders.view(-1), weights)
    return out


@sum_messages.register_fake
def _(values: Tensor, senders: Tensor, wrap: bool, weights: Any, receivers: Tensor, offsets: Tensor, *_: Any) -> Tensor:
    return _result(values, offsets)


def _result(values: Tensor, offsets: Tensor) -> Tensor:
    return values.new_empty(offsets.size(0) - 1, *values.shape[1:])


custom_ops.served(group_edges)
custom_ops.served(sum_messages)
