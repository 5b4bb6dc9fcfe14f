"""Unmodified models train to the same weights in separate processes. benchmarks/models.py has the timings."""

import csv
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "models.py"
# The package that each model needs, and kernels of ours that it must reach.
MODELS = {
    "deeplabv3": ("torchvision", {"interpolate_backward", "nll_loss2d"}),
    "mask_rcnn": ("torchvision", {"roi_align_backward"}),
    "rt_detr": ("transformers", {"grid_sample_backward"}),
    "unet3d": ("torch", {"interpolate_backward", "max_pool3d_backward", "pad_backward"}),
    "ctc_speech": ("torch", {"ctc_loss_backward"}),
    "llama": ("transformers", {"fused_cross_entropy"}),
    "qwen3_moe": ("transformers", {"fused_cross_entropy", "grouped_mm", "unpermute_tokens"}),
    "qwen3_next": ("transformers", {"gated_delta_rule", "causal_conv1d", "grouped_mm"}),
    "mamba2": ("transformers", {"mamba2_scan", "causal_conv1d"}),
}


@pytest.mark.gpu
def test_models_train_to_the_same_weights(tmp_path):
    """Small, and all in one test, since starting the processes takes longer than training."""
    path, chosen = tmp_path / "models.csv", [model for model, (package, _) in MODELS.items() if find_spec(package)]
    command = [sys.executable, SCRIPT, *chosen, "--csv", path, "--device", "cuda", "--small"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert [(row["model"], row["verdict"]) for row in rows] == [(model, "same") for model in chosen]
    for row in rows:
        assert MODELS[row["model"]][1] <= set(row["kernels"].split()), row
    assert any(row["default_varied"] == "yes" for row in rows), "the control did not vary, so this shows nothing"
