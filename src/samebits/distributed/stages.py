"""Reduces in three stages: all-to-all, the local sum, all-gather.

All are started by the caller's thread, in the caller's order, so every rank starts them alike. With NCCL each only
joins a stream's queue, and the host waits for none.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from samebits.distributed.agreement import agree, all_gather, finish
from samebits.distributed.call import ALL_REDUCE, REDUCE_SCATTER, Call
from samebits.distributed.layout import Group

# Elements that a shard is a multiple of, so that the kernel's loads and NCCL's are 16 bytes wide.
ALIGNMENT = 8


def exchange(call: Call, group: Group, async_op: bool) -> None:
    """`async_op` puts the collectives on the group's own stream, in line with the script's other asynchronous ones."""
    rank, ranks = group.rank(), group.size()
    agree(str(call), group, call.input.device, async_op)
    source, target, deliver = call.flattened(rank)
    if not len(source):
        return
    sent = source if call.name == REDUCE_SCATTER else padded(source, ranks)
    rows = torch.empty_like(sent)
    finish(dist.all_to_all_single(rows, sent, group=group, async_op=async_op))
    if call.name == REDUCE_SCATTER:
        call.operation.combine(target, rows.view(ranks, -1))
    else:
        _share(call, group, async_op, rows.view(ranks, -1), sent)
        if call.root in (None, rank) and sent is not target:
            target.copy_(sent[: len(target)])
    deliver()
    if not call.awaited and (call.name == REDUCE_SCATTER or sent is not source):
        # NCCL runs a group's collectives in order, so a script may start one on our result without waiting. This holds
        # it back until our last kernel is done. It can't depend on `async_op`, in which ranks may differ.
        flags = source.new_zeros(ranks)
        finish(all_gather(flags, flags[rank:][:1], group=group, async_op=async_op))


def _share(call: Call, group: Group, async_op: bool, rows: Tensor, whole: Tensor) -> None:
    """Combine this rank's shard, and collect all of them in `whole`."""
    shards, keeps = whole.view(rows.shape), call.root in (None, group.rank())
    # NCCL gathers in place when the input is the rank's own part of the output.
    mine = shards[group.rank()] if keeps else torch.empty_like(shards[0])
    call.operation.combine(mine, rows)
    if call.name == ALL_REDUCE:
        finish(all_gather(whole, mine, group=group, async_op=async_op))
    else:
        finish(dist.gather(mine, list(shards) if keeps else None, group=group, async_op=async_op, group_dst=call.root))


def padded(row: Tensor, ranks: int) -> Tensor:
    spare = -len(row) % (ranks * ALIGNMENT)
    return torch.cat([row, row.new_zeros(spare)]) if spare else row
