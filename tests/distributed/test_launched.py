"""Which reductions the launcher serves, and that the work it returns stands in for PyTorch's."""

import os
import subprocess
import sys
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import allow_inflight_collective_as_graph_input_ctx
from torch.nn.parallel import DistributedDataParallel

import samebits
from samebits.distributed import collectives, launched, overrides
from samebits.formats import report
from samebits.launcher import command, handover, like, plan
from samebits.ops._core.reference.exact import exact_sum
from tests.distributed.pool import Pool
from tests.distributed.scripts.plain_ddp import network
from tests.distributed.test_models import exact_mean, one_backward
from tests.distributed.values import same_bytes
from tests.harness import DEVICES, counting


@pytest.mark.thorough
def test_the_launcher_can_leave_reductions_to_the_backend(tmp_path):
    def planned(like=None, **options):
        environ = plan.make(command.resolve(["-m", "this"]), options, like).environ
        return handover.Run.load(environ[handover.RUN]).settings.reductions

    code = (
        "import torch, samebits.distributed.overrides as ours\n"
        "with __import__('samebits').reproducible(run_dir='inner'): print(ours._everywhere)"
    )
    words = ["run", "--reductions=native", "--run-dir=outer", "--", sys.executable, "-c", code]
    shown = subprocess.check_output([sys.executable, "-m", "samebits", *words], cwd=tmp_path, text=True)
    assert shown == "False\n"
    assert [report.read(tmp_path / name)["reductions"] for name in ("outer", "inner")] == ["native"] * 2
    earlier = report.read(tmp_path / "outer")
    assert "reductions: was 'native', is 'exact'" in like.differences(earlier, earlier | {"reductions": "exact"})
    with mock.patch.object(plan, "_foresee", return_value=earlier):
        assert (planned(), planned(tmp_path / "outer")) == ("exact", "native")
        assert planned(tmp_path / "outer", reductions="exact") == "exact"


def _named(group):
    launched.install()
    rows = torch.randn(3, 300, generator=torch.Generator().manual_seed(0))
    os.environ["NCCL_ALGO"] = "Ring,Tree"
    for name in ("nccl", "nccl2", "nccl-lazy"):
        with samebits.reproducible(), mock.patch.object(dist.ProcessGroupGloo, "name", return_value=name):
            with counting() as ran, mock.patch.object(collectives, "uses_pipeline", return_value=False):
                dist.all_reduce(tensor := rows[group.rank()].clone())
                one_backward(DistributedDataParallel(network()), 0)
            assert same_bytes(tensor, exact_sum(rows, 1)) and ran["all_reduce/stages"] == 2
            with pytest.raises(samebits.SamebitsError, match=r"use a tree.*allreduce, which samebits leaves to NCCL"):
                dist.all_reduce(tensor.to_sparse())
    del os.environ["NCCL_ALGO"]


def test_each_of_nccls_backends_is_taken_over(launched_pool):
    launched_pool.check(_named)


def _joined(group):
    launched.install()
    for divide_by_all, size in ((False, 2), (True, 3)):
        with samebits.reproducible(), counting() as ran:
            expected = exact_mean(group, model := network(), one_backward, ranks=2)
            wrapped = DistributedDataParallel(model)
            with wrapped.join(divide_by_initial_world_size=divide_by_all):
                for _ in range(2 if group.rank() < 2 else 1):
                    model.zero_grad()
                    one_backward(wrapped, group.rank())
                if group.rank() < 2:
                    torch.testing.assert_close(model[0].weight.grad, expected[0] * 2 / size)
            # The reducer goes on reading the last work that it was given.
            one_backward(wrapped, group.rank())
        assert ran["all_reduce"] > 4


def test_join_with_either_divisor(launched_pool):
    launched_pool.check(_joined)


