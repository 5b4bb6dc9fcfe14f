"""Data that draws from every global generator, in the dataset and in the collate function."""

import random
import warnings
from contextlib import contextmanager

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, default_collate, get_worker_info

from samebits import SamebitsWarning

WIDTH = 6


def sample(index):
    x = torch.arange(WIDTH).add(index).sin()
    return {"x": x, "labels": x.sum(), "index": index}


def augmented(index):
    item = sample(index)
    return item | {"x": item["x"] + (torch.randn(WIDTH) + random.random() + np.random.rand()) / 10}


class Noisy(Dataset):
    def __init__(self, size=16):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return augmented(index)


def mix(samples):
    batch = default_collate(samples)
    return batch | {"x": batch["x"].lerp(batch["x"].flip(0), torch.rand(()) / 4)}


def share(size):
    worker = get_worker_info()
    return range(size) if worker is None else range(worker.id, size, worker.num_workers)


class Stream(IterableDataset):
    def __init__(self, size=16, make=augmented):
        self.size, self.make = size, make

    def __iter__(self):
        return (self.make(index) for index in share(self.size))


class SavingStream(Stream):
    """It goes on from where it stopped, into the next epoch too."""

    at = 0

    def __iter__(self):
        for index in share(self.size)[self.at :]:
            self.at += 1
            yield self.make(index)
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Reshuffling:
    """A sampler whose order depends on all the earlier ones."""

    def __init__(self, size=16):
        self.order = list(range(size))

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


@contextmanager
def our_warnings():
    """Yields a list that holds, on exit, the text of samebits' warnings."""
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield said
    said += [str(each.message) for each in caught if each.category is SamebitsWarning]
