"""Whole trainings end in the stored digests, on every CPU and GPU."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

from samebits.runtime import usage
from samebits.version import NUMERICS_VERSION
from tests.harness import instruction_sets
from tests.models import trainings
from tests.models.trainings import EPOCHS, NAMES, Training, level, recipe_of, release_of

STORED = json.loads(trainings.STORED.read_text())
REMAKE = "`python -m tests.models.trainings --write` stores new digests"
thorough, gpu = pytest.mark.thorough, pytest.mark.gpu


def require(name):
    if package := recipe_of(name).package:
        pytest.importorskip(package)
    return name


def train(name, device="cpu", threads=1):
    before = usage.ran()
    with level(threads):
        training = Training(require(name), device).run()
    assert {"mm", "random"} <= set(usage.ran() - before) and len(training.losses) == 20
    return training.digest()


on_this_cpu = cache(train)


def other_release(name):
    package = recipe_of(name).package
    if package and release_of(package) != (stored := STORED["releases"][package]):
        return f"{package} {release_of(package)}, and the digest was made with {stored}"
    return None


def expected(name):
    """Another release of a library may hold another model, which must still not depend on the hardware."""
    return on_this_cpu(name) if other_release(require(name)) else STORED["digests"][name]


def in_a_process(names, *options, **variables):
    command = [sys.executable, "-m", "tests.models.trainings", *options, *map(require, names)]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", NAMES)
def test_the_digest_is_the_stored_one(name):
    assert STORED["numerics_version"] == NUMERICS_VERSION, REMAKE
    if on_this_cpu(name) != STORED["digests"][name] and (release := other_release(name)):
        pytest.skip(f"NOT CHECKED: the bits differ, but this is {release}. If its model changed, {REMAKE}")
    assert on_this_cpu(name) == STORED["digests"][name], f"it was made on {STORED['made_on']}"


@gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_gpu_gives_the_cpus_digest(name):
    assert train(name, "cuda") == expected(name)


@gpu
def test_without_the_level_a_gpu_does_not():
    assert Training("lstm-float32", "cuda").run().digest() != Training("lstm-float32").run().digest()


@pytest.mark.parametrize("name", [x if x == "gat-float32" else pytest.param(x, marks=thorough) for x in NAMES])
def test_two_threads_give_the_same_digest(name):
    assert train(name, threads=2) == expected(name)


@pytest.mark.skipif(len(instruction_sets()) < 2, reason="this CPU has one instruction set")
@pytest.mark.parametrize(
    ("instructions", "names"),
    [
        pytest.param("default", ["lstm-float32"], marks=thorough, id="one"),
        *(pytest.param(name.lower(), NAMES, marks=thorough, id=name) for name in instruction_sets()[:-1]),
    ],
)
def test_another_instruction_set_gives_the_same_digests(instructions, names):
    assert in_a_process(names, ATEN_CPU_CAPABILITY=instructions) == {name: expected(name) for name in names}


@thorough
@pytest.mark.skipif(len(instruction_sets()) < 2, reason="this CPU has one instruction set")
def test_without_the_level_every_digest_depends_on_the_instruction_set():
    usual, other = in_a_process(NAMES, "--stock"), in_a_process(NAMES, "--stock", ATEN_CPU_CAPABILITY="default")
    assert [name for name in NAMES if usual[name] == other[name]] == []


def resumed(name, path, first, second):
    with level(threads=2):
        Training(require(name), first).run(EPOCHS // 2).save(path)
    with level(threads=1):
        return Training(name, second).load(path).run(EPOCHS // 2).digest()


@pytest.mark.parametrize("name", ["lstm-float32", pytest.param("llama-bfloat16", marks=thorough)])
def test_a_checkpoint_resumes_on_other_threads(name, tmp_path):
    assert resumed(name, tmp_path / "checkpoint.pt", "cpu", "cpu") == expected(name)


@thorough
def test_a_checkpoint_resumes_on_another_instruction_set(tmp_path):
    name, path = require("gpt2-bfloat16"), tmp_path / "checkpoint.pt"
    code = "from tests.models.trainings import *\nwith level(): Training({!r}).run(EPOCHS // 2).save({!r})"
    environ, root = os.environ | {"ATEN_CPU_CAPABILITY": "default"}, Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", code.format(name, str(path))], cwd=root, env=environ, check=True)
    with level():
        assert Training(name).load(path).run(EPOCHS // 2).digest() == expected(name)
        forgetful = Training(name).load(path)
        torch.manual_seed(0)
        assert forgetful.run(EPOCHS // 2).digest() != expected(name)


@gpu
@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")], ids="-to-".join)
@pytest.mark.parametrize("name", ["resnet18-float32", "llama-bfloat16", "gat-float32"])
def test_a_checkpoint_resumes_on_the_other_device(name, devices, tmp_path):
    assert resumed(name, tmp_path / "checkpoint.pt", *devices) == expected(name)


def test_a_digest_is_rewritten_only_for_a_new_release_or_numerics_version(monkeypatch, tmp_path):
    monkeypatch.setattr(trainings, "STORED", path := tmp_path / "trainings.json")
    monkeypatch.setattr(trainings, "release_of", lambda package: "1")
    trainings.write({"gpt2-float32": "a", "lstm-float32": "a"}, "cpu")
    with pytest.raises(SystemExit, match=r"gpt2-float32.*raise NUMERICS_VERSION"):
        trainings.write({"gpt2-float32": "b", "lstm-float32": "a"}, "cpu")
    monkeypatch.setattr(trainings, "release_of", lambda package: "2")
    with pytest.raises(SystemExit, match="lstm-float32"):
        trainings.write({"gpt2-float32": "b", "lstm-float32": "b"}, "cpu")
    trainings.write({"gpt2-float32": "b", "lstm-float32": "a"}, "cpu")
    assert json.loads(path.read_text())["digests"]["gpt2-float32"] == "b"
