"""A small Lightning job with dropout, shuffling and augmentation."""

import importlib
import random
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import samebits
from tests.integrations.data import WIDTH, Noisy, mix


@cache
def classes(package="lightning"):
    pl = importlib.import_module({"lightning": "lightning.pytorch"}.get(package, package))

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
            self.events = []

        def on_train_start(self):
            torch.rand(())

        def on_after_batch_transfer(self, batch, number):
            batches = batch if isinstance(batch, list) else [batch]
            joined = {name: torch.cat([each[name] for each in batches]) for name in batches[0]}
            return joined | {"x": joined["x"] + torch.rand(()) / 10}

        def loss(self, batch):
            return (self.net(batch["x"]).squeeze(1) - batch["labels"]).square().mean() * (1 + random.random())

        def training_step(self, batch, number):
            logged = self.trainer.fit_loop.epoch_loop._batches_that_stepped
            self.events.append(("train", self.current_epoch, number, logged, batch["index"].tolist()))
            return self.loss(batch)

        def validation_step(self, batch, number):
            loss = self.loss(batch)
            self.log("loss", loss, batch_size=1)
            if not self.trainer.sanity_checking:
                self.events.append(("validate", self.global_step, float(loss)))

        def on_train_epoch_end(self):
            self.events.append(("end", self.current_epoch, float(torch.rand(()))))

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    class SaveEverywhere(pl.callbacks.Checkpoint):
        """Saves at each point at which ModelCheckpoint can, and notes how many events came before."""

        def __init__(self, folder):
            self.folder, self.saved = Path(folder), {}

        def save(self, trainer, module, point):
            if not trainer.sanity_checking:
                path = self.folder / f"{len(self.saved):02}-{point}.ckpt"
                trainer.save_checkpoint(path)
                self.saved[path] = len(module.events)

        def on_train_batch_end(self, trainer, module, *_):
            self.save(trainer, module, "batch")

        def on_validation_end(self, trainer, module):
            self.save(trainer, module, "validation")

        def on_train_epoch_end(self, trainer, module):
            self.save(trainer, module, "epoch")

    ours = importlib.import_module(f"samebits.integrations.{package}").ReproducibleCallback
    return SimpleNamespace(pl=pl, Model=Model, SaveEverywhere=SaveEverywhere, Ours=ours)


def stateful(dataset=None, **options):
    return StatefulDataLoader(dataset or Noisy(), **{"batch_size": 4, "shuffle": True, "collate_fn": mix} | options)


def fit(make=stateful, *, package="lightning", ours=None, resume=None, validation=None, model=None, seed=7, **options):
    """`ours` holds the callback's arguments, or is False for a run without it."""
    pl, Model, Ours = classes(package).pl, classes(package).Model, classes(package).Ours
    samebits.set_seed(seed)
    module = (model or Model)()
    callbacks = [*options.pop("callbacks", [])]
    if ours is not False:
        callbacks.append(Ours(**{"digests": False} | (ours or {})))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks)
    options = {"max_epochs": 2, "accelerator": "cpu", "enable_checkpointing": saves} | quiet | options
    trainer = pl.Trainer(callbacks=callbacks, limit_val_batches=2 if validation else 0, **options)
    trainer.fit(module, make(), validation and validation(), ckpt_path=resume)
    return module


def weights(module):
    return samebits.digest(module.state_dict())