def _awaited_by_wait_tensor(group, device):
    launched.install()
    listed, wait_tensor = torch._C._distributed_c10d._get_work_registry_size, torch.ops._c10d_functional.wait_tensor
    rank, ranks = group.rank(), group.size()
    if ranks == 1:
        # The launcher would leave it alone.
        overrides.cover(group)
    with samebits.reproducible(), allow_inflight_collective_as_graph_input_ctx(), counting() as ran:
        for start in (dist.all_reduce, samebits.distributed.all_reduce):
            tensor = torch.ones(1000, device=device)
            time.sleep(rank / 20)
            start(tensor, async_op=True)
            assert listed() == 1
            assert (wait_tensor(tensor) == ranks).all()
            assert listed() == 0
        works = [dist.all_reduce(half, async_op=True) for half in tensor.chunk(2)]
        assert all(work.wait() for work in works) and listed() == 0 and (tensor == ranks**2).all()
        dist.all_reduce(tensor)
        with mock.patch.object(collectives, "uses_pipeline", return_value=False):
            dist.all_reduce(tensor, async_op=True)
        assert listed() == 1 and (wait_tensor(tensor) == ranks**4).all()
        assert torch._C._distributed_c10d._allow_inflight_collective_as_graph_input()
    assert listed() == 0 and ran["all_reduce"] == 6


@pytest.mark.parametrize("device", DEVICES)
def test_wait_tensor_waits_for_an_eager_call(launched_pool, device):
    launched_pool.check(_awaited_by_wait_tensor, device)


def _interface(group, device):
    def answers(work):
        assert work.wait(timedelta(seconds=30)) and work.wait(timeout=30.0) and work.wait()
        found = {}
        # Streams need a GPU, and `unbox` is static.
        for name in {name for name in dir(dist.Work) if name[-1] != "_"} - {"block_current_stream", "unbox"}:
            try:
                found[name] = value() if callable(value := getattr(work, name)) else value
            # Some releases can't convert what `exception` returns.
            except (RuntimeError, TypeError):
                continue
        found["get_future"] = [tensor.tolist() for tensor in found["get_future"].wait()]
        found["result"] = [tensor.tolist() for tensor in found["result"]]
        found["boxed"] = dist.Work.unbox(found["boxed"]).wait()
        # torch 2.11 lacks it.
        if hasattr(dist.Work, "_get_sequence_number"):
            found["_get_sequence_number"] = found["_get_sequence_number"] > 0
        return found

    stock, ours = (
        answers(function(torch.ones(3, device=device), group=group, async_op=True))
        for function in (dist.all_reduce, samebits.distributed.all_reduce)
    )
    assert ours.pop("get_future_result").wait() == 0
    stock.pop("get_future_result", None)
    assert {name: ours.get(name, "missing") for name in stock} == stock, (ours, stock)

    box = samebits.distributed.all_reduce(tensor := torch.ones(3, device=device), group=group, async_op=True).boxed()
    # As C++ code calls them.
    assert dist.Work.wait(dist.Work.unbox(box)) and dist.Work.get_future(dist.Work.unbox(box)).wait()[0] is tensor
    if device == "cpu":
        failed = samebits.distributed.all_reduce(torch.ones(2 + group.rank()), group=group, async_op=True)
        with pytest.raises(RuntimeError, match="different calls"):
            torch.futures.wait_all([failed.get_future()])
        assert failed.is_completed() and not failed.is_success() and failed.get_future_result().wait() == 2
        assert isinstance(failed.exception(), samebits.SamebitsError)


@pytest.mark.parametrize("device", DEVICES)
def test_our_work_answers_all_that_pytorchs_does(pool, device):
    pool.check(_interface, device, size=2)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["nccl", *["nccl2", "nccl-lazy"] * hasattr(dist, "ProcessGroupNCCL2")])
def test_nccl_with_one_rank(backend):
    with Pool(1, backend) as alone:
        alone.check(_interface, "cuda")
        alone.check(_awaited_by_wait_tensor, "cuda")
