"""Data-parallel training, where rank 1 alone makes an unseeded generator in step 2.

Without torchrun it forks its second rank. DDP or an optimizer would import the compiler, and double its time.
"""

import os
import sys
import tempfile

import numpy as np
import torch
import torch.distributed as group
from torch import nn

import samebits

child = None
if "RANK" in os.environ:
    group.init_process_group("gloo")
else:
    store = f"file://{tempfile.mkdtemp()}/store"
    child = os.fork()
    group.init_process_group("gloo", init_method=store, rank=0 if child else 1, world_size=2)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
torch.manual_seed(group.get_rank())
for step in range(4):
    x = torch.randn(8, 4)
    if (group.get_rank(), step) == (1, 2) and "fixed" not in sys.argv:
        x += np.random.default_rng().random()  # ranks
    model.zero_grad()
    model(x).square().mean().backward()
    with torch.no_grad():
        for weight in model.parameters():
            group.all_reduce(weight.grad)
            weight -= 0.1 * weight.grad
    samebits.mark_step(model)
group.destroy_process_group()
if child:
    os.waitpid(child, 0)
