"""Data-parallel training, where rank 1 alone makes an unseeded generator in step 2."""

import numpy as np
import torch
import torch.distributed as group
from torch import nn

group.init_process_group("gloo")
torch.manual_seed(group.get_rank())
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(4):
    x = torch.randn(8, 4)
    if (group.get_rank(), step) == (1, 2):
        x += np.random.default_rng().random()  # ranks
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
group.destroy_process_group()
