import json
import random
from pathlib import Path

import pytest
import torch
from torch.utils.data import WeightedRandomSampler

import samebits
from samebits.errors import FormatError
from samebits.formats import report
from samebits.mode import stack
from tests.integrations.data import Noisy, OwnGenerator, Reshuffling, Stream, our_warnings

pytest.importorskip("accelerate")
pytest.importorskip("transformers")

from transformers import Trainer, TrainerCallback
from transformers.trainer_pt_utils import LengthGroupedSampler

from samebits.integrations.transformers import ReproducibleCallback
from tests.integrations.hf_runs import Model, arguments, train


def sampling(make):
    return type("Sampling", (Trainer,), {"_get_train_sampler": lambda *_: make()})


class Drawing(TrainerCallback):
    def draw(self, *_, **__):
        torch.rand(()), random.random()

    on_epoch_begin = on_epoch_end = on_save = on_step_end = draw


class EndEpoch(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step == 2


EVERY_STEP = {"save_strategy": "steps", "save_steps": 1}
SETUPS = {
    "plain": {},
    "evaluation after each epoch": {"eval_strategy": "epoch", "callbacks": [Drawing()]},
    "saved after each epoch": {"eval_strategy": "epoch", "save_strategy": "epoch", "eval_on_start": True},
    "accumulation": {"gradient_accumulation_steps": 3, "num_train_epochs": 3},
    "callbacks restored": {"restore_callback_states_from_checkpoint": True},
    "torch's sampler": {"accelerator_config": {"use_seedable_sampler": False}},
    "weighted": {"trainer": sampling(lambda: WeightedRandomSampler(range(1, 17), 16))},
    "by length": {"trainer": sampling(lambda: LengthGroupedSampler(4, lengths=[1, 2] * 8))},
    "seeded dataset": {"dataset": lambda: samebits.SeededDataset(Noisy())},
    "persistent workers": {
        "dataset": lambda: Noisy(8),
        "dataloader_num_workers": 1,
        "dataloader_persistent_workers": True,
        "eval_strategy": "steps",
        "eval_steps": 1,
    },
}


def weights(model):
    return samebits.digest(model.state_dict())


def resume(path, **setup):
    with our_warnings() as said:
        model = train("again", resume=path, **setup)
    return model, said


@pytest.mark.parametrize("name", SETUPS)
def test_a_run_resumes_from_every_step(name):
    setup = EVERY_STEP | SETUPS[name]
    whole = train(**setup)
    paths = sorted(Path("out").glob("checkpoint-*"))[:-1]
    assert paths
    for path in paths:
        resumed, said = resume(path, **setup | {"save_strategy": "no"})
        assert (path.name, weights(resumed), said) == (path.name, weights(whole), [])
        assert resumed.batches == whole.batches[-len(resumed.batches) :]


def test_a_resumed_run_can_be_resumed():
    whole = train(**EVERY_STEP)
    resume("out/checkpoint-2", **EVERY_STEP)
    resumed, said = resume("again/checkpoint-6")
    assert (weights(resumed), said) == (weights(whole), [])


def test_diff_aligns_a_resumed_run_with_the_unbroken_one():
    setup = {"ours": {"digests": True}, "eval_strategy": "steps", "eval_steps": 2, **EVERY_STEP}
    train(**setup)
    for step in (2, 3, 4):
        resume(f"out/checkpoint-{step}", **setup)
        found = samebits.diff("out/_samebits", f"again/_samebits/from-step-{step}")
        assert (found.verdict, found.compared.steps) == ("identical", 8 - step)


def test_no_two_steps_or_seeds_draw_alike():
    batches = [batch for seed in (1, 2) for batch in train(seed=seed, dataset=lambda: Noisy(4)).batches]
    assert len({draw for _, _, draw in batches}) == len({str(sorted(x)) for _, x, _ in batches}) == 4


def test_saving_evaluating_and_workers_change_no_bit():
    others = EVERY_STEP | {"eval_strategy": "steps", "eval_steps": 6, "dataloader_num_workers": 2}
    assert weights(train(ours={"digests": True}, **others)) == weights(train())
    assert weights(train(ours=False, **others)) != weights(train(ours=False))


PLATEAU = {"lr_scheduler_kwargs": {"threshold": 0.9, "patience": 0}, "metric_for_best_model": "loss"}
INEXACT = {
    "ignore_data_skip": (2, {"ignore_data_skip": True}),
    "save_only_model": (2, {"save_only_model": True}),
    "Stream returns to its place": (6, {"dataset": Stream, "max_steps": 8}),
    "Reshuffling gives the same order": (6, {"trainer": sampling(Reshuffling)}),
    "dataset.generator holds a generator": (2, {"dataset": OwnGenerator}),
    "collate_fn holds a generator": (2, {"dataset": OwnGenerator, "dataloader_num_workers": 1}),
    "An epoch ended early": (3, {"callbacks": [EndEpoch()]}),
    "precedes its epoch's evaluation": (
        4,
        {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "epoch", "num_train_epochs": 3, **PLATEAU},
    ),
}


@pytest.mark.parametrize("words", INEXACT)
def test_a_resume_that_differs_says_why(words):
    step, setup = INEXACT[words]
    setup = setup | {"save_strategy": "steps", "save_steps": step}
    whole = train(**setup)
    resumed, said = resume(f"out/checkpoint-{step}", **setup)
    assert weights(resumed) != weights(whole)
    assert len(said) == 1 and words in said[0]
    assert report.read(f"again/_samebits/from-step-{step}")["warnings"] == said


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ({"ours": False}, {}, "without samebits' callback"),
        ({}, {"seed": 1}, "seed is 42, and now it is 1"),
        ({}, {"num_train_epochs": 3}, "steps to train is 8, and now it is 12"),
        ({}, {"per_device_train_batch_size": 2}, "batch size is 4, and now it is 2"),
    ],
)
def test_a_change_since_the_checkpoint_is_named(before, after, words):
    train(save_strategy="steps", save_steps=6, **before)
    assert any(words in message for message in resume("out/checkpoint-6", **after)[1])


