"""Reduces CPU tensors over gloo, in pieces: one is summed while the next travels.

Gloo matches collectives by the order in which they start, and our later stages start only when a sum is done, so as
collectives they would race the script's. Messages between two ranks are matched by tag instead, and need no copies.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samebits.distributed import agreement, pieces
from samebits.distributed.agreement import WIDTH, MismatchError
from samebits.distributed.call import REDUCE_SCATTER, Call
from samebits.distributed.layout import Group, part
from samebits.mode.rng.streams import derive

# Bytes in a piece.
PIECE = 8 << 20
# Bytes that are copied at a time, if a tensor is not contiguous. Every tensor is cut alike, since strides may differ.
COPIED = 96 << 20
# Up to this many bytes travel whole with the description of the call, and each rank adds them all up.
SMALL = 768
# Our tags are this one, for descriptions, and those above it.
FIRST_TAG = 1 << 30

# One for each member of the group, or none at all. Nothing travels for None, for an empty tensor or for this rank.
Parcels = Sequence[Tensor | None]


class Pipeline:
    """For one group, and one thread at a time."""

    def __init__(self, group: Group) -> None:
        self._rank, self._ranks = group.rank(), group.size()
        self._gloo: Any = group._get_backend(torch.device("cpu"))
        self._timeout = self._gloo.options._timeout
        # Each rank begins with the next, so that not all send to the same one at once.
        self._peers = [(self._rank + step) % self._ranks for step in range(1, self._ranks)]
        # Messages outlive a call that breaks off: one whose buffer is gone would block its connection.
        self._started: list[dist.Work] = []
        self._abandoned: list[dist.Work] = []
        self._mismatches = 0
        # Kept from call to call: the first touch of new memory costs as much as the sum.
        self._memory: dict[int, tuple[Tensor, Tensor, Parcels]] = {}
        self._said, self._heard = torch.zeros(2, self._ranks, WIDTH + SMALL, dtype=torch.uint8, device="cpu")
        self._said_bytes, self._heard_bytes = self._said.numpy(), self._heard.numpy()
        self._descriptions = self._said.unbind(), self._heard.unbind()

    def exchange(self, call: Call, group: Group) -> None:
        # Messages would keep to the timeout that the group was made with, whatever `set_timeout` has said since.
        self._timeout = self._gloo.options._timeout
        pieces.each(call, self._rank, self._ranks, COPIED, partial(self._exchange, call, group))

    def _exchange(self, call: Call, group: Group, source: Tensor, target: Tensor) -> None:
        text, size = agreement.encoded(str(call)), target.nbytes
        self._said_bytes[:, :WIDTH] = memoryview(text)
        if 0 < size <= SMALL:
            self._said[:, WIDTH : WIDTH + size] = source.view(torch.uint8).view(-1, size)
        self._heard_bytes[self._rank] = self._said_bytes[self._rank]
        descriptions = self._start(FIRST_TAG, *self._descriptions)

        # Gloo aborts the process on a message that is too long. With a tag made from the description, the first piece
        # can leave before the calls are compared: it reaches only ranks that make the same one.
        tag = FIRST_TAG + 1 + derive(text, self._mismatches) % (FIRST_TAG - 2)
        steps = self._reduce(call, source, target, tag) if size > SMALL else self._reduce_small(call, target)
        next(steps)
        self._wait(descriptions)
        try:
            agreement.compare(self._heard_bytes[:, :WIDTH].tobytes(), group)
        except MismatchError:
            self._abandoned, self._started, self._memory = self._started, [], {}
            self._mismatches += 1
            raise
        next(steps, None)
        self._started, self._abandoned = [], []

    def _reduce_small(self, call: Call, target: Tensor) -> Iterator[None]:
        yield
        if target.numel() and call.root in (None, self._rank):
            call.operation.combine(target, self._heard[:, WIDTH : WIDTH + target.nbytes].view(target.dtype))

    def _reduce(self, call: Call, source: Tensor, target: Tensor, tag: int) -> Iterator[None]:
        """Each rank sums its share, and sends the sum to those that keep it. This pauses before it writes anything."""
        members, width = range(self._ranks), max(PIECE // self._ranks // source.element_size(), 1)
        scatters = call.name == REDUCE_SCATTER
        keeps = [not scatters and call.root in (None, member) for member in members]
        shares = [len(part(source.numel(), self._ranks, member)) for member in members]
        offsets = range(0, max(shares), width)
        sizes = [min(max(share - offset, 0), width) for share in shares for offset in offsets]
        cuts = source.split_with_sizes(sizes)

        def start(number: int) -> tuple[Tensor, list[dist.Work], list[dist.Work]]:
            turn = cuts[number :: len(offsets)]
            rows, each = self._scratch(number % 2, turn[self._rank])
            terms = self._start(tag, turn, each)
            # A sum can't come before its terms have left, so it may take their place.
            results = self._start(tag + 1, (), turn if keeps[self._rank] else ())
            return rows, terms, results

        ahead, behind = start(0), []
        yield
        own: Sequence[Tensor] = cuts[self._rank * len(offsets) :][: len(offsets)]
        sums = own
        if not keeps[self._rank]:
            sums = target.split(width) if scatters else [torch.empty_like(piece) for piece in sums]
        for number, result in enumerate(sums):
            rows, terms, results = ahead
            if number + 1 < len(sums):
                ahead = start(number + 1)
            self._wait(terms)
            if result.numel():
                call.operation.combine(result, rows, own[number])
            behind += results + self._start(tag + 1, [result if keep else None for keep in keeps], ())
        self._wait(behind)

    def _start(self, tag: int, sent: Parcels, received: Parcels) -> list[dist.Work]:
        first = len(self._started)
        for post, parcels in ((self._gloo.recv, received), (self._gloo.send, sent)):
            for peer in self._peers if parcels else ():
                if (parcel := parcels[peer]) is not None and parcel.numel():
                    self._started.append(post([parcel], peer, tag))
        return self._started[first:]

    def _wait(self, works: list[dist.Work]) -> None:
        for work in works:
            work.wait(self._timeout)

    def _scratch(self, turn: int, like: Tensor) -> tuple[Tensor, Parcels]:
        """A row for each rank: together with ours first, and apart by rank. Pieces take turns at two of these."""
        size, shape, kept = self._ranks * like.nbytes, (self._ranks, like.numel()), self._memory.get(turn)
        if kept is None or (kept[1].dtype, kept[1].shape) != (like.dtype, shape):
            memory = like.new_empty(max(size, 8), dtype=torch.uint8) if kept is None or len(kept[0]) < size else kept[0]
            rows = memory[:size].view(like.dtype).view(shape)
            kept = self._memory[turn] = memory, rows, [rows[peer - self._rank] for peer in range(self._ranks)]
        return kept[1:]
