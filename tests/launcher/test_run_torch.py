"""The launcher on scripts that import torch. Each such process takes seconds, so each run checks many things."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from samebits.formats import report
from samebits.launcher import like

SCRIPTS = Path(__file__).parent / "scripts"
SAMPLE = Path(__file__).parents[1] / "mode" / "samples" / "report_v1.json"
RUN = ["-m", "samebits", "run"]
TRAIN = SCRIPTS / "train.py"


def python(*arguments, **variables):
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"} | variables
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environ)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    options = ["--seed", "7", "--threads", "1", "--warn-only", "--run-dir", folder]
    variables = {"PYTHONHASHSEED": "12", "CUBLAS_WORKSPACE_CONFIG": ":16:8", "SLURM_ARRAY_TASK_ID": "3"}
    done = python(*RUN, *options, TRAIN, "--spawn", "--unpool", **variables)
    return json.loads(done.stdout), folder


def test_the_script_and_its_workers_are_under_the_mode(first):
    shown, folder = first
    assert shown["workers_in_mode"] and not shown["benchmark"]
    assert shown["own"] == [random.Random(123).random(), np.random.RandomState(123).rand()]
    assert len(set(shown["samples"])) == 12 and len(set(shown["fresh"])) == 4
    # What a seed draws must not change from one release to the next.
    assert shown["fresh"] == [213870093088855964, 3623144165247796760, 4395063344826129533, 0.8521899580955505]
    found = report.read(folder)
    assert (found["seed"], found["hash_seed"], found["threads"], found["launcher"]) == (7, 12, 1, True)
    assert ["unpool" in op for op in found["nondeterministic_ops"]] == [True], "a worker's op is missing"
    assert ["cudnn.benchmark" in text for text in found["warnings"]] == [True]


@pytest.mark.thorough
def test_like_repeats_what_plain_python_does_not(first):
    shown, folder = first
    record = (folder / report.file_name()).read_bytes()
    again = python(*RUN, "--like", folder, "--run-dir", folder, TRAIN, "--spawn", "--unpool", NCCL_PROTO="LL")
    assert (folder / report.file_name()).read_bytes() == record and "repeat1" in again.stderr
    assert report.read(folder / "repeat1")["environment"]["SLURM_ARRAY_TASK_ID"] == "3"
    assert json.loads(again.stdout) == shown
    assert "nondeterministic_ops: that run used" in again.stderr and ": was " not in again.stderr
    plain = json.loads(python(TRAIN).stdout)
    assert all(plain[name][:2] != shown[name][:2] for name in ("samples", "gradient", "fresh"))
    assert plain["vocabulary"] != shown["vocabulary"] and plain["benchmark"]


def test_like_lists_what_it_cannot_match_and_takes_only_listed_variables(first, tmp_path):
    earlier = report.read(first[1]) | {"pytorch_version": "1.0", "hash_seed": None, "cpu_instruction_set": "DEFAULT"}
    earlier["packages"]["left-pad"] = "1.3"
    earlier["at_start"]["tf32"] |= {"float32_matmul_precision": "high", "cuda.matmul": "tf32", "mkldnn.matmul": "tf32"}
    report.write(tmp_path / "earlier.json", earlier)
    done = python(*RUN, "--like", tmp_path / "earlier.json", "--seed", "8", TRAIN)
    for line in ("pytorch_version: was '1.0'", "seed: was 7, is 8", "package left-pad", "hash_seed: it was random"):
        assert line in done.stderr
    assert json.loads(done.stdout)["settings"] == [1, "high", "DEFAULT"]

    earlier["at_start"]["environment"] = {"LD_PRELOAD": "x.so", "MAMBA_DETERMINISTIC": "0", "NCCL_PROTO": "Simple"}
    assert like.variables(earlier, {"HOME": "h", "MKL_CBWR": "AUTO"}) == {"HOME": "h", "NCCL_PROTO": "Simple"}
    assert like.differences(report.read(SAMPLE), report.read(SAMPLE)) == []


def test_a_report_says_only_how_far_the_run_got(tmp_path):
    steps = f"""
cp out/*.json planned.json
{sys.executable} -c pass; cp out/*.json started.json
{sys.executable} -c 'import torch'
"""
    (tmp_path / "steps.sh").write_text(f"cd {tmp_path}{steps}")
    python(*RUN, "--run-dir", tmp_path / "out", tmp_path / "steps.sh")
    found = [report.read(tmp_path / name) for name in ("planned.json", "started.json", "out")]
    assert [(each["launcher"], each["deterministic"], len(each["warnings"])) for each in found] == [
        (False, False, 1),
        (True, False, 0),
        (True, True, 0),
    ]
    assert not any("deterministic" in line for line in like.differences(found[1], found[2]))
    in_array = found[2] | {"at_start": {"environment": {"SLURM_ARRAY_TASK_ID": "3"}}}
    assert like.variables(in_array, {"SLURM_ARRAY_TASK_ID": "4"})["SLURM_ARRAY_TASK_ID"] == "4"


@pytest.mark.thorough
def test_ranks_get_the_mode_and_streams_of_their_own(tmp_path):
    def ranks(folder, *options):
        folder.mkdir()
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
        python(*RUN, "--seed", "4", *options, "--", sys.executable, *torchrun, SCRIPTS / "ranks.py", folder)
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]

    shown = ranks(tmp_path / "a", "--run-dir", tmp_path)
    assert shown == ranks(tmp_path / "b")
    assert all(rank["enabled"] and rank["resumes"] and rank["replays"] and rank["seed"] == 4 for rank in shown)
    assert len({*shown[0]["draws"], *shown[1]["draws"]}) == 32
    for rank in range(2):
        found = report.read(tmp_path / report.file_name(rank))
        assert (found["rank"], found["environment"]["WORLD_SIZE"]) == (rank, "2")
