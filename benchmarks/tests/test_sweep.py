"""benchmarks/sweep.py and its parts."""

import csv
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from samebits.ops._core.calls import Unavailable, forward
from samebits.ops._core.draws import RandomDraw

BENCHMARKS = Path(__file__).parents[1]
ELEMENTS = 2**14
FAULTY = """
import itertools, os
from samebits import is_enabled
from samebits.ops._core.calls import forward

count = itertools.count()
CALLS = {
    "sound": lambda draw: forward(lambda x: x + (0 if is_enabled() else next(count)), draw.values(9)),
    "crashing": lambda draw: forward(lambda: os._exit(7)),
    "varying": lambda draw: forward(lambda x: x + next(count), draw.values(9)),
    "hanging": lambda draw: forward(__import__("time").sleep, 600),
}
"""


@pytest.fixture
def probed(script):
    """Probes calls in this process, and gives their record."""

    def probe(calls, source="opinfo"):
        record, worker = script("sweep_record").Record("op", source, "float32"), script("sweep_worker")
        prober = worker.Prober(SimpleNamespace(send=lambda _: None), Namespace(runs=2), torch.device("cpu"))
        prober.probe_op(worker.Task(record, calls), record, seconds=60)
        return record

    return probe


def sweep(*words):
    return subprocess.run([sys.executable, BENCHMARKS / "sweep.py", *words], capture_output=True, text=True)


@pytest.mark.thorough
def test_it_catches_variation_and_survives_a_crash_and_a_hang(tmp_path):
    (tmp_path / "calls.py").write_text(FAULTY)
    path = tmp_path / "sweep.csv"
    small = ["--device=cpu", "--workers=1", "--limit=2", "--elements=64", "--runs=2"]
    done = sweep("--source", tmp_path / "calls.py", "--csv", path, *small)
    assert done.returncode == 1, done.stderr
    assert [(row["op"], row["outcome"], row["stock_varied"]) for row in csv.DictReader(path.open())] == [
        ("planted control", "varies", "yes"),
        ("sound", "no variation seen", "yes"),
        ("crashing", "crashed", ""),
        ("varying", "varies", "yes"),
        ("hanging", "timed out", ""),
    ]
    assert "died with status 7" in done.stdout
    assert "The planted op was caught" in done.stdout

    # With the faults mended and the sound op broken, only what was unsettled is probed again.
    mended = "CALLS |= dict.fromkeys(CALLS, CALLS['sound']) | {'sound': CALLS['varying']}"
    (tmp_path / "calls.py").write_text(FAULTY + mended)
    done = sweep("--source", tmp_path / "calls.py", "--csv", path, "--resume", *small)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [row["op"] for row in csv.DictReader(path.open())] == [
        "sound",
        "planted control",
        "crashing",
        "varying",
        "hanging",
    ]


@pytest.mark.parametrize(("outcome", "status"), [(None, 1), ("not reached", 1), ("no variation seen", 0)])
def test_a_resumed_sweep_keeps_a_fault_that_it_has_not_cleared(outcome, status, script, tmp_path, monkeypatch):
    main, path = script("sweep"), tmp_path / "sweep.csv"
    path.write_text("op,source,dtype,outcome,samples\nop,extra,float32,varies,1\n")

    def run(self):
        self.write(main.Record(main.PLANTED, "", "", "varies"))
        if outcome:
            self.write(main.Record("op", "extra", "float32", outcome))

    monkeypatch.setattr(main.Sweep, "run", run)
    monkeypatch.setattr(main.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["sweep", "--resume", f"--csv={path}"])
    assert main.main() == status
    assert ("op,extra,float32,varies" in path.read_text()) == bool(status)


def test_a_sweep_on_the_cpu_settles_nothing_for_the_gpu(script):
    main = script("sweep")
    cpu, gpu = (main.Record("op", "extra", "float32", device=device) for device in ("CPU", "NVIDIA H200"))
    worker = SimpleNamespace(pipe=SimpleNamespace(recv=lambda: ("ready", [(gpu, 1)])))
    with pytest.raises(SystemExit, match="another kind of device"):
        main.Sweep(Namespace(seconds=1, csv="sweep.csv"), None, {cpu.key(): cpu}).listen(worker)


