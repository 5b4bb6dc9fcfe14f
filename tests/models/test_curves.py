"""Across hardware, the loss follows default PyTorch's over 300 steps on real data. `pytest -s` prints the figures.

The images are Alpaydin and Kaynak's UCI digits, from scikit-learn. The text is Python's language reference, as bytes.
"""

from contextlib import nullcontext
from pydoc_data.topics import topics

import pytest
import torch
from torch import nn

from tests.models.trainings import CLASSES, Training, level, recipe_of

pytestmark = pytest.mark.thorough

STEPS, WINDOW = 300, 50


def digits():
    pixels, labels = map(torch.from_numpy, pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True))
    images = pixels.float().view(-1, 1, 8, 8) / 16
    return [{"images": image, "labels": label} for image, label in zip(images[:1600], labels, strict=False)]


def text():
    raw = "".join(topics.values()).encode()[: STEPS * 8 * 40]
    return [{"input_ids": row, "labels": row} for row in torch.tensor(list(raw)).view(-1, 40)]


def small_resnet():
    block = pytest.importorskip("torchvision").models.resnet.BasicBlock
    stem = nn.Conv2d(1, 24, 3, padding=1), nn.BatchNorm2d(24), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*stem, block(24, 24), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, CLASSES))


SETUPS = {
    "resnet18": {"model": small_resnet, "data": digits, "rows": 32, "epochs": 6},
    "gpt2": {"data": text, "rows": 8, "epochs": 1},
    "llama": {"data": text, "rows": 8, "epochs": 1},
    "lstm": {"data": text, "rows": 8, "epochs": 1},
}


def curve(name, device, context, own_draws):
    """The mean loss of each window. Without `own_draws`, the weights and batches are given, and dropout is off."""
    setup = SETUPS[name.partition("-")[0]]
    pytest.importorskip(recipe_of(name).package or "torch")
    with context() if own_draws else nullcontext():
        training = Training(name, device, **setup)
        training.loader = list(training.loader)
    for module in () if own_draws else training.model.modules():
        for attribute in ("p", "dropout", "attention_dropout"):
            if isinstance(getattr(module, attribute, None), float):
                setattr(module, attribute, 0.0)
    with context():
        losses = torch.tensor(training.run(setup["epochs"]).losses)
    return losses.view(STEPS // WINDOW, WINDOW).mean(1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "own_draws", "tolerance"),
    [
        ("resnet18-float32", False, 0.01),
        ("resnet18-bfloat16", False, 0.02),
        ("llama-float32", False, 0.01),
        ("llama-bfloat16", False, 0.02),
        ("lstm-float32", False, 0.01),
        # Other weights, batches and dropout, as with another seed.
        ("gpt2-float32", True, 0.05),
    ],
)
def test_the_loss_follows_the_defaults(name, own_draws, tolerance, device):
    stock, ours = (curve(name, device, context, own_draws) for context in (nullcontext, level))
    gap = float((ours / stock - 1).abs().max())
    print(f"{name}: the loss fell from {stock[0]:.3f} to {stock[-1]:.3f}; ours is within {gap:.1e} of it")
    assert ours[-1] < 0.85 * ours[0] and gap < tolerance
