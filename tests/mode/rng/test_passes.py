"""A SeededDataset draws as many distinct numbers as the dataset inside it, and the same ones for any workers."""

import copy
import io
import random

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, RandomSampler, StackDataset, Subset

import samebits
from samebits import SeededDataset


class Noise(Dataset):
    def __init__(self, size=4):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return random.random()


class Repeated(Dataset):
    def __init__(self, inner):
        self.read = lambda index: inner[index % 4]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.read(index)


class Batched(Repeated):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class TwoViews(Repeated):
    def __getitem__(self, index):
        return torch.tensor([self.read(index), self.read(index)], dtype=torch.float64)


class Cycling(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return (self.inner[index % 4] for index in range(8))


class OwnSampler:
    def __init__(self, *indices):
        self.indices = indices

    def __iter__(self):
        return iter(self.indices)

    def __len__(self):
        return len(self.indices)


def seeded(size=4):
    return SeededDataset(Noise(size), 1)


def flat(batches):
    return [value for batch in batches for value in torch.as_tensor(batch, dtype=torch.float64).flatten().tolist()]


def passes(dataset, count=2, kind=DataLoader, **options):
    loader = kind(dataset, **{"batch_size": 2} | options)
    return [flat(loader) for _ in range(count)]


FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}
LOADERS = {
    "plain": lambda: (seeded(), {}),
    "subset": lambda: (Subset(Subset(seeded(), [3, 1, 0]), [2, 0]), {}),
    "subset with repeats": lambda: (Subset(seeded(), [1, 1, 1, 0]), {}),
    "one dataset twice": lambda: (ConcatDataset([seeded()] * 2), {}),
    "many with one seed": lambda: (ConcatDataset([seeded(1) for _ in range(40)]), {}),
    "in a closure": lambda: (Repeated(seeded()), {}),
    "read by batches": lambda: (Batched(seeded()), {}),
    "read twice": lambda: (TwoViews(seeded()), {}),
    "with replacement": lambda: (seeded(2), {"sampler": RandomSampler(range(2), True, 12, samebits.make_generator(0))}),
    "a list with repeats": lambda: (seeded(), {"sampler": [0, 0, 1, 0]}),
    "a sampler of one's own": lambda: (seeded(), {"sampler": OwnSampler(0, 0, 1, 0)}),
}


@pytest.mark.parametrize("name", LOADERS)
def test_all_draws_differ_whatever_the_workers_and_the_batch_size(name):
    def load(**more):
        dataset, options = LOADERS[name]()
        return passes(dataset, **options, **more)

    first, second = load()
    assert len(set(first + second)) == 2 * len(first)
    assert [first, second] == load(batch_size=3) == load(batch_size=None) == load(persistent_workers=True, **FORKED)


def test_a_pass_is_the_epoch_of_its_number():
    data, chosen = seeded(), seeded()
    # A new loader, and a new wrapper, for each epoch.
    counted = [passes(Subset(data, range(4)), 1, **options)[0] for options in ({}, FORKED, {})]
    assert data.epoch == 2 and data[0] == counted[2][0]
    for epoch in (2, 0, 1):
        chosen.set_epoch(epoch)
        assert passes(chosen) == [counted[epoch]] * 2 == passes(chosen, sampler=OwnSampler(0, 1, 2, 3))
    # Checkpoints rely on these numbers.
    assert counted[1][0] == 0.5201312258294963


def test_spawned_workers():
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    assert passes(ConcatDataset([seeded()] * 2), **options) == passes(ConcatDataset([seeded()] * 2))


def test_a_stream_over_one():
    first, second = passes(Cycling(seeded()))
    assert len(set(first + second)) == 16


def test_validation_within_an_epoch_does_not_reach_the_training_pass():
    data = seeded(12)
    train, seen = DataLoader(Subset(data, range(10)), **FORKED), []
    for batch in train:
        seen.append(batch)
        passes(Subset(data, [10, 11]), 1)
    assert flat(seen) == passes(seeded(12), 1)[0][:10]


def test_views_differ_unless_they_are_given_one_seed():
    def views():
        with samebits.reproducible(1):
            return [SeededDataset(Noise()) for _ in range(3)], SeededDataset(Noise(5))

    alike, longer = views()
    assert len({view[0] for view in alike}) == 3 and [view[0] for view in alike] == [view[0] for view in views()[0]]
    assert alike[0].seed == longer.seed == 1
    assert len(set(next(iter(DataLoader(StackDataset(alike[0], Subset(longer, range(4))), batch_size=None))))) == 2
    assert len(set(next(iter(DataLoader(StackDataset(seeded(), seeded()), batch_size=None))))) == 1


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("done", [1, 2])
@pytest.mark.parametrize("order", ["restore, make", "make, restore", "make, open, restore"])
def test_the_rng_state_holds_the_epoch(done, order):
    def make():
        return DataLoader(SeededDataset(Noise(), 7 + done + len(order)), batch_size=2)

    loader = make()
    flat(loader), next(peeking := iter(loader))
    batches = iter(loader)
    taken = [next(batches) for _ in range(done)]
    state = stored(samebits.rng_state())
    expected = [flat([*taken, *batches]), flat(loader)][done // 2 :]
    del loader, batches, peeking

    if order == "restore, make":
        samebits.set_rng_state(state)
    loader = make()
    if order == "make, open, restore":
        batches = iter(loader)
        taken = [next(batches) for _ in range(done)]
        samebits.set_rng_state(state)
        assert flat(batches) == expected[0][2:] * (done == 1) and flat(loader) == expected[-1]
        return
    if order == "make, restore":
        samebits.set_rng_state(state)
    assert [flat(loader) for _ in expected] == expected

    (name, (entry,)), *_ = state["datasets"].items()
    with pytest.raises(samebits.SamebitsError, match="next is -1"):
        samebits.set_rng_state(state | {"datasets": {name: [entry | {"next": -1}]}})


@pytest.mark.parametrize("workers", [{}, FORKED], ids=["alone", "forked"])
def test_torchdatas_loader_resumes_from_its_own_state(workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def make():
        return stateful(Subset(seeded(), [0, 1]), batch_size=2, sampler=OwnSampler(0, 0, 1, 0, 1, 1), **workers)

    loader, seen, states = make(), [], {}
    for _ in range(3):
        for batch in loader:
            seen.append(batch)
            states[len(seen)] = copy.deepcopy(loader.state_dict())
    assert len(set(flat(seen))) == 18
    for done in (4, 6):
        (loader := make()).load_state_dict(states[done])
        assert flat([*loader, *loader]) == flat(seen[done:])
