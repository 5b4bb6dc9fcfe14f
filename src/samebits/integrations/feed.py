"""Makes a DataLoader's order and augmentation depend on a key and the epoch alone.

Loading then draws nothing from the generators that training uses, so it doesn't matter how far workers run ahead, or
that a resumed run opens the loader at another moment. Returning to a place within an epoch is the framework's job.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from samebits.integrations.batches import Collate
from samebits.mode import findings
from samebits.mode.data import SeededDataset
from samebits.mode.rng import epochs, streams
from samebits.mode.rng.contents import generator_in
from samebits.mode.rng.samplers import ORDERLY, SHUFFLING, WRAPPERS, chain, is_among
from samebits.tools.record import state
from samebits.tools.record.digesting import digest


class OneOrder:
    """One order for the epoch. Lightning's wrapper draws one each time that a loader asks, and torchdata asks often."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        self.sampler.generator.manual_seed(self.sampler.generator.initial_seed())
        order: Iterator[Any] = iter(self.sampler)
        return order


class Feed:
    """Holds a training loader until `release`. One that isn't a DataLoader over indices is left as it is."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self._samplers: list[Any] = []
        self._collate: Collate | None = None
        self._generators: list[tuple[Any, torch.Generator | None]] = []
        self._wrapped: list[tuple[Any, Any]] = []
        # Of the SeededDatasets whose epoch the script doesn't choose. A resumed run must not count passes afresh.
        self._led: list[epochs.Epochs] = []
        if getattr(loader, "num_workers", 0) > 1 and not getattr(loader, "in_order", True):
            findings.warn_once(
                "A DataLoader has in_order=False, so its batches come in the order that workers finish them and the "
                "run may not repeat. Leave in_order=True."
            )
        if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
            self._samplers = [*chain(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)]
            shuffling = [sampler for sampler in self._samplers if is_among(sampler, SHUFFLING)]
            self._generators = [(owner, owner.generator) for owner in (*shuffling, loader)]
            for outer, inner in pairwise(self._samplers):
                if is_among(outer, WRAPPERS) and is_among(inner, SHUFFLING):
                    self._wrapped.append((outer.dataset, inner))
                    outer.dataset._sampler = OneOrder(inner)
            self._collate = loader.collate_fn = Collate(loader.collate_fn)
            self._led = [each for each in epochs.behind(loader.dataset) if each.chosen is None]
            # Persistent workers keep the `collate_fn` that they started with, so end them.
            loader._iterator = None

    @property
    def is_seeded(self) -> bool:
        return self._collate is not None

    def seed_by_indices_alone(self) -> None:
        """As the run of an earlier checkpoint did, which must go on with the batches that it would have had."""
        if self._collate is not None:
            self._collate.by_place = False

    def own_seeds(self) -> list[int]:
        """Those of the generators that the loader came with."""
        return [generator.initial_seed() for _, generator in self._generators if generator is not None]

    def set_epoch(self, epoch: int, order: int, augmentation: int) -> None:
        """Call it before the loader is opened for that epoch, with the keys for its samplers and for its batches."""
        if self._collate is None:
            return
        with state.unwatched():
            self._collate.key.fill_(streams.derive(augmentation, epoch) % 2**63)
            for number, (owner, _) in enumerate(self._generators):
                owner.generator = torch.Generator().manual_seed(streams.derive(order, epoch, number) % 2**63)
            # Neither framework tells all of these on every path, nor before it opens the loader.
            for sampler in self._samplers:
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
            for each in self._led:
                each.choose(epoch)
            if isinstance(self.loader.dataset, SeededDataset):
                self.loader.dataset.set_epoch(epoch)

    @property
    def leads_wrapped_dataset(self) -> bool:
        return bool(self._led) and not isinstance(self.loader.dataset, SeededDataset)

    def drawn(self) -> str:
        """A digest of how much the samplers have drawn."""
        with state.unwatched():
            return digest([sampler.generator.get_state() for sampler, _ in self._generators[:-1]])

    def release(self) -> None:
        if self._collate is not None and self.loader.collate_fn is self._collate:
            self.loader.collate_fn = self._collate.original
            for owner, generator in self._generators:
                owner.generator = generator
            for holder, sampler in self._wrapped:
                holder._sampler = sampler
            for each in self._led:
                each.count_again()
            self.loader._iterator = None

    def obstacles(self) -> list[str]:
        """What may keep a later run from loading the same batches."""
        loader, collate = self.loader, self._collate
        if collate is None:
            kind = type(loader.dataset if isinstance(loader, DataLoader) else loader).__name__
            return [f"samebits can't tell whether {kind} returns to its place. Use a DataLoader over indices."]
        found = [
            f"samebits can't tell whether {type(sampler).__name__} gives the same order again. Use one of torch's."
            for sampler in self._samplers
            if not (is_among(sampler, SHUFFLING + ORDERLY) or type(sampler) in (list, tuple, range))
        ]
        if not is_among(loader, ("DataLoader", "StatefulDataLoader")):
            found.append(f"samebits can't tell what {type(loader).__name__} adds to a DataLoader. Use a plain one.")
        if hasattr(loader.dataset, "load_state_dict"):
            found.append(f"{type(loader.dataset).__name__} has state. Let each sample depend on its index alone.")
        path = generator_in(loader.dataset, "dataset") or generator_in(collate.original, "collate_fn")
        if path or collate.saw_generator:
            found.append(
                f"The loader's {path or 'dataset or collate_fn'} holds a generator, whose state is not saved. Draw "
                "from the global generators there."
            )
        if loader.num_workers > 1 and not loader.in_order:
            found.append("The loader has in_order=False. Leave it True.")
        return found
