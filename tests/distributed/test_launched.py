"""Which reductions the launcher serves, and that the work it returns stands in for PyTorch's."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import samebits
from samebits import report
from samebits.distributed import (
    collectives,
    launched,
)
from samebits.mode.launch import command, handover, like, plan
from samebits.reference.exact import exact_sum
from tests.distributed.scripts.plain_ddp import network
from tests.distributed.test_models import one_backward
from tests.distributed.values import same_bytes
from tests.harness import counting


def test_the_launcher_can_leave_reductions_to_the_backend(tmp_path):
    def planned(like=None, **options):
        environ = plan.make(command.resolve(["-m", "this"]), options, like).environ
        return handover.Run.load(environ[handover.RUN]).settings.reductions

    code = (
        "import torch, samebits.distributed.takeover as ours\n"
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
