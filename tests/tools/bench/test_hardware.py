import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

from samebits.ops._core.draws import RandomDraw
from samebits.runtime import tf32
from samebits.tools.bench import jobs, measure, targets, text, variants
from samebits.tools.bench.results import REPDL, Row, Settings
from samebits.tools.bench.workload import build, for_one_variant
from tests.tools.bench.test_command import MACHINE
from tests.tools.bench.test_ordinary import ScriptedWatch
from tests.tools.bench.test_workloads import package_for

HARDWARE = targets.select(areas=["hardware"])
(RESNET,) = targets.select(["step resnet18 float32"])


@pytest.fixture(autouse=True)
def own_level(monkeypatch):
    monkeypatch.setattr(variants, "across", "runs")


@pytest.mark.parametrize(
    "target",
    [pytest.param(x, id=x.workload, marks=[] if "lstm" in x.workload else pytest.mark.thorough) for x in HARDWARE],
)
def test_a_step_runs_at_the_level_and_changes_no_later_one(target):
    pytest.importorskip(package_for(target) or "torch")
    row = jobs.time_workload(target, Settings(Settings().variants_for(target), "cpu", 0.001, 1e-9), MACHINE)
    ours = row.variants["samebits"]
    assert not row.failed and ours.distinct == 1 and "adam/one_pass" in ours.mechanisms
    assert ours.gap_to_default < 0.02 or "dropout" in ours.mechanisms or "random" in ours.mechanisms


def test_float32_is_judged_against_ieee_and_stated_against_tf32():
    watch, before = ScriptedWatch(torch.device("cpu")), tf32.State.current()

    def step():
        fast = tf32.allowed("matmul") and tf32.allowed("conv")
        watch.ms = 15 if torch.are_deterministic_algorithms_enabled() else 4 if fast else 10 + tf32.allowed("conv")
        return torch.ones(1)

    settings = Settings(("ieee", "tf32", "samebits"), budget=1e-9)
    row = Row.of(RESNET, measure.measure(measure.Call(step, ()), settings, watch, 1.0))
    row.judge()
    assert (row.variants["samebits"].ratio, row.verdict) == (1.5, "met") and tf32.State.current() == before
    assert "3.75x the time with TF32" in list(text.Table([RESNET.workload], settings.variants).lines(row))[-1]
    row.variants["ieee"].peak_mib, row.variants["samebits"].peak_mib = 100, 131
    row.judge()
    assert row.verdict == "missed"


@pytest.mark.thorough
def test_repdl_gets_its_own_copy_of_the_network_where_it_is_installed(monkeypatch):
    pytest.importorskip("torchvision")
    monkeypatch.setitem(sys.modules, REPDL, None)
    assert Settings().variants_for(RESNET) == ("ieee", "tf32", "samebits")

    def convert(network):
        network.fc = torch.nn.Linear(512, 1000, bias=False)
        return network

    peer = SimpleNamespace(__spec__=ModuleSpec(REPDL, None), from_torch_module=convert, optim=torch.optim)
    monkeypatch.setitem(sys.modules, REPDL, peer)
    assert [x for x in HARDWARE if REPDL in Settings().variants_for(x)] == [RESNET]
    step = build(RESNET.workload, RandomDraw(device=torch.device("cpu"), scale=0.001))
    assert len(for_one_variant(step, REPDL)()) == len(step()) - 1
