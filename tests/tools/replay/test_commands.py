"""Fresh processes, the real sandbox, and other people's frameworks."""

from pathlib import Path

import pytest

from tests.recordings import line_of
from tests.tools.replay.running import LOOP, PRELOADED, SCRIPTS, Tools, command, saved

FRAMEWORKS = SCRIPTS / "frameworks.py"
pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def libraries():
    with Tools(*PRELOADED, "lightning") as tools:
        yield tools


def test_files_stay_as_they_are_and_the_debugger_stops_at_the_op(forks):
    forks.record("--snapshot", "nonfinite", LOOP, "exp")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    asked = "p 'found', op_inputs[0].max().item(), op_outputs[0].max().item(), x.shape\ncontinue\n"
    said = command("replay", "--pdb", "trace", LOOP, "exp", stdin=asked).stdout
    assert f"{LOOP}({line_of('exp', LOOP)})forward()" in said and "('found', 100.0, inf, torch.Size([8, 4]))" in said
    assert Path("log.txt") in before
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


def test_under_torchrun_with_exact_reductions():
    words = "--", "torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2", LOOP, "ddp", "sqrt"
    command("record", "-o", "trace", "--level", "step", "--reproducible", "--snapshot", "nonfinite", *words)
    said = command("replay", "trace", *words).stdout
    assert "on 2 ranks" in said and "(SqrtBackward0) in DistributedDataParallel.module on rank 1" in said


def test_lightning(libraries):
    libraries.run_alone(FRAMEWORKS, "lightning", "callback")
    assert saved() == [(2, "step"), (4, "nonfinite")]
    found = libraries.replayed("--step", "2", "trace", FRAMEWORKS, "lightning", "callback")
    assert (found["verdict"], found["same_update"]) == ("identical", True)
    found = libraries.replayed("trace", FRAMEWORKS, "lightning", "callback")
    assert (found["step"], found["first_nonfinite"]["line"]) == (4, line_of("divide", FRAMEWORKS))
    assert [(row["batch"], row["row"], row["measure"]) for row in found["rows"]] == [(1, 1, "loss")]


@pytest.mark.parametrize("words", [["callback"], ["bf16"]])
def test_the_trainer(libraries, words):
    if "callback" in words:
        libraries.run_alone(FRAMEWORKS, "trainer", *words)
    else:
        libraries.record("--snapshot", "5", FRAMEWORKS, "trainer", *words)
    found = libraries.replayed("trace", FRAMEWORKS, "trainer", *words)
    assert (found["verdict"], found["step"], found["same_update"]) == ("identical", 5, True)


def test_a_compiled_model(forks):
    found = forks.both("4", "nanogpt", "compile", script=FRAMEWORKS)
    assert (found["verdict"], found["same_update"]) == ("identical", True)
