import csv
import io
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

from samebits.runtime import level
from samebits.tools.bench import files, jobs, targets, text, variants
from samebits.tools.bench.ordinary import pairing
from samebits.tools.bench.ordinary.program import Sweep
from samebits.tools.bench.results import PEER, Row, Settings
from tests.tools.bench.test_command import MACHINE
from tests.tools.bench.test_ordinary import ScriptedWatch

BATCHES = targets.select(areas=["batches"])


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(pairing, "FEWEST_ROUNDS", 2)
    monkeypatch.setattr(variants, "across", "runs")


@pytest.mark.thorough
@pytest.mark.parametrize("target", BATCHES, ids=lambda target: target.workload)
def test_a_workload_runs_at_the_level_and_agrees_with_the_default(target):
    pytest.importorskip("transformers")
    row = jobs.time_workload(target, Settings(("default", PEER, "samebits"), "cpu", 0.001, 1e-9), MACHINE)
    ours = row.variants["samebits"]
    assert list(row.variants) == ["default", "samebits"]
    assert (ours.status, ours.distinct) == ("ok", 1) and ours.gap_to_default < 0.01
    assert any(name.startswith("mm/") for name in ours.mechanisms)


def test_a_sweep_is_judged_by_its_geometric_mean_and_lists_each_size():
    watch, (target,) = ScriptedWatch(torch.device("cpu")), targets.select(["products bfloat16"])

    def step(ms, slower):
        watch.ms = ms * (slower if level.current else 1)
        return [torch.ones(1)]

    sweep = Sweep(step, [(1, 0.25), (100, 4.41)], labels=["M=1", "M=2"])
    means, parts = pairing.measure_sweep(sweep, Settings(("default", "samebits"), budget=1e-9), watch)
    row, file = Row.of(target, means), io.StringIO()
    row.parts = parts
    row.judge()
    files.CsvWriter(file, MACHINE).write(row)
    ours = [line for line in csv.DictReader(file.getvalue().splitlines()) if line["variant"] == "samebits"]
    assert [(line["workload"], line["ratio"], line["verdict"], line["across"]) for line in ours] == [
        ("products bfloat16", "1.05", "met", "batches"),
        ("products bfloat16 M=1", "0.25", "", "batches"),
        ("products bfloat16 M=2", "4.41", "", "batches"),
    ]
    *_, last = text.Table([target.workload], ["default", "samebits"]).lines(row)
    assert last.split() == ["M=2", "100.000ms", "4.410x"]


def test_the_peer_is_timed_where_it_is_installed_and_is_switched_off_after_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, PEER, None)
    assert Settings().variants_for(BATCHES[0]) == ("default", "samebits")
    calls = []
    switches = {f"{verb}_batch_invariant_mode": lambda verb=verb: calls.append(verb) for verb in ("enable", "disable")}
    monkeypatch.setitem(sys.modules, PEER, SimpleNamespace(__spec__=ModuleSpec(PEER, None), **switches))
    assert Settings().variants_for(BATCHES[0]) == ("default", PEER, "samebits")
    with pytest.raises(ZeroDivisionError), variants.ORDINARY_CONTEXTS[PEER]():
        calls.append(1 / 0)
    assert calls == ["enable", "disable"]
