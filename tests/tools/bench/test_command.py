import csv
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import click
import pytest
import torch
from click.testing import CliRunner

from samebits.cli import main
from samebits.errors import SamebitsError
from samebits.tools.bench import files, targets, text
from samebits.tools.bench.results import VARIANTS, Machine, Measurement, Row, Settings
from samebits.tools.bench.runner import Runner
from samebits.tools.bench.worker import Worker

TABLE = Path(__file__).parents[3] / "benchmarks" / "table.py"
SMALL = ["--device", "cpu", "--scale", "0.001", "--budget", "0.001"]
MACHINE = Machine("Some GPU", "2.11.0", "3.6.0", "13.0", "3.12.1", "0.1.0", 1, 1.0, 3000.0, "2026-01-01T00:00:00")
ROW = Row(
    "index_add",
    "sums",
    0.4,
    {
        "default": Measurement("default", ms=2.0, ratio=1.0, distinct=20, runs=20, peak_mib=49.0),
        "flag": Measurement("flag", "raises", message="RuntimeError: refused"),
        "flag_nofill": Measurement("flag_nofill", ms=4.0, ratio=2.0, distinct=3, runs=20),
        "samebits": Measurement(
            "samebits",
            ms=1.0,
            ratio=0.5,
            distinct=1,
            runs=20,
            peak_mib=80.0,
            bandwidth_share=0.6,
            gap_to_default=2e-7,
            mechanisms=["index_add/segment"],
        ),
    },
    verdict="missed",
)


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", *map(str, arguments)])


def table(*arguments):
    return subprocess.run([sys.executable, TABLE, *arguments], capture_output=True, text=True)


def read(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize("option", ["--help", "--list"])
def test_help_and_list_import_no_torch(option):
    command = [sys.executable, "-X", "importtime", "-m", "samebits", "bench", option]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert "torch" not in imported


def test_list():
    assert bench("--list", "csr x csr").output.split() == ["csr", "x", "csr", "sparse", "1.1x"]
    assert len(json.loads(bench("--list", "--json", "--area", "sparse").output)) == 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nope"], "no workload has 'nope' in its name"),
        (["--area", "sparse", "pyg"], "no workload in sparse has 'pyg'"),
        (["--area", "nope"], "no area is called 'nope'; choose from sums, sparse"),
        (["--variants", "default,fast"], "no variant is called 'fast'"),
        (["--scale", "0"], "0 is out of range"),
        (["--budget", "nan"], "nan is out of range"),
    ],
)
def test_bad_arguments(arguments, message):
    result = bench(*arguments)
    assert result.exit_code == 2
    assert message in result.output


