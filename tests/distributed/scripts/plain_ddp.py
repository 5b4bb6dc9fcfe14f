"""DDP training that knows nothing of samebits. It prints the weights' hash for two bucket sizes."""

import hashlib

import torch
import torch.distributed as dist
from torch import nn


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(13, 67), nn.Tanh(), nn.Linear(67, 67), nn.Tanh(), nn.Linear(67, 3))


def batch(step, rank):
    return torch.randn(5, 13, generator=torch.Generator().manual_seed(100 * step + rank))


def train(group, prepare=None, device="cpu", turn=0, rewrap=None, **options):
    model = network().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(4):
        if step in (0, rewrap):
            wrapped = None
            wrapped = nn.parallel.DistributedDataParallel(model, process_group=group, **options)
            if prepare is not None:
                prepare(wrapped)
        optimizer.zero_grad(set_to_none=False)
        wrapped(batch(step, (group.rank() + turn) % group.size()).to(device)).square().mean().backward()
        optimizer.step()
    return hashlib.sha256(nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()).hexdigest()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    hashes = [train(dist.group.WORLD, bucket_cap_mb=size) for size in (25, 0.001)]
    if dist.get_rank() == 0:
        print(*hashes)
    dist.destroy_process_group()
