"""Rank 1 alone makes an unseeded generator in step 2. To start quickly, it forks its ranks and has no optimizer."""

import sys
import tempfile

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing

from samebits import mark_step
from samebits.distributed import all_reduce


def work(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    torch.manual_seed(rank)
    weight = torch.ones(4, requires_grad=True)
    for step in range(4):
        x = torch.randn(8, 4)
        if (rank, step) == (1, 2):
            x += np.random.default_rng().random()
        (gradient,) = torch.autograd.grad((x @ weight).square().mean(), weight)
        all_reduce(gradient, dist.ReduceOp.AVG, async_op=True).wait()
        weight.data -= gradient / 10
        mark_step(weight)
    dist.destroy_process_group()


with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
    torch.multiprocessing.start_processes(work, (folder,), 2, start_method="fork")
