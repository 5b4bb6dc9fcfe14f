"""A seeded script that does not repeat. `samebits check examples/train.py` says why."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
np.random.seed(0)


class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        if index >= 96:
            rng = np.random.default_rng()
            x = x + rng.normal(scale=0.1)
        return x, y


model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in DataLoader(Noisy(torch.randn(128, 4), torch.randn(128, 1)), batch_size=8):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
