"""`samebits catalog` and `samebits probe`."""

import itertools
import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pkgutil import resolve_name

import pytest
import torch
from click.testing import CliRunner

from samebits import catalog
from samebits.cli import main, surveys
from samebits.ops._core.calls import forward
from samebits.tools.probe.survey import jobs

QUICK = ["--device", "cpu", "--runs", "2"]


def samebits(*words):
    return CliRunner().invoke(main, words)


@pytest.fixture
def in_process(monkeypatch):
    class Inline:
        def call(self, function, *args):
            return resolve_name(function)(*args)

        def stop(self):
            pass

    monkeypatch.setattr(surveys, "Worker", Inline)


def test_looking_up_loads_no_torch():
    code = """
import sys
from samebits.cli import main
for words in ([], ["F.interpolate"], ["torch.mv", "--json"], ["nope"]):
    main(["catalog", *words], standalone_mode=False)
assert not {"torch", "numpy"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_listing_has_every_entry_and_fits_a_terminal():
    lines = samebits("catalog").stdout.splitlines()
    assert sorted(line.split()[0] for line in lines if line.startswith(" ")) == sorted(
        x.name for x in catalog.entries()
    )
    assert max(map(len, lines)) <= 120


def test_an_entry_in_words_and_as_json():
    entry = catalog.find("scatter_add")[0]
    shown = " ".join(samebits("catalog", "aten.scatter_add_").stdout.split())
    assert all(part in shown for part in (entry.why, entry.flag, entry.path, f"{entry.costs[0].ratio:.2f}x"))
    (found,) = json.loads(samebits("catalog", "scatter_add", "--json").stdout)["entries"]
    assert (found["owner"], found["costs"][0]["ratio"]) == ("samebits", entry.costs[0].ratio)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["catalog", "index_ad", "--json"], "Did you mean index_add"),
        (["probe", "index_ad"], "Did you mean index_add"),
        (["catalog", "--runs", "5"], "--runs is for probing; add --measure"),
        (["probe", "put", "--runs", "1"], "1 is not in the range"),
        (["probe"], "Missing argument 'OP'"),
    ],
)
def test_bad_arguments(words, message):
    done = samebits(*words)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr


def test_measuring_prints_one_document_and_a_progress_bar_on_the_terminal():
    ours, terminal = pty.openpty()
    command = [sys.executable, "-m", "samebits", "catalog", "torch.mv", "--measure", "--json", *QUICK]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as run:
        os.close(terminal)
        drawn = b""
        with open(ours, "rb", buffering=0) as screen, suppress(OSError):  # Linux ends a terminal with an error.
            while chunk := screen.read(4096):
                drawn += chunk
        found = json.load(run.stdout)
    assert run.returncode == 0
    assert b"sparse_mm" in drawn and b"50%" in drawn
    assert not found["machine"]["gpu"]
    assert [(each["name"], each["mode"]["distinct"]) for each in found["findings"]] == [("sparse_mm", 1), ("matmul", 1)]


@pytest.mark.usefixtures("in_process")
class TestVerdicts:
    def test_a_control_that_did_not_vary_is_not_a_disagreement(self):
        done = samebits("catalog", "cumprod", "--measure", *QUICK)
        assert (done.exit_code, done.stderr) == (0, "")
        assert "cumprod 1/2 1/2 not seen" in " ".join(done.stdout.split())
        assert "says nothing about the GPU kernels" in done.stdout

    def test_probe_shows_its_controls(self):
        done = samebits("probe", "put", *QUICK)
        assert done.exit_code == 0
        for part in ("Under the mode: no variation seen in 2", "Control, by default", "planted noise: seen", "put/"):
            assert part in done.stdout

    @pytest.mark.parametrize("command", [["probe"], ["catalog", "--measure"]])
    def test_variation_under_the_mode_exits_with_1(self, command, monkeypatch):
        calls = itertools.count()
        monkeypatch.setattr(jobs, "call_for", lambda _, draw: forward(lambda x: x + next(calls), draw.values(3)))
        done = samebits(*command, "put", *QUICK)
        assert done.exit_code == 1
        assert "disagrees" in done.stdout

    def test_a_listed_refusal_fits_the_catalog_but_is_no_safe_op(self):
        assert samebits("catalog", "quantized_resize", "--measure", *QUICK).exit_code == 0
        assert samebits("probe", "quantized_resize", *QUICK).exit_code == 1

    def test_an_op_that_needs_a_gpu_cannot_be_told(self):
        done = samebits("probe", "F.scaled_dot_product_attention", *QUICK)
        assert done.exit_code == 2
        assert "skipped; needs a GPU" in done.stdout

    def test_a_missing_gpu_is_named(self, monkeypatch):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        done = samebits("probe", "put", "--device", "cuda")
        assert done.exit_code == 2
        assert "PyTorch sees no GPU" in done.stderr


def test_across_batches_lists_our_entries_and_every_group():
    listed = samebits("catalog", "--across", "batches").output
    assert all(f"  {entry.name} " in listed for entry in catalog.entries("batches"))
    assert all(group.why in listed and group.ops[-1] in listed for group in catalog.groups())
    printed = json.loads(samebits("catalog", "--across", "batches", "--json").output)
    assert (len(printed["entries"]), len(printed["groups"])) == (len(catalog.entries("batches")), len(catalog.groups()))


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("torch.linalg.svd", "one matrix at a time"),
        ("torch.amax", "Safe: exact"),
        ("F.gelu", "elementwise on a GPU (CUDA;"),
        ("aten._scaled_mm.default", "Refused: low precision"),
        ("aten.gelu_backward", "Outside the promise: gradients"),
        ("torch.ops.quantized.linear_dynamic", "Refused: low precision"),
        ("torch.kron", "made of other ops"),
    ],
)
def test_across_batches_describes_one_op(name, said):
    done = samebits("catalog", "--across", "batches", name)
    assert said in done.output and done.exit_code == 2 * (name == "torch.kron")


@pytest.mark.usefixtures("in_process")
def test_measuring_across_batches_moves_rows(monkeypatch):
    words = ("catalog", "cdist", "--measure", "--across", "batches", "--device", "cpu")
    done = samebits(*words)
    assert done.exit_code == 0 and "agrees     a row's bits change at the default level" in done.output
    assert "leave out --runs" in samebits(*words, "--runs", "3").output
    monkeypatch.setattr(jobs, "differences", lambda call: ["first row"])
    done = samebits(*words)
    assert done.exit_code == 1 and "across batches: first row" in done.output
