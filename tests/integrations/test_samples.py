"""Checkpoints from after step 2 that hold version 1 of the training state, and from which runs must go on."""

import json
import re
from pathlib import Path

import pytest
import torch

import samebits
from samebits.formats import report
from samebits.mode import inheritance, stack
from tests.integrations.data import our_warnings

pytest.importorskip("accelerate")
pytest.importorskip("lightning")
pytest.importorskip("torchdata")

from tests.integrations import hf_runs, lightning_runs

LIGHTNING = Path(__file__).parent / "samples/lightning_v1.ckpt"
TRANSFORMERS = Path(__file__).parent / "samples/transformers_v1"
OTHER_MACHINE = re.compile("In the checkpoint (torch|TF32|the GPU|the CPU instruction set) is|cuda")


def assert_went_on(resumed, whole, said):
    """Another machine or torch rounds otherwise. Other batches or draws would move the weights by far more."""
    assert [message for message in said if not OTHER_MACHINE.search(message)] == []
    # Batch norm cancels the bias before it, so Adam steps that by noise, and the running mean follows.
    kept = [name for name in whole.state_dict() if name not in ("net.0.bias", "net.1.running_mean")]
    torch.testing.assert_close(*([each.state_dict()[name] for name in kept] for each in (resumed, whole)))


def fields(state):
    (rank,) = state["ranks"]
    return (
        state["format"],
        state["format_version"],
        {name: type(value) for name, value in rank.items() if name != "datasets"},
    )


def test_lightning():
    saver = lightning_runs.classes().SaveEverywhere("saved")
    whole = lightning_runs.fit(callbacks=[saver])
    with our_warnings() as said:
        resumed = lightning_runs.fit(resume=LIGHTNING)
    assert_went_on(resumed, whole, said)
    assert resumed.events == whole.events[2:]
    stored, written = (torch.load(path, weights_only=True)["samebits"] for path in (LIGHTNING, "saved/01-batch.ckpt"))
    assert fields(written) == fields(stored)
    assert written["ranks"][0]["place"] == stored["ranks"][0]["place"]


def test_transformers():
    whole = hf_runs.train(save_strategy="steps", save_steps=2)
    with our_warnings() as said:
        resumed = hf_runs.train("again", resume=TRANSFORMERS)
    assert_went_on(resumed, whole, said)
    assert resumed.batches == whole.batches[2:]
    stored, written = (
        json.loads((folder / "trainer_state.json").read_text())["stateful_callbacks"]["ReproducibleCallback"]
        for folder in (TRANSFORMERS, Path("out/checkpoint-2"))
    )
    assert (written["args"], fields(written["state"])) == (stored["args"], fields(stored["state"]))


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_callback_takes_a_level_and_these_checkpoints_were_made_at_the_default(framework):
    train, checkpoint = (lightning_runs.fit, LIGHTNING) if framework == "lightning" else (hf_runs.train, TRANSFORMERS)
    with our_warnings() as said:
        train(ours={"across": "batches", "run_dir": "run"}, resume=checkpoint)
    assert any("the level (`across`) is 'runs', and now it is 'batches'" in message for message in said)
    written = report.read("run/from-step-2")
    assert written["across"] == "batches" and "mm" in written["kernels"]
    with pytest.raises(samebits.SamebitsError, match="across is 'devices'"):
        train(ours={"across": "devices"})


def test_a_spawned_rank_that_inherited_the_level_is_still_seeded(monkeypatch):
    samebits.set_seed(7, across="batches")
    callback, parents, expected = lightning_runs.classes("lightning").Ours(), stack.settings(), torch.rand(2)
    with monkeypatch.context() as patch:
        # As in a new process, which unpickles its process object first.
        patch.setattr(stack, "settings", lambda: None)
        inheritance._enter(parents)
    callback.setup(None, None, "test")
    assert stack.settings().across == "batches" and torch.equal(torch.rand(2), expected)
