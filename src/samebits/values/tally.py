"""Counts distinct outputs while holding only the first."""

import torch

from samebits.values.bits import fingerprint, packed
from samebits.values.contents import Contents


class Tally:
    """Every output is compared with the first in full, so a count of 1 is exact.

    Those that differ from it are told from one another by a 64-bit hash of each tensor.
    """

    def __init__(self) -> None:
        self.first = Contents()
        self.runs = 0
        self._others: set[int] = set()

    @property
    def distinct(self) -> int:
        return min(self.runs, 1) + len(self._others)

    def add(self, output: Contents) -> list[str]:
        """Counts one output, and returns the paths at which it differs from the first."""
        self.runs += 1
        if self.runs == 1:
            self.first = output.clone()  # The call may write to the same buffer next time.
            return []
        paths = output.differences(self.first)
        if paths:
            self._others.add(hash(frozenset(_identity(output, path) for path in paths)))
        return paths


def _identity(output: Contents, path: str) -> tuple[object, ...]:
    tensor = output.tensors.get(path)
    data = None if tensor is None else (tensor.dtype, tensor.shape, fingerprint(tensor))
    return path, output.labels.get(path), data


def sees_planted_noise(output: Contents) -> bool:
    """Whether a tally takes this output, a copy, and two copies with one bit flipped for three distinct ones."""
    path = max(output.tensors, key=lambda path: output.tensors[path].numel())
    tally = Tally()
    tally.add(output)
    for position, bit in ((0, 0), (0, 1), (-1, 2)):
        planted = output.tensors[path].clone(memory_format=torch.contiguous_format)
        packed(planted).view(torch.uint8)[position] ^= bit
        tally.add(output | Contents({path: planted}))
    return tally.distinct == 3
