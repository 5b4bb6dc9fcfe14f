import csv
import io
import itertools
import random
from collections import Counter

import pytest
import torch
from torch.utils._pytree import tree_leaves

from samebits.ops._core.draws import RandomDraw
from samebits.runtime import level
from samebits.runtime.flags import Flags
from samebits.tools.bench import files, jobs, targets, text
from samebits.tools.bench.ordinary import pairing
from samebits.tools.bench.ordinary.program import Program
from samebits.tools.bench.results import ALL_VARIANTS, ORDINARY_VARIANTS, VARIANTS, Measurement, Row, Settings
from samebits.tools.bench.timing import Stopwatch
from samebits.tools.bench.workload import build
from tests.tools.bench.test_command import MACHINE
from tests.tools.bench.test_workloads import package_for

ORDINARY = targets.select(areas=["ordinary"])
CROPPED = ("timm", "hf segformer", "torchvision resnet18")


def variant_in_force():
    if level.current:
        return "samebits"
    return "default" if torch.autograd.is_multithreading_enabled() else "calling_thread"


class ScriptedWatch(Stopwatch):
    """Says that each step took what the program wrote to `ms`."""

    ms = 1.0

    def time(self, call):
        return call(), self.ms


def run(step, watch=None, budget=1e-9, variants=ORDINARY_VARIANTS, **fields):
    program = Program(step, [(number,) for number in range(5)], **fields)
    return pairing.measure_program(
        program, Settings(variants, budget=budget), watch or ScriptedWatch(torch.device("cpu"))
    )


@pytest.mark.thorough
@pytest.mark.parametrize("target", ORDINARY, ids=lambda target: target.workload)
def test_a_program_changes_size_and_keeps_no_state(target):
    if package := package_for(target):
        pytest.importorskip(package)
    program, outputs = build(target.workload, RandomDraw(device=torch.device("cpu"), scale=0.001)), []
    with pairing.ORDINARY_CONTEXTS["samebits"]():
        for batch in (0, 1, 0):
            pairing._seed()
            outputs.append(torch.cat([tensor.flatten() for tensor in program(batch)]))
    assert outputs[0].isfinite().all()
    assert torch.equal(outputs[0], outputs[2])
    assert not torch.equal(outputs[0], outputs[1])
    shapes = {tuple(x.shape for x in tree_leaves(batch) if x is not None) for batch in program.batches}
    assert len(shapes) == (1 if target.workload.startswith(CROPPED) else len(program.batches))


def test_variants_see_the_same_batches_and_only_the_default_tunes_cudnn():
    seen, tuned, before = {name: [] for name in ORDINARY_VARIANTS}, set(), Flags.current()

    def step(batch):
        seen[variant_in_force()].append(batch)
        tuned.add((variant_in_force(), torch.backends.cudnn.benchmark))
        return [torch.ones(1)]

    run(step)
    assert seen["default"] == seen["calling_thread"] == seen["samebits"]
    assert seen["default"][:18] == [0, 1, 2, 3, 4] * 2 + [0, 1, 2, 3, 0, 4, 1, 2]
    assert tuned == {("default", True), ("calling_thread", True), ("samebits", False)}
    assert (Flags.current(), variant_in_force()) == (before, "default")


def test_ratios_survive_unlike_batches_a_drift_and_stalls():
    watch, steps = ScriptedWatch(torch.device("cpu")), Counter()

    def step(batch):
        variant = variant_in_force()
        steps[variant] += 1
        watch.ms = {"default": 10, "calling_thread": 8, "samebits": 9}[variant] * (1 + batch) * 1.1 ** steps[variant]
        watch.ms *= 50 if variant == "samebits" and steps[variant] == 20 else 1
        return [torch.ones(1)]

    results = run(step, watch, budget=100, calls=2)
    assert [each.ratio for each in results.values()] == pytest.approx([1, 0.8, 0.9])
    assert results["samebits"].ratio_to_calling_thread == pytest.approx(9 / 8)
    assert results["samebits"].timed_runs == pairing.ENOUGH_ROUNDS * pairing.STEPS_IN_A_TURN * 2


