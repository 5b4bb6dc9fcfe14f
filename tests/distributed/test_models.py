"""DDP and FSDP2, by `register` and under the launcher."""

import copy
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import all_reduce as imported_early
from torch.nn.parallel import DistributedDataParallel

import samebits
from samebits.distributed import (
    ColumnParallelLinear,
    GradientAccumulator,
    assert_in_sync,
    clip_grad_norm_,
    collectives,
    launched,
    overrides,
    register,
)
from samebits.ops._core.reference.exact import exact_sum
from tests.distributed.pool import Pool
from tests.distributed.scripts.plain_ddp import batch, network, train
from tests.distributed.values import same_bytes
from tests.harness import DEVICES, counting

SCRIPTS = Path(__file__).parent / "scripts"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def exact_mean(group, model, backward, ranks=None):
    """Each gradient's exact mean over the ranks' batches, worked out here."""
    gradients = []
    for rank in range(ranks or group.size()):
        backward(twin := copy.deepcopy(model), rank)
        gradients.append([weight.grad.to_dense().cpu() for weight in twin.parameters()])
    return [
        exact_sum(torch.stack(each).flatten(1), len(each)).view_as(each[0]) for each in zip(*gradients, strict=True)
    ]


def one_backward(model, rank):
    weight = next(model.parameters())
    model(batch(0, rank).to(weight.device, weight.dtype)).square().mean().backward()


def _layouts(group, device):
    variants = [{}, {"bucket_cap_mb": 0.001}, {"bucket_cap_mb": 0.02, "gradient_as_bucket_view": True}, {"rewrap": 2}]
    with counting() as ran:
        ours = [
            train(group, register, device, **variant) for variant in [*variants, {"turn": 1}, {"static_graph": True}]
        ]
    assert ran["all_reduce"] > 6 * 4
    return set(ours), [train(group, None, device, **variant) for variant in (variants[0], variants[1], variants[3])]


@pytest.mark.parametrize("device", DEVICES)
def test_buckets_rewrapping_and_placement_change_stock_ddp_only(pool, device):
    ours, stock = zip(*pool.run(_layouts, device, size=3), strict=True)
    assert len(set().union(*ours)) == 1
    assert stock[0][0] not in stock[0][1:]


def _ddp_gradients(group, device):
    for dtype in (torch.float32, torch.bfloat16):
        model = network().to(device, dtype)
        expected = exact_mean(group, model, one_backward)
        register(wrapped := DistributedDataParallel(model, process_group=group))
        register(wrapped)
        one_backward(wrapped, group.rank())
        assert all(same_bytes(weight.grad, mean) for weight, mean in zip(model.parameters(), expected, strict=True))

    # One rank's overflow reaches all of them, as a loss scaler needs.
    wrapped(batch(0, 0).to(device, dtype)).sum().mul(1 if group.rank() else torch.inf).backward()
    assert not model[-1].bias.grad.isfinite().any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [1, 2, 4])
def test_ddp_gets_the_exact_mean(pool, size, device):
    pool.check(_ddp_gradients, device, size=size)


def _in_a_compiled_step(group):
    model = network()
    expected = exact_mean(group, model, one_backward)
    register(wrapped := DistributedDataParallel(model, process_group=group))
    column = ColumnParallelLinear(nn.Linear(3, 4), group)
    accumulator = GradientAccumulator(lone := nn.Linear(3, 1), 2, seed=0, group=group)

    @torch.compile(backend="eager")
    def step(losses, x):
        for loss in losses:
            loss.backward()
        accumulator.backward(lambda x: lone(x).sum(), iter([x]), step=0)
        assert_in_sync(column, group)
        return clip_grad_norm_(column, 1.0)

    x = torch.ones(3, requires_grad=True)
    norm = step([wrapped(batch(0, group.rank())).square().mean(), column(x).sum()], x.detach())
    assert all(same_bytes(weight.grad, mean) for weight, mean in zip(model.parameters(), expected, strict=True))
    assert (norm, lone.bias.grad) == (4, 1)


def test_a_compiled_function_may_run_the_whole_step(pool):
    pool.check(_in_a_compiled_step, size=2)


def _overlaps(group):
    model, works, early = network(), [], []
    register(wrapped := DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.001))
    one_backward(wrapped, 0)
    start = collectives.start

    def last_layer_of_backward(_):
        # The first bucket ends while backward stands still here, so backward is not what drives it.
        deadline = time.monotonic() + 30
        while not works[0].is_completed() and time.monotonic() < deadline:
            time.sleep(0.001)
        early.append(works[0].is_completed())

    model[0].weight.register_hook(last_layer_of_backward)
    with mock.patch.object(collectives, "start", lambda *args: works.append(start(*args)) or works[-1]):
        one_backward(wrapped, 0)
    return early


def test_buckets_are_reduced_during_backward(pool):
    assert pool.run(_overlaps, size=2) == [[True]] * 2


