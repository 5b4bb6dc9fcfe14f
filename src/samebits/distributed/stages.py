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
        deliver()
        if async_op:
            # A script may start another collective on the result without waiting. It must queue behind the sum.
            flags = source.new_zeros(ranks)
            finish(all_gather(flags, flags[rank:][:1], group=group, async_op=True))
        return

    keeps = call.root in (None, rank)
    shards = sent.view(ranks, -1)
    mine = shards[rank] if keeps else torch.empty_like(shards[rank])
    call.operation.combine(mine, rows.view(ranks, -1))
    if call.name == ALL_REDUCE:
        finish(all_gather(sent, mine, group=group, async_op=async_op))
    else:
        finish(dist.gather(mine, list(shards) if keeps else None, group=group, async_op=async_op, group_dst=call.root))
    if keeps and sent is not target:
        target.copy_(sent[: len(target)])
    deliver()


def padded(row: Tensor, ranks: int) -> Tensor:
    spare = -len(row) % (ranks * ALIGNMENT)
    return torch.cat([row, row.new_zeros(spare)]) if spare else row
