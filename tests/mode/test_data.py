import copy
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import samebits


class Noise(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return random.random(), np.random.rand(), torch.rand(1).item()


def load(dataset, **options):
    return [tuple(sample) for sample in DataLoader(dataset, batch_size=None, **options)]


def forked(workers):
    return {"num_workers": workers, "multiprocessing_context": "fork"}


def test_seeded_samples_ignore_the_worker_count():
    with samebits.reproducible(1):
        assert load(Noise(), **forked(1)) != load(Noise(), **forked(2))
        data = samebits.SeededDataset(Noise())
    data.set_epoch(0)
    alone = load(data)
    assert alone == load(data, **forked(1)) == load(data, **forked(2)) == load(samebits.SeededDataset(Noise(), 1))
    assert len({value for sample in alone for value in sample}) == 18
    assert data[-1] == data[np.int32(5)] == data[torch.tensor(5)] == alone[5]
    assert not set(alone) & set(load(samebits.SeededDataset(Noise(), 2)))


def test_persistent_workers_see_each_epoch():
    data = copy.deepcopy(samebits.SeededDataset(Noise(), 1))
    loader = DataLoader(data, batch_size=None, persistent_workers=True, **forked(2))
    epochs = []
    for epoch in (0, 1, 0):
        data.set_epoch(epoch)
        epochs.append([tuple(sample) for sample in loader])
        assert epochs[-1] == load(data)
    assert epochs[0] == epochs[2] and not set(epochs[0]) & set(epochs[1])


def test_a_sample_leaves_the_training_generators_alone():
    with samebits.reproducible(1):
        expected = Noise()[0]
    with samebits.reproducible(1):
        samebits.SeededDataset(Noise())[0]
        assert Noise()[0] == expected


def test_seed_worker_separates_ranks(monkeypatch):
    def on_rank(rank, init):
        monkeypatch.setenv("RANK", str(rank))
        return load(Noise(), generator=samebits.make_generator(3), worker_init_fn=init, **forked(2))

    assert on_rank(0, None) == on_rank(1, None)
    first, second = on_rank(0, samebits.seed_worker), on_rank(1, samebits.seed_worker)
    assert first == on_rank(0, samebits.seed_worker)
    assert len({value for sample in first + second for value in sample}) == 36


def test_rank_seeds_and_generators(monkeypatch):
    assert samebits.rank_seed(7, 0) == 7 and samebits.rank_seed(2**64 - 1, 5) < 2**64
    assert len({samebits.rank_seed(seed, rank) % 2**32 for seed in range(50) for rank in range(200)}) == 10_000
    monkeypatch.setenv("RANK", "2")
    with samebits.reproducible(7):
        assert samebits.rank_seed() == samebits.rank_seed(7, 2) != 7
        assert samebits.make_generator().initial_seed() == 7


def test_seeds_that_differ_in_their_high_bits_draw_apart():
    def draws(seed):
        with samebits.reproducible(seed):
            assert torch.initial_seed() == samebits.make_generator().initial_seed() == seed
            return *Noise()[0], *torch.rand(2, generator=samebits.make_generator()).tolist()[1:]

    seeds = 5, 5 + 2**32, 5 + 2**33, 5 + 2**63
    assert len({torch.rand((), generator=torch.Generator().manual_seed(seed)).item() for seed in seeds}) == 1
    assert len({value for seed in seeds for value in draws(seed)}) == 16 and draws(seeds[1]) == draws(seeds[1])
    assert list(draws(5)[2:]) == torch.rand(2, generator=torch.Generator().manual_seed(5)).tolist()
    uniform = torch.rand(100_000, generator=samebits.make_generator(seeds[1]))
    assert (uniform.histc(10, 0, 1) - 10_000).abs().max() < 400


def test_misuse_is_named():
    class Stream(IterableDataset):
        def __iter__(self):
            yield 0

    with pytest.raises(ValueError, match="no seed to use outside the mode"):
        samebits.make_generator()
    with pytest.raises(TypeError, match="Stream has none"):
        samebits.SeededDataset(Stream(), 0)
    with pytest.raises(TypeError, match="can't seed by the index"):
        samebits.SeededDataset(Noise(), 0)[object()]
    with pytest.raises(ValueError, match="epoch must be from 0"):
        samebits.SeededDataset(Noise(), 0).set_epoch(-1)


class FirstWord(Noise):
    def __getitem__(self, index):
        return int(np.random.get_state()[1][0])


def test_the_first_word_of_numpys_state_follows_a_long_seed_and_changes_no_draw():
    assert len(set(map(samebits.SeededDataset(FirstWord(), 1).__getitem__, range(6)))) == 6
    words = set()
    for high in range(1, 5):
        with samebits.reproducible(high << 32 | 7, deterministic=False):
            words.add(FirstWord()[0])
            assert np.random.bytes(8000) == np.random.RandomState([7, high, 0]).bytes(8000)
    assert len(words) == 4


def test_a_dataset_that_the_first_release_pickled():
    with open(Path(__file__).with_name("samples") / "seeded_datasets_v1.pickle", "rb") as file:
        unset, at_three, drawn = pickle.load(file)
    assert (unset.epoch, at_three.epoch) == (0, 3)
    assert [load(unset), load(at_three)] == drawn and load(at_three, **forked(1)) == drawn[1]
    assert not set(load(unset)) & set(drawn[0]) and unset.epoch == 1