def _ddp_features(group):
    rank = group.rank()
    for divide_by_all in (True, False):
        model = network()
        expected = exact_mean(group, model, one_backward, ranks=2)
        register(wrapped := DistributedDataParallel(model, process_group=group))
        with wrapped.join(divide_by_initial_world_size=divide_by_all):
            if rank < 2:
                one_backward(wrapped, rank)
                torch.testing.assert_close(model[0].weight.grad, expected[0] * (2 / 3 if divide_by_all else 1))

    def look_up(model, rank):
        model(torch.tensor([1, 2 + rank])).mul(rank + 0.1).sum().backward()

    torch.manual_seed(0)
    table = nn.Embedding(9, 3, sparse=True)
    expected = exact_mean(group, table, look_up)
    register(wrapped := DistributedDataParallel(table, process_group=group))
    look_up(wrapped, rank)
    assert table.weight.grad.is_sparse and torch.equal(table.weight.grad.to_dense(), expected[0])

    model = network()
    model[0].spare = nn.Parameter(torch.ones(2))
    register(wrapped := DistributedDataParallel(model, process_group=group, find_unused_parameters=True))
    for context in (wrapped.no_sync(), nullcontext()):
        with context:
            one_backward(wrapped, rank)
    assert model[0].spare.grad is None
    torch.testing.assert_close(model[0].weight.grad, 2 * exact_mean(group, network(), one_backward)[0])

    wrapped = DistributedDataParallel(network(), process_group=group)
    wrapped.register_comm_hook(None, lambda state, bucket: None)
    with pytest.raises(samebits.SamebitsError, match="has a communication hook already"):
        register(wrapped)
    with pytest.raises(samebits.SamebitsError, match="no DDP or FSDP2 module in this Sequential"):
        register(model)


def test_join_sparse_unused_and_accumulated_gradients(pool):
    pool.check(_ddp_features, size=3)


def _whole(sharded):
    """On the CPU. `full_tensor` crashes PyTorch 2.11 when gloo carries a GPU's tensors."""
    group = sharded.device_mesh.get_group(sharded.device_mesh.ndim - 1)
    parts = [None] * group.size()
    dist.all_gather_object(parts, sharded.to_local().cpu(), group)
    return torch.cat(parts)


def _sharded(group, device, shape):
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if len(shape) == 1:
        mesh = DeviceMesh.from_group(group, device)
    else:
        mesh = init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard"))
    expected, found = exact_mean(group, network().to(device), one_backward), {}
    for ours, turn in ((False, 0), (False, 1), (True, 1), (True, 0)):
        model = network().to(device)
        for module in (model[2], model):
            fully_shard(module, mesh=mesh)
        if ours:
            register(model)
        with counting() as ran:
            one_backward(model, (group.rank() + turn) % group.size())
        found[ours, turn] = [_whole(weight.grad) for weight in model.parameters()]
    assert ran["all_reduce"] == 2 * (len(shape) - 1)
    assert ran["reduce_scatter_tensor"] == (2 if shape[-1] > 1 else 0)
    torch.testing.assert_close(found[True, 0], expected)
    if len(shape) == 1 or shape[1] == 1:
        assert all(map(same_bytes, found[True, 0] + found[True, 1], expected * 2))
        assert group.size() < 3 or not all(map(same_bytes, found[False, 0], found[False, 1]))

    norm = torch.cat([mean.flatten() for mean in expected]).double().norm()
    torch.testing.assert_close(clip_grad_norm_(model, 0.01).cpu(), norm.float())
    torch.testing.assert_close(_whole(model[0].weight.grad), expected[0] * 0.01 / (norm + 1e-6))
    assert_in_sync(model)
    if shape == (2, 2):
        model[0].weight.to_local().data.add_(group.rank() == 3)
        with pytest.raises(AssertionError, match=r"0.weight differs on rank 3, against rank 1$"):
            assert_in_sync(model)


@pytest.mark.parametrize(
    ("device", "shape"),
    [("cpu", (4,)), ("cpu", (2, 2)), ("cpu", (4, 1)), pytest.param("cuda", (4,), marks=pytest.mark.gpu)],
    ids=str,
)
def test_fsdp2_gets_the_exact_mean(pool, device, shape):
    # Hybrid sharding takes a group's reductions over for good, and other tests need PyTorch's as their control.
    with Pool(4) if len(shape) > 1 else nullcontext(pool) as ranks:
        ranks.check(_sharded, device, shape)


def _hooks_of_ddps_own(device, rank):
    """Those for mixed precision and for optimizers in backward need a GPU. This one reduces as they do."""

    def hook(_, bucket):
        wrapped.reducer._run_allreduce_hook(bucket).wait()
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    wrapped = DistributedDataParallel(model := nn.Linear(300, 1, bias=False).to(device))
    wrapped.register_comm_hook(None, hook)
    rows = torch.randn(dist.get_world_size(), 300, generator=torch.Generator().manual_seed(0))
    wrapped(rows[rank].to(device)).sum().backward()
    assert same_bytes(model.weight.grad[0], exact_sum(rows, 1))


