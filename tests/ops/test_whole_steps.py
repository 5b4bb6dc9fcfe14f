"""Across hardware, whole training steps have the same bits with a GPU's host code and kernels as with a CPU's."""

import os

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import samebits
from tests.harness import assert_same_bits, kernels_on_cpu, references_on_cpu


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    model = nn.Sequential(nn.Embedding(20, 16), layer, nn.RMSNorm(16), nn.Linear(16, 20), nn.Flatten(0, 1))
    tokens = torch.randint(20, (2, 9))
    return model, torch.optim.AdamW(model.parameters()), tokens, tokens.flatten().roll(-1)


def convolutional():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(8, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3, padding=1, groups=8)),
        *(nn.Conv2d(8, 12, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 5)),
    )
    return model, torch.optim.SGD(model.parameters(), 0.1, 0.9), torch.randn(2, 3, 8, 8), torch.randint(5, (2,))


def trained(make, half):
    torch.manual_seed(0)
    model, optimizer, x, target = make()
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            loss = F.cross_entropy(model(x), target)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return [*model.state_dict().values(), *(weight.grad for weight in model.parameters())]


@pytest.mark.thorough
@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="the GPU runs these kernels instead")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("half", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("make", [transformer, convolutional])
def test_the_interpreter_trains_to_the_weights_of_the_c_kernels(make, half):
    from tests.interpreter import fused_multiply_adds

    with samebits.reproducible(across="hardware"):
        expected = trained(make, half)
        with kernels_on_cpu(), fused_multiply_adds(), references_on_cpu():
            found = trained(make, half)
    for pair in zip(found, expected, strict=True):
        assert_same_bits(*pair)
