"""Reduces CPU tensors with gloo's point-to-point messages.

Gloo matches collectives by the order in which they start, which a thread of ours would race the script for. Messages
are matched by their tag. They also land where they are needed, and let one piece be summed while the next travels.
"""

import threading
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samebits.distributed import agreement
from samebits.distributed.call import REDUCE_SCATTER, Call
from samebits.distributed.layout import Group, part, timeout_of

# Far above the tags that scripts use.
_TERMS, _RESULTS = 0x5A3EB170, 0x5A3EB171
# Bytes of one piece, from all ranks together. The first is smaller, being copied behind the call's description.
PIECE, FIRST_PIECE = 8 << 20, 2 << 20
# Up to this many from all ranks together, each rank adds up everything and no result has to travel.
SMALL = 64 << 10

_kept = threading.local()


def exchange(call: Call, group: Group) -> None:
    rank, ranks = group.rank(), group.size()
    # Each rank starts with another peer, so that none is everyone's first.
    peers = [(rank + step) % ranks for step in range(1, ranks)]
    source, target, deliver = call.flattened(rank)
    scatters, keeps = call.name == REDUCE_SCATTER, call.root in (None, rank)
    alone = not scatters and source.nbytes * ranks <= SMALL
    lengths = [len(source) if alone else len(part(len(source), ranks, member)) for member in range(ranks)]
    shards = [source] * ranks if alone else source.split_with_sizes(lengths)
    mine = target if scatters else shards[rank] if keeps else torch.empty_like(shards[rank])
    senders = peers if keeps and not (scatters or alone) else []
    receivers = [] if scatters or alone else [peer for peer in peers if call.root in (None, peer)]

    first, width = (max(size // ranks // 64, 1) * 64 // source.element_size() for size in (FIRST_PIECE, PIECE))
    cuts = [slice(0, first), *(slice(start, start + width) for start in range(first, lengths[-1], width))]
    pending: list[dist.Work] = []
    rows = _open(str(call), [shard[:first] for shard in shards], first, group, peers, pending)
    arrivals: list[dist.Work] = []
    for number, cut in enumerate(cuts):
        # A peer answers only once it has all of a piece, so the answer can take the piece's place.
        pending += [group.recv([piece], peer, _RESULTS) for peer in senders if len(piece := shards[peer][cut])]
        terms, awaited = rows, arrivals
        if number + 1 < len(cuts):
            pieces = [shard[cuts[number + 1]] for shard in shards]
            rows = _scratch("odd" if number % 2 else "even", source, ranks, len(pieces[rank]))
            arrivals = [group.recv([rows[peer]], peer, _TERMS) for peer in peers if len(pieces[rank])]
            pending += [group.send([pieces[peer]], peer, _TERMS) for peer in peers if len(pieces[peer])]
            rows[rank] = pieces[rank]
        _wait(awaited, group)
        if len(result := mine[cut]):
            call.operation.combine(result, terms)
            pending += [group.send([result], peer, _RESULTS) for peer in receivers]
    _wait(pending, group)
    deliver()


def _open(text: str, pieces: list[Tensor], most: int, group: Group, peers: list[int], pending: list[Any]) -> Tensor:
    """Exchange the first pieces, each behind a description of the call, and return the rows that came.

    Gloo takes a message that is shorter than the room for it, but aborts on a longer one. So the room is the same for
    every call, and nothing else is sent until the descriptions are seen to agree.
    """
    own, header = pieces[group.rank()], agreement.encoded(text).view(pieces[0].dtype)
    came, sent = (_scratch(name, own, len(pieces), len(header) + most) for name in ("came", "sent"))
    arrivals = [group.recv([came[peer]], peer, _TERMS) for peer in peers]
    for peer in peers:
        message = torch.cat([header, pieces[peer]], out=sent[peer, : len(header) + len(pieces[peer])])
        pending.append(group.send([message], peer, _TERMS))
    torch.cat([header, own], out=came[group.rank(), : len(header) + len(own)])
    _wait(arrivals, group)
    try:
        agreement.compare(came[:, : len(header)].view(torch.uint8), group)
    except agreement.MismatchError:
        _wait(pending, group)
        raise
    return came[:, len(header) : len(header) + len(own)]


def _wait(works: list[dist.Work], group: Group) -> None:
    # Left to itself, a message waits as long as the group did when it was made.
    timeout = timeout_of(group)
    for work in works:
        work.wait(timeout)


def _scratch(name: str, like: Tensor, rows: int, width: int) -> Tensor:
    """Kept from call to call: the first touch of new memory costs as much as the sum."""
    size, kept = rows * width * like.element_size(), vars(_kept)
    if name not in kept or len(kept[name]) < size:
        kept[name] = like.new_empty(size, dtype=torch.uint8)
    memory: Tensor = kept[name]
    return memory[:size].view(like.dtype).view(rows, width)


def forget_scratch() -> None:
    """After a failure, a late message may still be written to it."""
    vars(_kept).clear()