def _taken_over(group, device):
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    launched.install()
    rank, ranks = group.rank(), group.size()
    if ranks == 1:
        # The launcher would leave it alone.
        overrides.cover(group)
    rows = torch.randn(ranks, 300, generator=torch.Generator().manual_seed(0))
    total, mine = exact_sum(rows, 1), rows[rank].to(device)
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

    def coalesced(x):
        with dist._coalescing_manager():
            for half in x.chunk(2):
                dist.all_reduce(half)

    def left_to_the_barrier(x):
        dist.all_reduce(x, async_op=True)
        dist.barrier()

    with samebits.reproducible(), counting() as ran:
        for call in (
            imported_early,
            coalesced,
            left_to_the_barrier,
            lambda x: dist.reduce(x, 0) or dist.broadcast(x, 0),
        ):
            call(tensor := mine.clone())
            assert same_bytes(tensor, total)
        assert same_bytes(functional.all_reduce(mine, "sum", group).wait(), total)
        outs = [mine.new_empty(300 // ranks) for _ in range(2)]
        scatter(outs[0], mine, async_op=True).wait()
        dist.reduce_scatter(outs[1], list(mine.chunk(ranks)))
        outs.append(functional.reduce_scatter_tensor_coalesced([mine], "sum", [0], group)[0].wait())
        assert all(same_bytes(out, total.chunk(ranks)[rank]) for out in outs)
        assert functional.all_reduce(torch.tensor([1], device=device), "sum", group).wait() == ranks
    assert (ran["all_reduce"], ran["reduce"], ran["reduce_scatter_tensor"]) == (5, 1, 3)

    with samebits.reproducible():
        model = network().to(device)
        expected = exact_mean(group, model, one_backward)
        # As a quantised model has.
        model[2].codes = nn.Parameter(torch.ones(3, dtype=torch.uint8, device=device), requires_grad=False)
        one_backward(wrapped := copy.deepcopy(DistributedDataParallel(model)), rank)
        assert same_bytes(wrapped.module[0].weight.grad, expected[0])
        calls = []
        wrapped = DistributedDataParallel(model)
        wrapped.register_comm_hook(group, lambda state, bucket: calls.append(state) or allreduce_hook(state, bucket))
        with counting() as ran:
            one_backward(wrapped, rank)
        assert calls == [group] and ran["all_reduce"] == 1
        torch.testing.assert_close(model[0].weight.grad.cpu(), expected[0])
        if ranks > 2:
            _hooks_of_ddps_own(device, rank)
            with pytest.warns(samebits.SamebitsWarning, match="left allreduce to PyTorch"):
                dist.all_reduce(mine.to_sparse())

    with counting() as ran:
        dist.all_reduce(mine)
    assert ranks == 1 or not (ran or same_bytes(mine, total))


@pytest.mark.parametrize("device", DEVICES)
def test_which_calls_the_launcher_covers(launched_pool, device):
    launched_pool.check(_taken_over, device)


@pytest.mark.gpu
def test_nccl_with_one_rank():
    with Pool(1, "nccl") as alone:
        alone.check(_ddp_gradients, "cuda")
        alone.check(_sharded, "cuda", (1,))
        alone.check(_taken_over, "cuda")


def _registered(group):
    return train(group, register)


@pytest.mark.thorough
def test_an_unedited_script_under_the_launcher(pool):
    command = [sys.executable, "-m", "samebits", "run", "--", *TORCHRUN, "--nproc-per-node=3", SCRIPTS / "plain_ddp.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "samebits" not in done.stderr, done.stderr
    assert done.stdout.split() == pool.run(_registered, size=3)[:1] * 2


def _recorded(group, path, fault):
    register(model := DistributedDataParallel(network(), bucket_cap_mb=0.001))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.module[0].weight.register_hook(lambda _: time.sleep((group.rank() + len(path.name)) % 3 / 100))
    with samebits.record(path):
        for step in range(2):
            model(batch(step, group.rank()) + (fault and (group.rank(), step) == (2, 1))).square().sum().backward()
            optimizer.step()


def test_a_recording_sees_one_event_whatever_the_timing(pool, tmp_path):
    for name, fault in (("a", False), ("bb", False), ("c", True)):
        pool.check(_recorded, tmp_path / name, fault)
    assert samebits.diff(tmp_path / "a", tmp_path / "bb").verdict == "identical"
    notes = samebits.diff(tmp_path / "a", tmp_path / "c").notes
    assert "It began on rank 2, and reached ranks 0, 1, 3 through samebits.distributed.all_reduce." in notes
