import runpy
from pathlib import Path

import pytest

from samebits.runtime import usage

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpo.py"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_kl_from_sampler_to_trainer_is_exactly_0_at_each_step_while_the_model_learns(device, capsys):
    pytest.importorskip("transformers")

    def run(across, steps):
        runpy.run_path(str(EXAMPLE))["main"](["--across", across, "--steps", str(steps), "--device", device])
        return [[float(word) for word in line.split()[1:4]] for line in capsys.readouterr().out.splitlines()[1:]]

    assert all(kl > 0 and differ for _, kl, differ in run("runs", 2))
    before = usage.ran()
    rewards, *gaps = zip(*run("batches", 12), strict=True)
    assert gaps == [(0,) * 12] * 2
    assert sum(rewards[-3:]) > 1.5 * sum(rewards[:3])
    assert {"mm", "attention", "log_softmax"} <= set(usage.ran() - before)
