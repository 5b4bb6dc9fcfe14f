"""Reduces by collectives that only move bytes: all-to-all, the local sum, all-gather. Small tensors need only the last.

All are started by the caller's thread, in the caller's order, so every rank starts them alike. With NCCL each only
joins a stream's queue, and the host waits for none.
"""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from samebits.distributed import pieces
from samebits.distributed.agreement import agree, all_gather, finish
from samebits.distributed.call import ALL_REDUCE, REDUCE_SCATTER, Call
from samebits.distributed.layout import Group
from samebits.distributed.pieces import ALIGNMENT

# Bytes in a piece. At worst there are three and a half of them: a contiguous copy, a padded one, the rows and a sum.
PIECE = 48 << 20
# Up to this many bytes from all ranks together, each rank gathers them all. That saves a round, and NCCL's memory for
# a connection to every peer.
GATHERED = 1 << 20


def exchange(call: Call, group: Group, async_op: bool) -> None:
    """`async_op` puts the collectives on the group's own stream, in line with the script's other asynchronous ones."""
    rank, ranks = group.rank(), group.size()
    agree(str(call), group, call.output.device, async_op)
    if not call.output.numel():
        return
    pieces.each(call, rank, ranks, PIECE, partial(_piece, call, group, async_op))
    if not call.awaited:
        # NCCL runs a group's collectives in order, so a script may start one on our result without waiting. This holds
        # it back until our last kernel is done. It can't depend on `async_op` or strides, in which ranks may differ.
        flags = torch.zeros(ranks, dtype=torch.int32, device=call.output.device)
        finish(all_gather(flags, flags[rank:][:1], group=group, async_op=async_op))


def _piece(call: Call, group: Group, async_op: bool, source: Tensor, target: Tensor) -> None:
    rank, ranks = group.rank(), group.size()
    if source.nbytes * ranks <= GATHERED:
        rows = source.new_empty(ranks * len(source))
        finish(all_gather(rows, source, group=group, async_op=async_op))
        if call.root in (None, rank):
            parts = rows.view(ranks, -1, len(target))
            call.operation.combine(target, parts[:, rank if call.name == REDUCE_SCATTER else 0].contiguous())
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
