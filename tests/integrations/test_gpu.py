"""Both callbacks on a GPU, where dropout has a generator of its own and a scatter adds with atomics."""

from pathlib import Path

import pytest
import torch

import samebits
from tests.harness import counting
from tests.integrations.data import our_warnings

pytestmark = pytest.mark.gpu


class Colliding(torch.nn.Module):
    """Adds thousands of noisy copies of its input into one place."""

    def forward(self, x):
        terms = x.expand(4096, -1, -1) * torch.rand(4096, *x.shape, device=x.device)
        return x.new_zeros(1, *x.shape).index_add(0, x.new_zeros(4096, dtype=torch.long), terms)[0] / 2048


def colliding(model):
    class Model(model):
        def __init__(self):
            super().__init__()
            self.net.insert(1, Colliding())

    return Model


def lightning(folder, ours, resume=None):
    pytest.importorskip("torchdata")
    pytest.importorskip("lightning")
    from tests.integrations.lightning_runs import classes, fit

    saver = classes().pl.callbacks.ModelCheckpoint(folder, "checkpoint-{step}", every_n_train_steps=1, save_top_k=-1)
    options = {"model": colliding(classes().Model), "accelerator": "gpu", "devices": 1, "callbacks": [saver]}
    return fit(ours=ours and {"run_dir": f"{folder}/run", "digests": True}, resume=resume, **options)


def transformers(folder, ours, resume=None):
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers")
    from tests.integrations.hf_runs import Model, train

    options = {"model": colliding(Model), "use_cpu": False, "save_strategy": "steps", "save_steps": 1}
    return train(folder, ours=ours and {"run_dir": f"{folder}/run", "digests": True}, resume=resume, **options)


@pytest.mark.parametrize("job", [lightning, transformers])
def test_a_run_repeats_and_resumes_within_an_epoch(job, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Earlier tests have started CUDA.

    def weights(*args):
        return samebits.digest(job(*args).state_dict())

    def fifth(folder):
        return next(Path(folder).glob("checkpoint*5*"))

    with counting() as ran, our_warnings() as said:
        whole = weights("whole", True)
        assert weights("again", True) == weights("resumed", True, fifth("whole")) == whole
    assert ran["index_add"] and not said
    found = samebits.diff("whole/run", "resumed/run/from-step-5")
    assert (found.verdict, found.compared.steps) == ("identical", 3)
    assert weights("control", False) != weights("control resumed", False, fifth("control"))