def test_json_csv_and_profile(tmp_path):
    path = tmp_path / "new" / "results.csv"
    command = [sys.executable, "-m", "samebits", "bench", "index_add 2Mx8", "csr mv zipf", *SMALL]
    done = subprocess.run([*command, "--json", "--profile", "--csv", path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)["rows"]
    assert [(row["workload"], row["verdict"]) for row in rows] == [
        ("index_add 2Mx8->100k", None),
        ("csr mv zipf", None),
    ]
    assert list(rows[0]["kernels"]) == ["default", "samebits"]
    assert "aten::index_add_" in [kernel["name"] for kernel in rows[0]["kernels"]["default"]]
    lines = read(path)
    assert [line["variant"] for line in lines] == list(VARIANTS) * 2
    assert {(line["status"], line["distinct"], line["torch"]) for line in lines} == {("ok", "1", torch.__version__)}


def test_a_failing_workload_does_not_stop_the_rest(tmp_path, monkeypatch):
    (tmp_path / "torch_geometric.py").write_text("raise ImportError('broken install')")
    monkeypatch.syspath_prepend(tmp_path)
    result = bench("cora", "csr x csr", *SMALL, "--variants", "default", "--profile")
    assert result.exit_code == 2
    assert "default: ImportError: broken install" in result.output
    assert "1 of 2 workloads failed" in result.output
    assert "csr x csr, default:" in result.output


def test_worker_survives_errors_and_restarts_after_a_crash():
    worker = Worker()
    try:
        first = worker.call("os:getpid")
        with pytest.raises(SamebitsError, match="ValueError"):
            worker.call("builtins:int", "x")
        assert worker.call("os:getpid") == first != os.getpid()
        with pytest.raises(SamebitsError, match="died with status 3"):
            worker.call("os:_exit", 3)
        assert worker.call("os:getpid") != first
    finally:
        worker.stop()


@pytest.mark.parametrize("works", [True, False])
def test_worker_is_replaced_only_when_the_device_is_broken(works):
    target, settings, stops = targets.load()[0], Settings(), []
    answers = {"describe_machine": MACHINE, "time_workload": Row.failure(target, settings, "x"), "device_works": works}

    class Scripted:
        def call(self, function, *_):
            return answers[function.split(":")[1]]

        def stop(self):
            stops.append(True)

    assert Runner(settings, Scripted()).time(target).failed
    assert bool(stops) is not works


def test_terminal_line():
    (line,) = text.Table(["index_add"], VARIANTS).lines(ROW)
    wanted = "index_add [20/20] 2.000ms raises [3/20] 2.00x 0.50x 1.000 0.4x missed 60% 2e-07 49/80 index_add/segment"
    assert " ".join(click.unstyle(line).split()) == wanted


def test_json_stays_valid_when_a_kernel_gives_nan():
    row = Row("a", "sums", 1, {"samebits": Measurement("samebits", gap_to_default=float("nan"))})
    assert json.loads(files.as_json(MACHINE, [row]))["rows"][0]["variants"]["samebits"]["gap_to_default"] == "nan"


def test_rows_reach_the_file_at_once_and_make_a_markdown_table(tmp_path):
    path = tmp_path / "results.csv"
    with path.open("w", newline="") as file:
        files.CsvWriter(file, MACHINE).write(ROW)
        lines = table(path).stdout.splitlines()
    assert lines[0] == "Some GPU, torch 2.11.0, Triton 3.6.0, CUDA 13.0. A copy reaches 3000 GB/s."
    assert lines[-1] == (
        "| index_add | 2.000 | 20 in 20 | raises | 2.00x, varies | 0.50x | 0.4x, **missed** | 60% | 49 / 80 |"
    )
    assert "no rows in area 'sparse'" in table(path, "--area", "sparse").stderr
    assert "has no column 'workload'" in table(TABLE).stderr


def test_the_table_can_list_what_was_not_measured(tmp_path):
    path, first = tmp_path / "results.csv", targets.load()[0]
    with path.open("w", newline="") as file:
        files.CsvWriter(file, MACHINE).write(replace(ROW, workload=first.workload))
    rows = table(path, "--all").stdout.splitlines()[4:]
    assert [row.split(" | ")[0][2:] for row in rows] == [target.workload for target in targets.load()]
    assert ["not measured" in row for row in rows] == [False] + [True] * (len(rows) - 1)
    only = table(path, "--all", "--area", "coverage").stdout
    assert "| histc 8M | - | - | - | - | not measured | 1.15x | - | - |" in only
    assert "Some GPU" not in only


@pytest.mark.gpu
def test_gpu_row_has_a_verdict_memory_and_kernels():
    (row,) = json.loads(bench("index_add 2Mx8", "--json", "--profile", "--budget", "0.02").stdout)["rows"]
    default, ours = row["variants"]["default"], row["variants"]["samebits"]
    assert default["distinct"] > 1
    assert ours["distinct"] == 1
    assert ours["gap_to_default"] < 1e-5
    assert ours["peak_mib"] > 3
    assert row["verdict"] in ("met", "missed")
    assert row["kernels"]["default"]
    assert row["kernels"]["samebits"]


def test_a_compiled_row_may_be_the_first_in_its_process():
    code = """
import functools, torch
from samebits.tools.bench import jobs, results, targets
torch.compile = functools.partial(torch.compile, backend="eager")
settings = results.Settings(("default", "samebits"), "cpu", 0.001, 0.001)
row = jobs.time_workload(targets.select(["compiled cumsum"])[0], settings, jobs.describe_machine(settings))
print(*(each.status for each in row.variants.values()))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "ok ok\n"