def test_a_noisy_program_is_timed_until_its_ratio_is_steady():
    watch, noise = ScriptedWatch(torch.device("cpu")), random.Random(0)

    def step(_):
        watch.ms = noise.gauss(1, 0.03)
        return [torch.ones(1)]

    ours = run(step, watch, budget=100, variants=("default", "samebits"))["samebits"]
    assert ours.runs > pairing.ENOUGH_ROUNDS
    assert 0 < ours.ratio_error <= pairing.STEADY
    assert ours.ratio == pytest.approx(1, abs=0.015)


def test_outputs_are_compared_on_one_batch_and_a_failure_stays_in_its_variant():
    noise, steps = itertools.cycle([0, 1, 2]), itertools.count()

    def step(batch):
        if variant_in_force() == "calling_thread" and next(steps) > 20:
            raise ValueError("broke while timed")
        return [torch.rand(2) + batch + (0 if level.current else next(noise))]

    results = run(step)
    assert [each.distinct for each in results.values()] == [3, None, 1]
    assert results["calling_thread"].message == "ValueError: broke while timed"
    assert results["samebits"].ratio_to_calling_thread is None


def test_stock_pytorch_and_samebits_each_compile_once_for_all_sizes(monkeypatch):
    compiled_under, compile_ = [], torch.compile

    def backend(graph, _inputs):
        compiled_under.append(variant_in_force())
        return graph

    monkeypatch.setattr(torch, "compile", lambda fn, **options: compile_(fn, backend=backend, **options))
    program = Program(lambda x: [x * 2], [(torch.ones(size),) for size in (3, 4, 5)], compiled=True)
    results = pairing.measure_program(program, Settings(ORDINARY_VARIANTS, budget=1e-9), Stopwatch(torch.device("cpu")))
    assert {each.status for each in results.values()} == {"ok"}
    assert compiled_under == ["default", "samebits"]


@pytest.mark.parametrize(
    ("name", "ratio", "peak", "verdict"),
    [
        ("timm vit", 1.03, 110, "met"),
        ("timm vit", 1.031, 100, "missed"),
        ("timm vit", 0.9, 111, "missed"),
        ("pyg GIN mini-batch", 1.01, 100, "missed"),
        ("pyg GIN compiled", 1.0, 150, "met"),
        ("small index_add_", 2.49, 900, "met"),
        ("small index_add_", 2.51, 100, "missed"),
    ],
)
def test_verdicts_count_time_and_memory(name, ratio, peak, verdict):
    default = Measurement("default", ms=0.010, peak_mib=100)
    ours = Measurement("samebits", ratio=ratio, distinct=1, peak_mib=peak)
    row = Row.of(targets.select([name])[0], {"default": default, "samebits": ours})
    row.judge()
    assert row.verdict == verdict


def test_each_area_has_its_variants_unless_the_user_chooses():
    assert [Settings().variants_for(each) for each in (targets.load()[0], ORDINARY[0])] == [VARIANTS, ORDINARY_VARIANTS]
    assert Settings(("flag",)).variants_for(ORDINARY[0]) == ("flag",)


def test_a_row_reaches_the_table_and_the_file():
    (target,), file = targets.select(["small index_add_"]), io.StringIO()
    row = jobs.time_workload(target, Settings(ORDINARY_VARIANTS, "cpu", 0.001, 1e-9), MACHINE)
    files.CsvWriter(file, MACHINE).write(row)
    *_, ours = csv.DictReader(file.getvalue().splitlines())
    assert (ours["distinct"], ours["target"], ours["target_extra_us"]) == ("1", "1", "15")
    (line,) = text.Table([target.workload], ALL_VARIANTS).lines(row)
    assert f" {row.variants['samebits'].ratio_to_calling_thread:.3f} " in line
    assert "1x+15us" in line
