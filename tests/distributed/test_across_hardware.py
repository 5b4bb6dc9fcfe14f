"""Across hardware, gradients are summed exactly across ranks, or refused."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import samebits
from samebits.distributed import GradientAccumulator, clip_grad_norm_, register
from samebits.distributed.layout import part, rank_and_size
from samebits.errors import UnsupportedError
from tests.distributed.pool import Pool
from tests.harness import DEVICES, counting


@pytest.fixture(scope="module")
def pool():
    """Of their own, since the level's overrides stay."""
    with Pool(3) as ranks:
        yield ranks


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(13, 30), nn.ReLU(), nn.Dropout(0.2), nn.Linear(30, 3))


def _accumulated(group, device="cpu"):
    rank, ranks = rank_and_size(group)
    with samebits.reproducible(3, across="hardware"), counting() as ran:
        model = network().to(device)
        optimizer, accumulator = torch.optim.AdamW(model.parameters()), GradientAccumulator(model, 7, group=group)

        def loss_of(index):
            with torch.autocast(device, torch.bfloat16):
                return model(torch.randn(5, 13, device=device) + index).square().mean()

        for step in range(3):
            loss = accumulator.backward(loss_of, iter(part(7, ranks, rank)), step=step)
            clip_grad_norm_(model, 0.5)
            optimizer.step()
        after = torch.rand(2, device=device)
    assert ran["accumulate/tree"] == ran["adam/one_pass"] == 3
    return samebits.digest([x.detach().cpu() for x in (loss, after, *model.parameters())])


@pytest.mark.thorough
@pytest.mark.parametrize("device", DEVICES)
def test_one_process_equals_three_cpu_ranks(pool, device):
    # First, so that the ranks find their kernels built.
    alone = _accumulated(None, device)
    assert pool.run(_accumulated, size=3) == [alone] * 3


def _parallel(group, sharded, registered=True):
    with samebits.reproducible(across="hardware"), counting() as ran:
        model = network().eval()
        if sharded:
            fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
        else:
            model = nn.parallel.DistributedDataParallel(model, process_group=group)
        if registered:
            register(model)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=sharded)
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(3, 5, 13)[group.rank()]).square().mean().backward()
            optimizer.step()
        weights = [x.detach().full_tensor() if sharded else x.detach() for x in model.parameters()]
    assert ran["adam/one_pass"] == 2
    return samebits.digest(weights)


@pytest.mark.thorough
def test_fsdp_equals_ddp(pool):
    assert len({*pool.run(_parallel, True, size=3), *pool.run(_parallel, False, size=3)}) == 1


def _unregistered(group):
    x = torch.ones(3)
    with samebits.reproducible(across="hardware"):
        with pytest.raises(UnsupportedError, match="--reductions exact"):
            dist.all_reduce(x, dist.ReduceOp.AVG, group)
        if group.size() == 2:
            dist.all_reduce(x, group=group)
            assert x.tolist() == [2, 2, 2]
    if group.size() == 3:
        with pytest.raises(UnsupportedError, match="more than two ranks"):
            _parallel(group, False, registered=False)


@pytest.mark.thorough
@pytest.mark.parametrize("size", [2, 3])
def test_a_backends_own_reduction_is_refused_unless_it_adds_two_numbers(pool, size):
    pool.check(_unregistered, size=size)
