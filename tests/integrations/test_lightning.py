import os
import random
import signal
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

import samebits
from samebits.errors import FormatError, SettingError
from samebits.formats import report
from samebits.mode import stack
from tests.integrations.data import Noisy, OwnGenerator, Reshuffling, Stream, mix, our_warnings

pytest.importorskip("torchdata")
pytest.importorskip("lightning")

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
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
    def on_train_start(self):
        next(iter(self.trainer.train_dataloader))


class Plateau(Model):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return [optimizer], [{"scheduler": scheduler, "monitor": "loss"}]


class Noise(Model):
    def __init__(self):
        super().__init__()
        self.noise = random.Random(0)

    def loss(self, batch):
        return super().loss(batch) * self.noise.random()


class Warming(Model):
    scale = 1

    def on_train_epoch_start(self):
        self.scale = 2 + self.current_epoch

    def loss(self, batch):
        return super().loss(batch) * self.scale


class Drawing(Model):
    def on_train_batch_end(self, *_):
        torch.rand(())


class Manual(Model):
    automatic_optimization = False

    def training_step(self, batch, number):
        self.manual_backward(self.loss(batch))
        if number % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


PERSISTENT = {"num_workers": 1, "persistent_workers": True}
SETUPS = {
    "stateful": {},
    "the other package": {"package": "pytorch_lightning", "validation": validation()},
    "validation within epochs": {"validation": validation(), "val_check_interval": 2},
    "validation across epochs": {"validation": validation(), "val_check_interval": 3, "check_val_every_n_epoch": None},
    "max_steps": {"validation": validation(), "max_steps": 8, "max_epochs": -1},
    "limited": {"limit_train_batches": 3},
    "one cycle": {"model": Scheduled},
    "as under DDP": {"make": sampled(lambda: DistributedSamplerWrapper(RandomSampler(Noisy()), 1, 0))},
    "subset": {"make": sampled(lambda: SubsetRandomSampler(range(16)))},
    "a generator": {"make": lambda: stateful(generator=torch.Generator().manual_seed(3))},
    "weighted": {"make": sampled(lambda: WeightedRandomSampler(range(1, 17), 16))},
    "sampler with epochs": {"make": sampled(lambda: DistributedSampler(Noisy(), 1, 0))},
    "sampler with state": {"make": sampled(lambda: StatefulDistributedSampler(Noisy(), 1, 0))},
    "seeded dataset": {"make": lambda: stateful(samebits.SeededDataset(Noisy()))},
    "split seeded dataset": {"make": lambda: stateful(Subset(samebits.SeededDataset(Noisy()), range(8)))},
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


@pytest.mark.thorough
@pytest.mark.parametrize("name", SETUPS)
def test_a_run_resumes_from_every_point(name):
    setup = SETUPS[name]
    whole, saved = unbroken(**setup)
    for path, events in saved.items():
        resumed, said = resume(path, **setup)
        assert (path.name, weights(resumed), said) == (path.name, weights(whole), [])
        assert trained(resumed.events) == trained(whole.events[events:])


@pytest.mark.parametrize("options", [{}, PERSISTENT], ids=["alone", "persistent workers"])
def test_any_dataloader_resumes_from_the_default_checkpoint(options):
    def both(**setup):
        saver = pl.callbacks.ModelCheckpoint("saved", "{epoch}", save_top_k=-1, enable_version_counter=False)
        setup |= {"make": lambda: plain(**options), "validation": validation()}
        return weights(fit(callbacks=[saver], **setup)), resume("saved/epoch=0.ckpt", **setup)

    whole, (resumed, said) = both()
    assert (weights(resumed), said) == (whole, [])
    whole, (resumed, _) = both(ours=False)
    assert weights(resumed) != whole


def test_a_resumed_run_can_be_resumed_and_compared():
    def recorded(folder):
        return {"ours": {"run_dir": folder, "digests": True}, "validation": validation()}

    whole, _ = unbroken(**recorded("whole"))
    for name, step in (("01-batch", 2), ("03-batch", 4), ("05-epoch", 4)):
        _, saved = unbroken(name, resume=f"saved/{name}.ckpt", **recorded(name))
        found = samebits.diff("whole", f"{name}/from-step-{step}")
        assert (found.verdict, found.compared.steps) == ("identical", 8 - step)
        again, said = resume(next(iter(saved)), validation=validation())
        assert (weights(again), said) == (weights(whole), [])


def test_a_checkpoint_saved_after_fit_goes_on():
    module = fit(max_epochs=1)
    torch.rand(())
    module.trainer.save_checkpoint("after.ckpt")
    resumed, said = resume("after.ckpt")
    assert (weights(resumed), said) == (weights(fit()), [])


@pytest.mark.parametrize("clean", [True, False], ids=["SIGTERM", "an error"])
def test_a_checkpoint_saved_on_an_exception(clean):
    class Stop(pl.Callback):
        def on_after_backward(self, trainer, module):
            if trainer.global_step == 5:
                signal.raise_signal(signal.SIGTERM) if clean else 1 / 0

    before = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        with pytest.raises(SystemExit if clean else ZeroDivisionError):
            fit(callbacks=[Stop(), pl.callbacks.OnExceptionCheckpoint(".")], ours={"digests": True})
    finally:
        signal.signal(signal.SIGTERM, before)
    resumed, said = resume("on_exception.ckpt")
    assert (weights(resumed) == weights(fit())) == clean
    assert ["in the middle of a step" in message for message in said] == ([] if clean else [True])


def test_a_checkpoint_saved_while_a_batch_loads_is_pointed_out():
    """As SLURM's signal may cause."""
    trainers = []

    class Watch(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainers[:] = [trainer] * (trainer.global_step == 2)

    def collate(samples):
        for trainer in trainers:
            trainer.save_checkpoint("signal.ckpt")
        return mix(samples)

    fit(lambda: stateful(collate_fn=collate), callbacks=[Watch()])
    assert "in the middle of a step" in resume("signal.ckpt")[1][0]


INEXACT = {
    "the loader starts over": ("01-batch", {"make": plain}),
    "Stream returns to its place": ("01-batch", {"make": lambda: stateful(Stream(), shuffle=False)}),
    "Reshuffling gives the same order": ("09-epoch", {"make": sampled(Reshuffling), "max_epochs": 3}),
    "dataset.generator holds a generator": ("04-epoch", {"make": lambda: stateful(OwnGenerator())}),
    "model.noise is a generator": ("04-epoch", {"model": Noise}),
    "Warming.on_train_epoch_start": ("01-batch", {"model": Warming}),
    "Drawing.on_train_batch_end": ("01-batch", {"model": Drawing}),
    "If a hook takes batches": ("01-batch", {"model": Peeking, "make": sampled(lambda: RandomSampler(Noisy()))}),
    "being accumulated": ("00-batch", {"accumulate_grad_batches": 2}),
    "end each with zero_grad": ("00-batch", {"model": Manual}),
    "ReduceLROnPlateau": ("11-epoch", {"model": Plateau, "validation": validation(), "max_epochs": 3}),
    "shorter loader": ("02-batch", {"make": lambda: [stateful(Noisy(24)), sampled(lambda: RandomSampler(range(8)))()]}),
}


@pytest.mark.parametrize("words", INEXACT)
def test_a_resume_that_may_differ_says_why(words):
    name, setup = INEXACT[words]
    whole, _ = unbroken(**setup)
    resumed, said = resume(f"saved/{name}.ckpt", ours={"run_dir": "again"}, **setup)
    assert any(words in message for message in said)
    assert report.read(next(Path("again").iterdir()))["warnings"] == sorted(said)
    assert weights(resumed) != weights(whole)


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ({"ours": False}, {}, "without samebits' callback"),
        ({}, {"seed": 1}, "the seed is 7, and now it is 1"),
        ({}, {"make": lambda: stateful(batch_size=2)}, "each loader is [4], and now it is [2]"),
        ({}, {"accumulate_grad_batches": 2}, "accumulate_grad_batches is 1, and now it is 2"),
    ],
)
def test_a_change_since_the_checkpoint_is_named(before, after, words):
    unbroken(**before)
    assert any(words in message for message in resume("saved/01-batch.ckpt", **after)[1])