@pytest.mark.parametrize(
    ("word", "message"), [("--runs=1", "at least 2"), ("--source=nope", "is no file"), ("--seconds=0", "out of range")]
)
def test_bad_arguments(word, message, tmp_path):
    done = sweep("--csv", tmp_path / "sweep.csv", word)
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.parametrize(
    ("planted", "outcome", "expected", "status"),
    [
        ("varies", "no variation seen", "", 0),
        ("varies", "refused", "refused", 0),
        ("varies", "varies", "refused", 1),
        ("varies", "breaks under the mode", "", 1),
        ("varies", "not reached", "", 2),
        ("no variation seen", "no variation seen", "", 2),
    ],
)
def test_exit_status(planted, outcome, expected, status, script):
    names = script("sweep_record")
    records = [names.Record(names.PLANTED, "", "", planted), names.Record("op", "", "", outcome, expected)]
    assert script("sweep").report(records) == status


def test_variation_that_was_seen_outlives_a_crash(script):
    assert script("sweep_record").Record("op", "", "", "varies").stopped("crashed", "").outcome == "varies"


def only_under_the_flag(error):
    def call(x):
        if torch.are_deterministic_algorithms_enabled():
            raise error
        return x * 2

    return call


@pytest.mark.parametrize(
    ("fn", "large", "outcome"),
    [
        (torch.exp, True, "no variation seen"),
        (torch.exp, False, "could not be enlarged"),
        (only_under_the_flag(RuntimeError("op does not have a deterministic implementation")), True, "refused"),
        (only_under_the_flag(TypeError("a bug of ours")), True, "breaks under the mode"),
        (torch.inverse, True, "could not run"),
        (lambda x: x[:0], True, "could not run"),
    ],
)
def test_outcome(fn, large, outcome, probed):
    assert probed(lambda _: [(forward(fn, torch.ones(3)), large)]).outcome == outcome


def test_a_broken_device_ends_the_worker(probed, script, monkeypatch):
    def assertion(*_, **__):
        raise RuntimeError("CUDA error: device-side assert triggered")

    call = forward(assertion, torch.ones(3))
    monkeypatch.setattr(torch, "ones", assertion)
    with pytest.raises(script("sweep_worker").Poisoned, match="device-side assert"):
        probed(lambda _: [(call, True)])


def enlarged(script, fn, *args, **kwargs):
    op = type("Op", (), {"full_name": "op", "__call__": staticmethod(fn)})()
    return list(script("sweep_opinfo").variants(op, (args, kwargs), ELEMENTS, 0))


def test_enlarged_indices_collide_and_values_differ(script):
    source = torch.randn(5, 3, requires_grad=True)
    found = enlarged(script, torch.index_add, torch.randn(4, 3), 0, torch.tensor([0, 1, 2, 3, 1]), source)
    assert all(large and call.backward for call, large in found)
    _, _, index, source = max((call.args[0] for call, _ in found), key=lambda args: len(args[2]))
    assert source.numel() > ELEMENTS / 2
    assert index.unique().tolist() == [0, 1, 2, 3]
    assert len(source.unique()) > source.numel() / 2


def test_a_scan_gets_a_lone_row(script):
    shapes = [call.args[0][0].shape for call, _ in enlarged(script, torch.cumsum, torch.randn(5, 5, 5), 1)]
    assert any(shape.numel() == shape[1] > ELEMENTS / 2 for shape in shapes)


def test_growth_stops_before_an_output_is_vast(script):
    found = enlarged(script, torch.outer, torch.randn(3), torch.randn(3))
    assert found and all(call.args[0][0].numel() < ELEMENTS / 8 for call, _ in found)


def test_a_sample_that_cannot_grow_is_probed_as_it_is(script):
    ((call, large),) = enlarged(script, torch.reshape, torch.randn(2, 3), (6,))
    assert not large and call.args[0][0].shape == (2, 3)


def test_an_op_that_varies_only_when_large_is_caught(script, probed):
    noise = iter(range(10**6))

    def planted(x):
        return x + (next(noise) if x.numel() > ELEMENTS / 2 else 0)

    record = probed(lambda _: enlarged(script, planted, torch.randn(5, 5)))
    assert record.outcome == "varies"
    assert record.largest_input > ELEMENTS / 2


def test_the_extra_calls_can_be_built(script):
    lacking = []
    for name, build in script("sweep_extra").CALLS.items():
        try:
            assert callable(build(RandomDraw(device=torch.device("cpu"), scale=1 / 256)).fn)
        except Unavailable:
            lacking.append(name)
    assert lacking == ["sparse semi-structured, CUSPARSELT", "sparse semi-structured, CUTLASS"]
