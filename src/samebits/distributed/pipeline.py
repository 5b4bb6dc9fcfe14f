"""Reduces CPU tensors over gloo, in pieces: one is summed while the next travels.

Gloo matches collectives by the order in which they start, and our later ones start only when a sum is done. On the
script's own group they would race the script's, so they run on a gloo group of their own with the same ranks.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samebits.distributed import agreement
from samebits.distributed.call import REDUCE_SCATTER, Call
from samebits.distributed.layout import Group, part, timeout_of
from samebits.reference.columns import settle_nans

# Bytes in a piece.
PIECE = 8 << 20
# Up to this many bytes travel whole with the description of the call, and each rank adds them all up.
SMALL = 768


class Pipeline:
    """For one group, and one thread at a time. Making it connects to the other ranks."""

    def __init__(self, group: Group) -> None:
        self._rank, self._ranks, self._timeout = group.rank(), group.size(), timeout_of(group)
        store = dist.PrefixStore("samebits", group.get_group_store())  # type: ignore[attr-defined]
        self._gloo: Any = dist.ProcessGroupGloo(store, self._rank, self._ranks, self._timeout)  # type: ignore[attr-defined]
        # Kept from call to call: the first touch of new memory costs as much as the sum.
        self._memory: dict[tuple[str, int], Tensor] = {}
        self._said, self._heard = torch.zeros(2, self._ranks, agreement.WIDTH + SMALL, dtype=torch.uint8, device="cpu")

    def exchange(self, call: Call, group: Group) -> None:
        if self._timeout != timeout_of(group):
            self._timeout = timeout_of(group)
            self._gloo.set_timeout(self._timeout)
        source, target, deliver = call.flattened(self._rank)
        scatters = call.name == REDUCE_SCATTER
        shares = source.view(self._ranks, len(target)) if scatters else source
        small = target.nbytes <= SMALL
        columns = slice(agreement.WIDTH, agreement.WIDTH + target.nbytes)

        # Gloo aborts the process on a message that is too long, so the first is the same size for every call.
        self._said[:, : agreement.WIDTH] = agreement.encoded(str(call))
        if small and len(target):
            self._said[:, columns] = shares.view(torch.uint8)
        self._gloo.alltoall_base(self._heard, self._said, [], []).wait()
        agreement.compare(self._heard[:, : agreement.WIDTH], group)
        if small:
            if len(target) and call.root in (None, self._rank):
                call.operation.combine(target, self._heard[:, columns].view(target.dtype))
        elif scatters:
            self._scatter(call, shares, target)
        elif self._ranks == 2 and call.root is None and str(call.operation) == "sum":
            # Two terms have no order, and their sum rounds once: only which NaN comes out is left to settle.
            self._gloo.allreduce([target]).wait()
            settle_nans(target)
        else:
            self._reduce(call, source)
        deliver()

    def _scatter(self, call: Call, shares: Tensor, target: Tensor) -> None:
        width = self._width(target)
        pieces = shares.split(width, 1)

        def send(number: int) -> tuple[Tensor, dist.Work]:
            piece = pieces[number]
            rows = self._scratch("terms", number, piece, piece.size(1))
            if not piece.is_contiguous():
                piece = self._scratch("sent", number, piece, piece.size(1)).copy_(piece)
            return rows, self._gloo.alltoall_base(rows, piece, [], [])

        ahead = send(0)
        for number, result in enumerate(target.split(width)):
            rows, work = ahead
            if number + 1 < len(pieces):
                ahead = send(number + 1)
            work.wait()
            call.operation.combine(result, rows)

    def _reduce(self, call: Call, tensor: Tensor) -> None:
        """Each rank sums a part of every piece."""
        members, pieces = range(self._ranks), tensor.split(self._width(tensor) * self._ranks)
        keeps = [call.root in (None, member) for member in members]

        def send(number: int) -> tuple[Tensor, list[int], dist.Work]:
            piece = pieces[number]
            lengths = [len(part(len(piece), self._ranks, member)) for member in members]
            rows = self._scratch("terms", number, piece, lengths[self._rank])
            return rows, lengths, self._gloo.alltoall_base(rows.view(-1), piece, [rows.size(1)] * len(rows), lengths)

        ahead = send(0)
        answers: list[dist.Work] = []
        for number, piece in enumerate(pieces):
            rows, lengths, work = ahead
            if number + 1 < len(pieces):
                ahead = send(number + 1)
            work.wait()
            if len(answers) == 2:
                answers.pop(0).wait()
            # Gloo's all-gather takes a step for each rank and copies twice, so this is an all-to-all of copies.
            copies = self._scratch("sent", number, piece, rows.size(1))[: sum(keeps)]
            call.operation.combine(copies[0], rows)
            copies[1:] = copies[0]
            if not keeps[self._rank]:
                piece, lengths = piece[:0], [0] * self._ranks
            answers.append(self._gloo.alltoall_base(piece, copies.view(-1), lengths, [rows.size(1) * k for k in keeps]))
        for work in answers:
            work.wait()

    def _width(self, like: Tensor) -> int:
        """Elements that a piece holds for each rank."""
        return max(PIECE // self._ranks // 64, 1) * 64 // like.element_size()

    def _scratch(self, name: str, number: int, like: Tensor, width: int) -> Tensor:
        """A row for each rank. Pieces take turns at two of each name."""
        size, key = self._ranks * width * like.element_size(), (name, number % 2)
        if key not in self._memory or len(self._memory[key]) < size:
            self._memory[key] = like.new_empty(size, dtype=torch.uint8)
        return self._memory[key][:size].view(like.dtype).view(self._ranks, width)
