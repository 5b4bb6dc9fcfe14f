"""Which samples make up each micro-batch, whatever the number of ranks."""

from collections.abc import Iterator, Sized

import torch
from torch.utils.data import Sampler

from samebits.distributed.accumulation import MOST_MICRO_BATCHES
from samebits.distributed.layout import Group, group_if_any, part, rank_and_size
from samebits.errors import SettingError
from samebits.mode.data import seed_or_default
from samebits.mode.rng import streams
from samebits.mode.settings import MAX_SEED, checked_integer

_MOST = 2**63 - 1


class MicroBatchSampler(Sampler[list[int]]):
    """A DataLoader's `batch_sampler` that gives this rank the micro-batches that `GradientAccumulator` runs on it.

    Samples that don't fill a last step are left out of that epoch.

    Args:
        dataset: Anything with a length.
        batch_size: Samples in one micro-batch.
        micro_batches: How many make up a step, on all ranks together.
        shuffle: Whether each epoch has an order of its own, which depends on the seed and the epoch alone.
        seed: The default is the mode's seed.
        group: As for `GradientAccumulator`.

    Attributes:
        steps: The number of steps in an epoch.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        micro_batches: int,
        *,
        shuffle: bool = True,
        seed: int | None = None,
        group: Group | None = None,
    ) -> None:
        self._size, self._batch_size = len(dataset), checked_integer("batch_size", batch_size, 1, _MOST)
        self._count = checked_integer("micro_batches", micro_batches, 1, MOST_MICRO_BATCHES)
        self.steps = self._size // (self._batch_size * self._count)
        if not self.steps:
            raise SettingError(
                f"A step takes {micro_batches} micro-batches of {batch_size}, and the dataset has only {self._size} "
                "samples. Lower batch_size or micro_batches."
            )
        self._seed = seed_or_default(seed, "MicroBatchSampler()") if shuffle else None
        rank, ranks = rank_and_size(group_if_any(group, "MicroBatchSampler"))
        self._mine = part(self._count, ranks, rank)
        self._epoch = self._skip = 0

    def set_epoch(self, epoch: int, skip: int = 0) -> None:
        """Choose the epoch. To resume within one, `skip` the steps of it that are done: their data is not loaded."""
        self._epoch = checked_integer("epoch", epoch, 0, _MOST)
        self._skip = checked_integer("skip", skip, 0, self.steps)

    def __len__(self) -> int:
        return (self.steps - self._skip) * len(self._mine)

    def __iter__(self) -> Iterator[list[int]]:
        if self._seed is None:
            order = torch.arange(self._size, device="cpu")
        else:
            generator = torch.Generator().manual_seed(streams.derive("order", self._seed, self._epoch) & MAX_SEED)
            order = torch.randperm(self._size, generator=generator, device="cpu")
        steps = order[: self.steps * self._count * self._batch_size].view(self.steps, self._count, self._batch_size)
        return (steps[step, index].tolist() for step in range(self._skip, self.steps) for index in self._mine)
