"""The accumulator, its sampler and clipping."""

import copy
import os
import random
import signal
import threading
import time
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import samebits
from examples.any_world_size import train
from samebits.distributed import GradientAccumulator, MicroBatchSampler, accumulation, clip_grad_norm_
from samebits.distributed.layout import part, rank_and_size
from tests.distributed.pool import DIED, Pool
from tests.distributed.scripts.plain_ddp import batch, network
from tests.harness import DEVICES, counting
from tests.integrations.data import our_warnings


def _example(group, checkpoint=None, dies_after=None):
    losses, delays = [], random.Random(group.rank())

    def after_step(step, loss):
        losses.append(loss)
        time.sleep(delays.random() / 200)
        if (step, group.rank()) == (dies_after, 2):
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        with counting() as ran:
            digest = train(7, checkpoint, after_step, group)
    except RuntimeError:
        if dies_after is None:
            raise
        # As a script would, it ends, which tells the ranks that were waiting for it.
        threading.Timer(0.3, os._exit, [1]).start()
        return len(losses)
    assert ran["accumulate/tree"] == len(losses)
    return digest, losses


def test_one_result_on_any_number_of_ranks_and_after_a_kill(pool, tmp_path):
    results = [result for size in (1, 2, 3, 4) for result in pool.run(_example, size=size)]
    digest, losses = results[0]
    assert results == [(digest, losses)] * 10 and losses[-1] < losses[0]
    assert train(7, after_step=lambda *_: None) == digest

    with Pool(4, timeout=20) as doomed:
        assert doomed.run(_example, tmp_path / "run.pt", 3) == [3, 3, DIED, 3]
    assert pool.run(_example, tmp_path / "run.pt", size=3) == [(digest, losses[3:])] * 3


def _stock(group):
    model = nn.parallel.DistributedDataParallel(network(), process_group=group)
    *first, last = mine = part(12, group.size(), group.rank())
    with model.no_sync():
        for index in first:
            (model(batch(0, index)).square().mean() / len(mine)).backward()
    (model(batch(0, last)).square().mean() / len(mine)).backward()
    return samebits.digest([weight.grad for weight in model.parameters()])


def test_stock_accumulation_depends_on_the_number_of_ranks(pool):
    assert len({pool.run(_stock, size=size)[0] for size in (1, 2, 3)}) == 3


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.table = nn.Embedding(20, 3, sparse=True)
        self.narrow = nn.Parameter(torch.randn(7).bfloat16())
        self.wide = nn.Parameter(torch.randn(3).double())
        self.complex = nn.Parameter(torch.randn(3, dtype=torch.complex64))
        self.rare, self.unused = nn.Parameter(torch.randn(())), nn.Parameter(torch.randn(2))
        self.frozen = nn.Parameter(torch.randn(2), requires_grad=False)

    def forward(self, index, noise=0.0):
        x = torch.randn(2, 2, 3, 3, generator=torch.Generator().manual_seed(index)).to(self.wide.device) + noise
        loss = self.conv(x).square().mean() + self.table(x.new_full((2,), index).long()).square().sum()
        loss = loss + (self.narrow * x.mean()).square().sum() + (self.wide * self.complex * x.max()).abs().sum()
        return loss + self.rare * 3 if index == 1 else loss


