"""A small job for transformers' Trainer with dropout, shuffling and augmentation."""

import random

import torch
from torch import nn
from transformers import PrinterCallback, Trainer, TrainingArguments

import samebits
from samebits.integrations.transformers import ReproducibleCallback
from tests.integrations.data import WIDTH, Noisy, mix


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.batches = []

    def forward(self, x, labels, index):
        if self.training:
            self.batches.append((index.tolist(), x.tolist(), float(torch.rand(()))))
        return {"loss": (self.net(x).squeeze(1) - labels).square().mean() * (1 + random.random())}


def arguments(folder, **options):
    quiet = {"report_to": "none", "disable_tqdm": True, "logging_strategy": "no", "use_cpu": True}
    return TrainingArguments(str(folder), **quiet | options)


def train(
    folder="out", *, ours=None, resume=None, dataset=Noisy, callbacks=(), trainer=Trainer, model=Model, **options
):
    """`ours` holds the callback's arguments, or is False for a run without it."""
    samebits.set_seed(7)
    options = {"num_train_epochs": 2, "per_device_train_batch_size": 4, "learning_rate": 0.01} | options
    callbacks = [*callbacks, *([] if ours is False else [ReproducibleCallback(**{"digests": False} | (ours or {}))])]
    args = arguments(folder, **{"save_strategy": "no", "per_device_eval_batch_size": 4} | options)
    made = trainer(model(), args, mix, dataset(), Noisy(4), callbacks=callbacks)
    made.remove_callback(PrinterCallback)
    made.train(resume and str(resume))
    return made.model
