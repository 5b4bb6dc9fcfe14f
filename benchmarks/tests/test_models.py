"""benchmarks/models.py and its parts, on the CPU."""

import csv
import sys
from pkgutil import resolve_name

import pytest
import torch

import samebits


@pytest.fixture
def part(script):
    with samebits.reproducible(deterministic=False):  # Leaving it ends what `set_seed` begins.
        yield script


def ends(digests="aabb", peak=100.0, starts="ssss"):
    keys = [(variant, timed) for variant in ("default", "samebits") for timed in (True, False)]
    common = {"kernels": ["nll_loss2d"], "device": "GPU", "torch": "2", "losses": [4.0, 2.0]}
    return {
        key: common | {"digest": digest, "start": start, "peak_mib": peak if key[0] == "samebits" else 100.0}
        for key, digest, start in zip(keys, digests, starts, strict=True)
    }


@pytest.mark.parametrize(
    ("found", "ms", "small", "verdict"),
    [
        (ends("abcc"), 10.5, False, "same, met"),
        (ends("abcc"), 10.6, False, "same, missed"),
        (ends("abcc", peak=111.0), 9, False, "same, missed"),
        (ends("aabc"), 9, False, "different"),
        (ends("abcc"), 50, True, "same"),
    ],
)
def test_verdict(found, ms, small, verdict, part):
    line = part("models").conclude(found, {"default": [10, 10, 99], "samebits": [ms]}, small)
    assert (line["verdict"], line["time_ratio"]) == (verdict, ms / 10)
    assert line["default_varied"] == ("no" if verdict == "different" else "yes")


@pytest.mark.parametrize(("last", "verdict"), [(2.03, "same, met"), (2.05, "same, strayed")])
def test_a_language_models_loss_must_follow_the_defaults(last, verdict, part):
    found = ends()
    found["samebits", True]["losses"] = [4.0, last]
    line = part("models").conclude(found, {"default": [10], "samebits": [10]}, False, must_follow=True)
    assert (line["verdict"], line["loss_gap"], line["default_loss_gap"]) == (verdict, pytest.approx(last / 2 - 1), 0)


def test_runs_that_began_apart_prove_nothing(part):
    with pytest.raises(samebits.SamebitsError, match="began with different weights"):
        part("models").conclude(ends(starts="ssst"), {}, False)


def test_weights_that_never_moved_or_are_not_finite_prove_nothing(part):
    training = part("models_training")
    training.begin("unet3d", "default", "cpu", True)
    with pytest.raises(samebits.SamebitsError, match="as they were"):
        training.finish()
    with torch.no_grad():
        training.run.network.head.bias.fill_(torch.nan)
    with pytest.raises(samebits.SamebitsError, match="not finite"):
        training.finish()


@pytest.mark.parametrize("model", ["unet3d", "ctc_speech"])
def test_a_digest_follows_the_training(model, part):
    training, digests = part("models_training"), []
    for steps in (2, 2, 3):
        training.begin(model, "samebits", "cpu", True)
        assert samebits.is_enabled()
        training.steps(steps)
        digests.append(training.finish()["digest"])
    assert digests[0] == digests[1] != digests[2]


def test_every_run_takes_all_its_steps_and_a_failure_costs_one_row(part, monkeypatch, tmp_path, capsys):
    models, taken = part("models"), []

    class Scripted:
        def call(self, function, *args):
            assert callable(resolve_name(function))
            if function.endswith(":begin"):
                if args[0] == "rt_detr":
                    raise samebits.SamebitsError("this needs transformers")
                self.steps = 0
            elif function.endswith(":steps"):
                self.steps += args[0]
                return [1.0] * args[0]
            elif function.endswith(":finish"):
                taken.append(self.steps)
                return ends()["default", True]

        def stop(self):
            pass

    monkeypatch.setattr(models, "Worker", Scripted)
    monkeypatch.setattr(
        sys, "argv", ["models.py", "rt_detr", "unet3d", "mamba2", "--csv", str(tmp_path / "models.csv")]
    )
    assert models.main() == 2
    assert taken == [20] * 4 + [50] * 4
    rows = csv.DictReader((tmp_path / "models.csv").read_text().splitlines())
    assert [(row["model"], row["verdict"]) for row in rows] == [
        ("rt_detr", "failed"),
        ("unet3d", "same, met"),
        ("mamba2", "same, met"),
    ]
    printed = capsys.readouterr().out
    assert "rt_detr: failed: this needs transformers" in printed
    assert printed.count("plain-torch fallbacks") == 1
    assert tuple(part("models_zoo").MODELS) == models.MODELS