@pytest.mark.parametrize(
    ("change", "words"),
    [({"format_version": 2}, "Upgrade samebits"), ({"ranks": [{}]}, "setup is missing"), ({"format": 1}, "lacks")],
)
def test_a_damaged_state_is_refused(change, words):
    train(save_strategy="steps", save_steps=6)
    file = Path("out/checkpoint-6/trainer_state.json")
    state = json.loads(file.read_text())
    state["stateful_callbacks"]["ReproducibleCallback"]["state"] |= change
    file.write_text(json.dumps(state))
    with pytest.raises(FormatError, match=words):
        resume(file.parent, ours={"digests": True})
    with samebits.record("no recording is left open"):
        pass


def test_it_turns_the_mode_on_with_the_trainers_seed():
    assert not samebits.is_enabled()
    Trainer(Model(), arguments("out", seed=5), train_dataset=Noisy(), callbacks=[ReproducibleCallback()])
    assert samebits.is_enabled() and stack.settings().seed == 5


def test_a_model_made_before_any_seed_is_pointed_out(monkeypatch):
    monkeypatch.setattr(stack, "settings", lambda: None)
    for seed, make, warned in ((2**63, Model, True), (2**63, dict, False), (42, Model, False)):
        torch.manual_seed(seed)
        make()
        with our_warnings() as said:
            ReproducibleCallback()
        assert any("before it had a seed" in message for message in said) == warned


def test_bad_options_are_named():
    with pytest.raises(TypeError, match="digests must be True or False, not 'no'"):
        ReproducibleCallback(digests="no")
    with pytest.raises(samebits.SamebitsError, match=r"s3://bucket.*local run_dir"):
        train(ours={"run_dir": "s3://bucket"})
