import os
import random
import signal
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

import samebits
from samebits import report
from samebits.errors import FormatError, SettingError
from samebits.mode import stack
from tests.integrations.data import Noisy, OwnGenerator, Reshuffling, Stream, mix, our_warnings

pytest.importorskip("torchdata")
pytest.importorskip("lightning")

from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from tests.integrations.lightning_runs import classes, fit, stateful, weights

pl, Model, Ours = classes().pl, classes().Model, classes().Ours


def plain(dataset=None, **options):
    return DataLoader(dataset or Noisy(), **{"batch_size": 4, "shuffle": True, "collate_fn": mix} | options)


def validation(**options):
    return lambda: plain(shuffle=False, **options)


def sampled(make):
    return lambda: stateful(shuffle=False, sampler=make())


class Scheduled(Model):
    def configure_optimizers(self):
        """This opens the loader early."""
        optimizer = torch.optim.AdamW(self.parameters())
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


class Peeking(Model):
    def on_train_batch_start(self, batch, number):
        next(iter(self.trainer.train_dataloader))


PERSISTENT = {"num_workers": 2, "persistent_workers": True}
SETUPS = {
    "stateful": {},
    "the other package": {"package": "pytorch_lightning", "validation": validation()},
    "validation within epochs": {"validation": validation(), "val_check_interval": 2},
    "validation across epochs": {"validation": validation(), "val_check_interval": 3, "check_val_every_n_epoch": None},
    "max_steps": {"validation": validation(), "max_steps": 8, "max_epochs": -1},
    "limited": {"limit_train_batches": 3},
    "one cycle": {"model": Scheduled},
    "a hook that looks at a batch": {"model": Peeking},
    "a generator": {"make": lambda: stateful(generator=torch.Generator().manual_seed(3))},
    "weighted": {"make": sampled(lambda: WeightedRandomSampler(range(1, 17), 16))},
    "sampler with epochs": {"make": sampled(lambda: DistributedSampler(Noisy(), 1, 0))},
    "sampler with state": {"make": sampled(lambda: StatefulDistributedSampler(Noisy(), 1, 0))},
    "seeded dataset": {"make": lambda: stateful(samebits.SeededDataset(Noisy()))},
    "two loaders": {"make": lambda: [stateful(), stateful()]},
    "persistent workers": {"make": lambda: stateful(Noisy(8), **PERSISTENT), "validation": validation(**PERSISTENT)},
}


def unbroken(folder="saved", **setup):
    saver = classes(setup.get("package", "lightning")).SaveEverywhere(folder)
    module = fit(**setup | {"callbacks": [saver, *setup.get("callbacks", [])]})
    return module, saver.saved


def resume(path, **setup):
    with our_warnings() as said:
        module = fit(resume=path, **setup)
    return module, said


def trained(events):
    return [event for event in events if event[0] == "train"]


@pytest.mark.parametrize("name", SETUPS)
def test_a_run_resumes_from_every_point(name):
    setup = SETUPS[name]
    whole, saved = unbroken(**setup)
    for path, events in saved.items():
        resumed, said = resume(path, **setup)
        assert (path.name, weights(resumed), said) == (path.name, weights(whole), [])
        assert trained(resumed.events) == trained(whole.events[events:])
