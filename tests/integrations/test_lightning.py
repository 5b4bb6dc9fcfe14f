import random

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler, default_collate

import samebits
from tests.integrations.data import Noisy, Reshuffling, SavingStream, Stream, mix, our_warnings, sample

pytest.importorskip("torchdata")
pytest.importorskip("lightning")

from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from tests.integrations.lightning_runs import classes, fit, stateful, weights


def plain(dataset=None, **options):
    return DataLoader(dataset or Noisy(), **{"batch_size": 4, "shuffle": True, "collate_fn": mix} | options)


def validation(**options):
    return lambda: plain(shuffle=False, **options)


def own_generator():
    return torch.Generator().manual_seed(3)


def stream(make, dataset, **options):
    return lambda: make(dataset(), shuffle=False, **options)


PERSISTENT = {"num_workers": 2, "persistent_workers": True}
SETUPS = {
    "stateful": {},
    "the other package": {"package": "pytorch_lightning", "validation": validation()},
    "plain": {"make": plain, "validation": validation()},
    "validation within epochs": {"validation": validation(), "val_check_interval": 2},
    "validation across epochs": {"validation": validation(), "val_check_interval": 3, "check_val_every_n_epoch": None},
    "max_steps": {"validation": validation(), "max_steps": 8, "max_epochs": -1},
    "accumulation": {"accumulate_grad_batches": 3, "validation": validation(), "val_check_interval": 2},
    "limited": {"limit_train_batches": 3},
    "a generator": {"make": lambda: stateful(generator=own_generator())},
    "a generator, plain": {"make": lambda: plain(generator=own_generator())},
    "weighted": {"make": lambda: stateful(shuffle=False, sampler=WeightedRandomSampler(range(1, 17), 16))},
    "sampler with epochs": {"make": lambda: stateful(shuffle=False, sampler=DistributedSampler(Noisy(), 1, 0))},
    "sampler with state": {"make": lambda: stateful(shuffle=False, sampler=StatefulDistributedSampler(Noisy(), 1, 0))},
    "seeded dataset": {"make": lambda: stateful(samebits.SeededDataset(Noisy()))},
    "two loaders": {"make": lambda: [stateful(), plain(Noisy(6))]},
    "stream": {"make": stream(stateful, Stream)},
    "stream, no draws": {"make": stream(stateful, lambda: Stream(make=sample), collate_fn=default_collate)},
    "stream with state": {
        "make": stream(stateful, lambda: SavingStream(make=sample), collate_fn=default_collate),
        "validation": validation(),
    },
    "stream across epochs": {
        "make": stream(stateful, lambda: SavingStream(64, sample), collate_fn=default_collate),
        "limit_train_batches": 3,
    },
    "workers": {"make": lambda: stateful(num_workers=2)},
    "workers, plain": {"make": lambda: plain(num_workers=2)},
    "workers, persistent": {"make": lambda: stateful(**PERSISTENT), "validation": validation(**PERSISTENT)},
    "workers, persistent, plain": {"make": lambda: plain(generator=own_generator(), **PERSISTENT)},
    "workers, stream": {"make": stream(plain, Stream, num_workers=2)},
    "workers, stream with state": {
        "make": stream(stateful, lambda: SavingStream(make=sample), collate_fn=default_collate, num_workers=2)
    },
}


def unbroken(folder="saved", **setup):
    saver = classes(setup.get("package", "lightning"))[2](folder)
    module = fit(**setup | {"callbacks": [saver, *setup.get("callbacks", [])]})
    return module, saver.saved


@pytest.mark.parametrize("name", SETUPS)
def test_a_run_resumes_from_every_point(name):
    setup = SETUPS[name] | {"max_epochs": 3}
    whole, saved = unbroken(**setup)
    for path, events in saved.items():
        with our_warnings() as said:
            resumed, again = unbroken("again", resume=path, **setup)
        if resumed.events or "max_steps" not in setup:
            assert (path.name, resumed.events, said) == (path.name, whole.events[events:], [])
        assert weights(resumed) == weights(whole)
        for p2 in list(again)[:2]:
            with our_warnings() as said:
                assert (path.name, p2.name, weights(fit(resume=p2, **setup))) == (path.name, p2.name, weights(whole))
            assert not said