def _assorted(group, device):
    rank, ranks = rank_and_size(group)
    torch.manual_seed(rank)
    model, digests = Assorted().to(device), []

    def noisy(index):
        return model(index, torch.rand((), device=device) + random.random() + np.random.rand())

    with mock.patch.object(accumulation, "BUCKET", 40), samebits.reproducible(3, precision="ieee"):
        for count in (1, 2, 7, 12):
            accumulator, before = GradientAccumulator(model, count, group=group), samebits.digest(samebits.rng_state())
            loss = accumulator.backward(noisy, iter(part(count, ranks, rank)), step=count)
            assert samebits.digest(samebits.rng_state()) == before
            digests.append(samebits.digest([loss, clip_grad_norm_(model, 0.5), model]))
        loss = accumulator.backward(model, iter(part(12, ranks, rank)), step=0)

    twin = copy.deepcopy(model)
    sums = {}
    for index in range(12):
        twin.zero_grad()
        with samebits.precision("ieee"):
            (one := twin(index)).backward()
        for name, value in [("loss", one.detach()), *((name, each.grad) for name, each in twin.named_parameters())]:
            if value is not None:
                sums[name] = sums.get(name, 0) + value.to_dense().to(torch.promote_types(value.dtype, torch.float64))
    found = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    assert found.keys() | {"loss"} == sums.keys() and "rare" in found and "unused" not in found
    for name, value in (*found.items(), ("loss", loss)):
        torch.testing.assert_close(value, (sums[name] / 12).to(value.dtype))
    assert model.conv.weight.grad.stride() == model.conv.weight.stride()
    return tuple(digests)


@pytest.mark.parametrize("device", DEVICES)
def test_any_count_and_kind_of_gradient(pool, device):
    assert len({digests for size in (1, 2, 3, 4) for digests in pool.run(_assorted, device, size=size)}) == 1


@pytest.mark.gpu
def test_nccl_with_one_rank(pool):
    with Pool(1, "nccl") as alone:
        assert alone.run(_assorted, "cuda") == pool.run(_assorted, "cuda", size=3)[:1]


def test_each_micro_batch_has_its_own_random_numbers():
    model, drawn = nn.Linear(1, 1), []

    def loss_of(_):
        drawn.append(torch.rand(()).item())
        return model.bias.sum() * torch.inf

    for seed, step in ((0, 0), (0, 1), (1, 0), (0, 0)):
        GradientAccumulator(model, 2, seed=seed).backward(loss_of, iter("ab"), step=step)
    assert len(set(drawn)) == 6 and drawn[:2] == drawn[-2:] and model.bias.grad.isinf()


def test_the_order_of_additions_is_the_documented_one():
    model, g = nn.Linear(200, 1, bias=False), torch.randn(5, 200, generator=torch.Generator().manual_seed(0))
    GradientAccumulator(model, 5, seed=0).backward(model, iter(g), step=0)
    assert torch.equal(model.weight.grad[0], ((g[0] + g[1]) + (g[2] + (g[3] + g[4]))) / 5)
    assert not torch.equal(model.weight.grad[0], sum(g) / 5)


def test_the_tree_is_whole_and_a_rank_holds_few_subtrees():
    for count in range(1, 70):
        accumulator = GradientAccumulator(nn.Linear(1, 1), count, seed=0)
        for accumulator._ranks in range(1, 9):
            whole = accumulation._Forest(accumulator._nodes, lambda a, b: a + b)
            for rank in range(accumulator._ranks):
                subtrees, share = accumulator._subtrees_of(rank), len(part(count, accumulator._ranks, rank))
                assert len(subtrees) <= (1 if accumulator._ranks.bit_count() == 1 else 2 * share.bit_length())
                for subtree in subtrees:
                    whole.push(subtree, list(range(*subtree)))
            assert whole.sums == [list(range(count))]


def _samples(group):
    sampler = MicroBatchSampler(range(50), 2, 7, seed=1, group=group)
    epochs = []
    for epoch, skip in ((0, 0), (1, 0), (1, 2)):
        sampler.set_epoch(epoch, skip)
        batches, steps = list(sampler), sampler.steps - skip
        assert len(batches) == len(sampler)
        epochs.append(torch.tensor(batches).view(steps, -1))
    return epochs


def test_the_sampler_deals_the_same_micro_batches(pool):
    alone, shared = (
        [torch.cat(epoch, 1) for epoch in zip(*pool.run(_samples, size=size), strict=True)] for size in (1, 3)
    )
    assert all(map(torch.equal, alone, shared))
    assert len(alone[0].unique()) == 42 and not torch.equal(alone[0], alone[1]) and torch.equal(alone[1][2:], alone[2])
    assert list(MicroBatchSampler(range(5), 2, 2, shuffle=False)) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("norm_type", [1, 2, 3.5, torch.inf])
