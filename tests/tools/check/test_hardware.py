"""`samebits check --vary hardware`, whose runs are forks here."""

import json
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from samebits.tools.check import hardware
from tests.harness import instruction_sets
from tests.recordings import line_of
from tests.tools.check.forking import Forks

SCRIPT = Path(__file__).parent / "scripts" / "hardware.py"
x86 = pytest.mark.skipif("AVX2" not in instruction_sets(), reason="needs AVX2")


@pytest.fixture(scope="module")
def forks():
    with Forks("torch._dynamo") as forks:
        yield forks


@pytest.fixture
def check(forks, monkeypatch, tmp_path):
    def check(name, *options):
        monkeypatch.chdir(tmp_path)
        done = forks.check("--vary", "hardware", "--runs", 2, "--json", *options, SCRIPT, name, PYTHONHASHSEED="0")
        return json.loads(done.stdout)

    return check


@pytest.fixture
def pretended(monkeypatch):
    """A machine with a GPU, whose parts only the script knows of. Real ones each take a new import of torch."""
    parts = zip(hardware.parts({"device_name": "a GPU"}), ["torch", "numpy", "glibc", "gpu"], strict=True)
    pretended = [part._replace(variables={"SAMEBITS_TEST_PART": name}) for part, name in parts]
    monkeypatch.setattr(hardware, "parts", lambda machine: pretended)


def causes(found):
    assert all(cause["confirmed"] for cause in found["causes"]), found
    return [(cause["kind"], cause["line"]) for cause in found["causes"]]


@pytest.mark.thorough
@pytest.mark.usefixtures("pretended")
def test_the_part_that_differs_is_named_and_a_script_may_need_its_gpu(check):
    found = check("pretends")
    assert causes(found) == [("outside_torch", line_of("pretends", SCRIPT))] and found["rerun"] is None
    assert "NumPy or its BLAS" in found["cause"]["summary"]
    assert "Without a GPU the script exited with status 1, so the device was not varied." in found["notes"]


@pytest.mark.usefixtures("pretended")
def test_a_copy_that_only_one_device_needs_is_no_difference(check):
    found = check("copies")
    assert found["verdict"] == "identical" and found["varied"] == ["hardware"], found
    assert "hardware" not in found["not_varied"] and "the CPU in place of the GPU" in found["notes"][-1]


@x86
@pytest.mark.thorough
def test_an_op_of_torch_is_named_and_the_level_cures_it(check):
    found = check("torch")
    assert causes(found) == [("hardware", line_of("torch", SCRIPT))]
    assert found["rerun"] == {"command": hardware.REMEDY, "verdict": "identical", "summary": "identical"}
    assert check("torch", "--across", "hardware")["verdict"] == "identical"


@x86
@pytest.mark.thorough
@pytest.mark.parametrize(("name", "who"), [("numpy", "NumPy or its BLAS"), ("math", "the C library's math")])
def test_under_the_level_it_names_what_is_computed_outside_torch(check, name, who):
    if name == "math" and platform.libc_ver()[0] != "glibc":
        pytest.skip("needs glibc")
    found = check(name, "--across", "hardware")
    assert causes(found) == [("outside_torch", line_of(name, SCRIPT))] and who in found["cause"]["summary"]


@pytest.mark.gpu
def test_the_cpu_takes_the_gpus_place(tmp_path):
    script = Path(__file__).parents[3] / "examples" / "any_hardware.py"
    for options, verdict in ([], "different"), (["--across", "hardware"], "identical"):
        command = [sys.executable, "-m", "samebits", "check", "--vary=hardware", "--runs=2", "--json", *options]
        done = subprocess.run([*command, script, "--train"], cwd=tmp_path, capture_output=True, text=True)
        found = json.loads(done.stdout)
        assert found["verdict"] == verdict, found
    assert "the CPU in place of the GPU" in " ".join(found["notes"])