def test_a_callback_that_saves_before_the_modules_hook_is_pointed_out():
    class Early(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.save_checkpoint(f"{trainer.current_epoch}.ckpt")

    class Late(Model):
        def configure_callbacks(self):
            return Early()

    whole = fit(model=Late)
    resumed, said = resume("0.ckpt")
    assert weights(resumed) != weights(whole) and "Late.on_train_epoch_end" in said[0]


def test_another_release_of_lightning_is_named(monkeypatch):
    unbroken()
    monkeypatch.setattr("lightning.__version__", "2.60.0")
    assert "this is 2.60.0" in resume("saved/01-batch.ckpt")[1][0]


def test_a_warnings_filter_stops_an_inexact_resume():
    unbroken(make=plain)
    with warnings.catch_warnings(), pytest.raises(samebits.SamebitsWarning, match="starts over"):
        warnings.filterwarnings("error", "This run may not continue")
        fit(plain, resume="saved/01-batch.ckpt", ours={"digests": True})
    with samebits.record("no recording is left open"):
        pass


def test_a_damaged_state_is_refused():
    unbroken()
    checkpoint = torch.load("saved/01-batch.ckpt", weights_only=True)
    del checkpoint["samebits"]["ranks"][0]["rng"]
    torch.save(checkpoint, "damaged.ckpt")
    with pytest.raises(FormatError, match="rng is missing"):
        fit(resume="damaged.ckpt")


def test_the_order_follows_the_seed_and_the_epoch_and_not_the_workers():
    orders = [[event[-1] for event in trained(fit(seed=seed).events)] for seed in (1, 2)]
    epochs = [sum(order[at : at + 4], []) for order in orders for at in (0, 4)]  # noqa: RUF017
    assert len(set(map(tuple, epochs))) == 4 and all(sorted(epoch) == [*range(16)] for epoch in epochs)
    assert weights(fit(lambda: plain(num_workers=2))) == weights(fit(plain))


def test_the_loader_is_given_back_as_it_was():
    generator = torch.Generator()
    loader = plain(generator=generator)
    fit(lambda: loader)
    assert loader.collate_fn is mix and loader.generator is loader.sampler.generator is generator
    assert "PL_GLOBAL_SEED" not in os.environ


def test_it_takes_the_seed_of_seed_everything_and_needs_one(monkeypatch):
    with monkeypatch.context() as outside_the_mode:
        outside_the_mode.setattr(stack, "_scopes", [])
        with pytest.raises(SettingError, match=r"set_seed\(42\) or seed_everything"):
            Ours()
        outside_the_mode.setenv("PL_GLOBAL_SEED", "5")
        before = torch.get_rng_state()
        Ours()
        assert samebits.is_enabled() and stack.settings().seed == 5 and torch.equal(torch.get_rng_state(), before)


def test_the_trainers_flags_dont_undo_the_mode():
    class Checking(Model):
        def on_train_start(self):
            assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark

    fit(model=Checking, deterministic=False, benchmark=True, default_root_dir="root")
    assert report.read("root/samebits")["seed"] == 7
