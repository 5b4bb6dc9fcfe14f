"""Data that draws from every global generator, in the dataset and in the collate function."""

import random
import warnings
from contextlib import contextmanager

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, default_collate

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


class OwnGenerator(Noisy):
    """It makes its generator at first use, and so in the worker if there is one."""

    generator = None

    def __getitem__(self, index):
        self.generator = self.generator or np.random.default_rng(0)
        item = sample(index)
        return item | {"x": item["x"] + self.generator.random()}


class Stream(IterableDataset):
    def __iter__(self):
        return map(augmented, range(16))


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
