"""A small training to record in the test's own process."""

import inspect
from pathlib import Path

import torch
from torch import nn

import samebits


def line_of(mark, file=None):
    """The number of the first line that ends in the comment `# mark`, in the caller's file or another."""
    return lines_of(mark, file or inspect.stack()[1].filename)[0]


def lines_of(mark, file):
    return [at for at, line in enumerate(Path(file).read_text().splitlines(), 1) if line.endswith(f"# {mark}")]


class Training:
    def __init__(self, device="cpu", **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 1)).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), **options)
        self.data = torch.randn(40, 5, 4).to(device)

    def step(self, number, change=lambda x, number: x):
        loss = self.model(change(self.data[number], number)).square().mean()  # forward
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()  # optimizer
        return loss

    def save(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}  # checkpoint

    def load(self, checkpoint):
        self.model.load_state_dict(checkpoint["model"])
        self.optimizer.load_state_dict(checkpoint["optimizer"])


def recorded(path, change=lambda x, number: x, count=6, device="cpu", **options):
    with samebits.record(path, **options):
        training = Training(device)
        for number in range(count):
            training.step(number, change)
    return path


def shifted_at(step, by):
    return lambda x, number: x + torch.tensor(by * (number == step))  # shifted
