import os
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch.distributed as dist

import samebits
from samebits.mode import environment, nvml

DEFAULTS = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "NCCL_ALGO": "Ring",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0",
    "FLASH_ATTENTION_DETERMINISTIC": "1",
}


@pytest.fixture(autouse=True)
def clean(monkeypatch):
    for rule in environment.RULES:
        monkeypatch.delenv(rule.name, raising=False)


@pytest.fixture
def nccl_group(monkeypatch):
    """Makes PyTorch list a group over NCCL with this many ranks."""

    def add(ranks):
        group = mock.Mock(size=lambda: ranks)
        monkeypatch.setitem(dist.distributed_c10d._world.pg_backend_config, group, "cpu:gloo,cuda:nccl2")

    return add


def with_gpu(monkeypatch, major):
    monkeypatch.setattr(nvml, "driver", lambda: nvml.Driver("1", (nvml.Gpu("a GPU", (major, 0)),)))


def test_defaults_and_nothing_else():
    with samebits.reproducible():
        inside = dict(os.environ)
    # It stands in for Inductor's flag in a process that hasn't imported Inductor.
    inside.pop("TORCHINDUCTOR_DETERMINISTIC", None)
    assert {name: value for name, value in inside.items() if name not in os.environ} == DEFAULTS


@pytest.mark.parametrize(
    "setting",
    [
        "CUBLAS_WORKSPACE_CONFIG=:16:8",
        "NCCL_ALGO=ring",
        "NCCL_ALGO=CollnetDirect,Ring",
        "NCCL_ALGO=^Tree,NVLSTree,NVLS",
        "NCCL_ALGO=Ring;allgather:PAT",
        "MAMBA_DETERMINISTIC=1",
        "CAUSAL_CONV1D_DETERMINISTIC=1",
    ],
)
def test_a_valid_value_is_kept(monkeypatch, nccl_group, setting):
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    nccl_group(3)
    name, value = setting.split("=")
    monkeypatch.setenv(name, value)
    with samebits.reproducible():
        assert os.environ[name] == value
    assert os.environ[name] == value


@pytest.mark.parametrize(
    "setting",
    [
        "CUBLAS_WORKSPACE_CONFIG=:0:0",
        "NCCL_ALGO=Tree",
        "NCCL_ALGO=ring,tree",
        "NCCL_ALGO=^Ring",
        "NCCL_ALGO=^NVLS",
        "NCCL_ALGO=NVLSTree",
        "NCCL_ALGO=Ring;allreduce:Tree",
        "NCCL_ALGO=broadcast:Ring",
        "NCCL_ALGO=Rnig",
        "NVTE_ALLOW_NONDETERMINISTIC_ALGO=1",
        "FLASH_ATTENTION_DETERMINISTIC=0",
        "MAMBA_DETERMINISTIC=0",
        "CAUSAL_CONV1D_DETERMINISTIC=false",
    ],
)
def test_a_bad_value_is_refused_and_nothing_changes(monkeypatch, nccl_group, setting):
    nccl_group(3)
    name, value = setting.split("=")
    monkeypatch.setenv(name, value)
    before = dict(os.environ)
    with pytest.raises(samebits.SamebitsError) as caught, samebits.reproducible():
        pass
    assert f"{name}={value!r}" in str(caught.value) and f"Unset it, or set {name}=" in str(caught.value)
    assert dict(os.environ) == before and not samebits.is_enabled()


def test_a_tree_is_refused_only_where_nccl_sums_three_terms(monkeypatch, nccl_group):
    monkeypatch.setenv("NCCL_ALGO", "Ring,Tree")
    nccl_group(2)
    with samebits.reproducible():
        assert os.environ["NCCL_ALGO"] == "Ring,Tree"
        with pytest.raises(samebits.SamebitsError, match=r"'Ring,Tree' lets NCCL use a tree.*over 3 ranks"):
            dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=3)
        assert not dist.is_initialized()
    nccl_group(3)
    with pytest.raises(samebits.SamebitsError, match="lets NCCL use a tree"), samebits.reproducible():
        pass
    monkeypatch.setattr(environment, "reductions", "exact")
    with samebits.reproducible():
        assert samebits.is_enabled()


def test_nvls_is_refused_on_hopper_only(monkeypatch, nccl_group):
    nccl_group(3)
    with_gpu(monkeypatch, 9)
    assert "Hopper" in environment.faults({"NCCL_ALGO": "Ring,NVLS"})[0]
    with_gpu(monkeypatch, 10)
    assert environment.faults({"NCCL_ALGO": "Ring,NVLS"}) == []


@pytest.mark.parametrize(
    ("name", "module", "replacement"),
    [
        ("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "transformer_engine", types.ModuleType("transformer_engine")),
        ("MAMBA_DETERMINISTIC", "mamba_ssm", types.ModuleType("mamba_ssm")),
        (
            "NCCL_ALGO",
            "torch.distributed.distributed_c10d",
            mock.Mock(_world=mock.Mock(pg_backend_config={mock.Mock(size=lambda: 3): "cuda:nccl"})),
        ),
    ],
)
def test_a_setting_that_comes_too_late_warns(monkeypatch, name, module, replacement):
    monkeypatch.setattr("samebits.mode.findings._said", set())
    monkeypatch.setattr("samebits.mode.undermining._read_in_time", set())
    monkeypatch.setattr(environment, "sys", types.SimpleNamespace(modules={module: replacement}, flags=sys.flags))
    with pytest.warns(samebits.SamebitsWarning, match=f"{name} comes too late"), samebits.reproducible():
        pass


@pytest.mark.parametrize(
    ("at_start", "options", "expected"),
    [("0", [], 0), ("4000000000", [], 4000000000), ("random", [], None), ("7", ["-E"], None)],
)
def test_the_hash_seed_is_the_one_in_effect(at_start, options, expected):
    code = f"""
import os, sys
sys.path[:] = {sys.path!r}
os.environ["PYTHONHASHSEED"] = "99"
from samebits.mode.environment import hash_seed
print(hash_seed())
"""
    environ = os.environ | {"PYTHONHASHSEED": at_start}
    assert subprocess.check_output([sys.executable, *options, "-c", code], env=environ, text=True) == f"{expected}\n"
