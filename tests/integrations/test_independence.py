"""Under the callbacks, data is as random as it is without them."""

import json
from pathlib import Path

import pytest
import torch
from torch.utils.data import RandomSampler, Subset

import samebits
from tests.integrations.data import Noisy, our_warnings

pytest.importorskip("accelerate")
pytest.importorskip("lightning")
pytest.importorskip("torchdata")

from transformers import Trainer

from tests.integrations import hf_runs, lightning_runs


def crops(seeded=False):
    """Many draws from one item, so that all batches have the same indices."""
    data = samebits.SeededDataset(Noisy(1)) if seeded else Noisy(1)
    return data, RandomSampler(data, replacement=True, num_samples=12)


def by_lightning(dataset, sampler, **options):
    seen = []

    class Model(lightning_runs.classes().Model):
        def on_before_batch_transfer(self, batch, number):
            seen.append(str(batch["x"].tolist()))
            return batch

    lightning_runs.fit(lambda: lightning_runs.stateful(dataset, sampler=sampler, shuffle=False), model=Model, **options)
    return seen


def by_transformers(dataset, sampler, **options):
    class Sampling(Trainer):
        def _get_train_sampler(self, *_):
            return sampler

    return [str(x) for _, x, _ in hf_runs.train(dataset=lambda: dataset, trainer=Sampling, **options).batches]


@pytest.mark.parametrize("seeded", [False, True])
def test_lightning_draws_anew_for_a_repeated_index_and_resumes(seeded):
    with samebits.reproducible(0):
        saver = lightning_runs.classes().SaveEverywhere("saved")
        whole = by_lightning(*(data := crops(seeded)), callbacks=[saver])
        assert len(set(whole)) == len(whole) == 6
        assert by_lightning(*data, resume="saved/04-batch.ckpt") == whole[4:]

        # A run whose checkpoint is from before places were told apart goes on as it began.
        checkpoint = torch.load("saved/04-batch.ckpt", weights_only=True)
        del checkpoint["samebits"]["ranks"][0]["setup"]["seeding batches by their place"]
        torch.save(checkpoint, "early.ckpt")
        with our_warnings() as said:
            first, second = by_lightning(*data, resume="early.ckpt")
        assert first == second and said == []


def test_transformers_draws_anew_for_a_repeated_index_and_resumes():
    whole = by_transformers(*crops(), save_strategy="steps", save_steps=4)
    assert len(set(whole)) == len(whole) == 6
    assert by_transformers(*crops(), folder="again", resume="out/checkpoint-4") == whole[4:]


@pytest.mark.parametrize("train", [by_lightning, by_transformers])
def test_a_wrapped_seeded_dataset_follows_the_epoch_and_counts_on(train):
    class Unmixed(Noisy):
        def __getitem__(self, index):
            drawn.append(torch.rand(()).item())
            return super().__getitem__(index)

    drawn, data = [], samebits.SeededDataset(Unmixed(4), 1)
    train(Subset(data, range(4)), range(4))
    next(iter(torch.utils.data.DataLoader(data, batch_size=4)))
    assert len(set(drawn)) == len(drawn) == 12 and data.epoch == 2


def test_transformers_saves_the_epoch_of_the_evaluation_data():
    class Evaluating(Trainer):
        def get_eval_dataloader(self, *_):
            return super().get_eval_dataloader(self.seeded)

    def losses(folder, resume=None):
        Evaluating.seeded = samebits.SeededDataset(Noisy(4), 1)
        hf_runs.train(folder, resume=resume, trainer=Evaluating, eval_strategy="epoch", save_strategy="epoch")
        history = json.loads(Path(folder, "checkpoint-8/trainer_state.json").read_text())["log_history"]
        return [entry["eval_loss"] for entry in history]

    assert losses("out") == losses("again", "out/checkpoint-4")
