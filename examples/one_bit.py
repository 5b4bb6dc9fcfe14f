"""Trains a small network three times on the CPU. The third run starts with the last bit of one weight flipped."""

from collections.abc import Iterator

import torch
from torch import nn

import samebits

SHOWN = (0, 1, 10, 100, 200, 400, 800)


def training(flip: bool) -> Iterator[torch.Tensor]:
    """All the weights, at each step in SHOWN."""
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    if flip:
        model[-1].bias.detach().view(torch.int32)[0] ^= 1
    for step in range(max(SHOWN) + 1):
        if step in SHOWN:
            yield nn.utils.parameters_to_vector(model.parameters()).detach()
        x = torch.randn(64, 8)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), (x[:, :1] * x[:, 1:2]).sin()).backward()
        optimizer.step()


def run(flip: bool) -> list[torch.Tensor]:
    with samebits.reproducible(0, threads=1):
        return list(training(flip))


def compared(weights: torch.Tensor, first: torch.Tensor) -> str:
    distance = (weights - first).double().norm() / first.double().norm()
    return f"{int((weights != first).sum()):>10}{distance:>10.0e}"


if __name__ == "__main__":
    print("           the same start     one bit flipped")
    print(" step    differ  distance    differ  distance")
    for step, first, second, flipped in zip(SHOWN, run(False), run(False), run(True), strict=True):
        print(f"{step:>5}{compared(second, first)}{compared(flipped, first)}")