@pytest.mark.parametrize("most", [0.01, 1e9])
def test_clipping_is_pytorchs(norm_type, most):
    ours, theirs = network(), network().double()
    for model in (ours, theirs):
        model(batch(0, 0).to(model[0].weight.dtype)).square().sum().backward()
    expected = nn.utils.clip_grad_norm_(theirs.parameters(), most, norm_type)
    torch.testing.assert_close(clip_grad_norm_(ours, most, norm_type), expected.float())
    torch.testing.assert_close(ours[2].weight.grad, theirs[2].weight.grad.float())
    ours[0].bias.grad[0] = torch.nan
    assert clip_grad_norm_(ours, most, norm_type).isnan()


def _out_of_step(group):
    model = nn.Linear(1, 1)
    with pytest.raises(samebits.SamebitsError, match=r"rank 2: .*at step 0.*rank 3: .*at step 1"):
        GradientAccumulator(model, 2, seed=0, group=group).backward(model, iter([torch.ones(1)]), step=group.rank())
    with pytest.raises(samebits.SamebitsError, match="give it the plain model"):
        GradientAccumulator(nn.parallel.DistributedDataParallel(model, process_group=group), 2, seed=0, group=group)


def test_what_it_refuses(pool):
    pool.check(_out_of_step, size=2)
    model, x = nn.Linear(2, 2), torch.ones(3, 2)
    accumulator = GradientAccumulator(model, 2, seed=0)
    for words, call in [
        ("model.0 is a SyncBatchNorm", lambda: GradientAccumulator(nn.Sequential(nn.SyncBatchNorm(2)), 2, seed=0)),
        ("micro_batches must be from 1", lambda: GradientAccumulator(model, 0, seed=0)),
        ("no seed", lambda: GradientAccumulator(model, 2)),
        (r"Pass iter\(loader\)", lambda: accumulator.backward(model, [x, x], step=0)),
        (r"returned the shape \[3, 2\]", lambda: accumulator.backward(model, iter([x, x]), step=0)),
        ("ran out at micro-batch 1", lambda: accumulator.backward(lambda x: model(x).sum(), iter([x]), step=0)),
        ("only 5 samples", lambda: MicroBatchSampler(range(5), 2, 3, seed=0)),
        ("Pass the model itself", lambda: clip_grad_norm_(model.parameters(), 1)),
        ("max_norm is -1", lambda: clip_grad_norm_(model, -1)),
    ]:
        with pytest.raises((samebits.SamebitsError, TypeError), match=words):
            call()
    norm = nn.BatchNorm1d(2)
    with pytest.warns(samebits.SamebitsWarning, match="changed the model's buffers"):
        GradientAccumulator(norm, 1, seed=0).backward(lambda x: norm(x).sum(), iter([x]), step=0)


@pytest.mark.parametrize("name", ["average", "weight", None])
def test_a_write_through_data_is_seen(name):
    model = nn.Linear(2, 2)
    model.register_buffer("average", torch.zeros(2))
    model.register_buffer("unknown", torch.full((2,), torch.nan))

    def loss_of(x):
        if name is not None:
            getattr(model, name).data.add_(1)
        return model(x).sum()

    with our_warnings() as said:
        GradientAccumulator(model, 1, seed=0).backward(loss_of, iter([torch.ones(2)]), step=0)
    assert ["changed the model's buffers" in message for message in said] == [True] * (name is not None)


def test_a_norm_that_is_unfrozen_later_is_refused():
    accumulator = GradientAccumulator(model := nn.SyncBatchNorm(2).eval(), 1, seed=0)
    model.train()
    with pytest.raises(samebits.SamebitsError, match="model is a SyncBatchNorm"):
        accumulator.backward(lambda x: model(x).sum(), iter([torch.ones(2, 2)]), step=0)
