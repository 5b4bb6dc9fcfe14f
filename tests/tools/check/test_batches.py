"""`samebits check --vary batch`, whose runs are forks here."""

import json
from pathlib import Path

import pytest

from tests.recordings import line_of
from tests.tools.check.forking import Forks

SCRIPT = Path(__file__).parent / "scripts" / "batches.py"


@pytest.fixture(scope="module")
def forks():
    with Forks("samebits.tools.record.batch.script", "torch._dynamo") as forks:
        yield forks


@pytest.fixture
def check(forks, monkeypatch, tmp_path):
    def check(name, *options, as_json=True):
        monkeypatch.chdir(tmp_path)
        words = ["--vary", "batch", "--runs", 2, *options, *["--json"] * as_json, SCRIPT, name]
        done = forks.check(*words, PYTHONHASHSEED="0")
        if not as_json:
            return done.stdout
        found = json.loads(done.stdout)
        assert done.exit_code == ["identical", "different", "inconclusive"].index(found["verdict"])
        return found

    return check


def named(found):
    cause = found["cause"]
    assert cause["confirmed"] and cause["file"] == str(SCRIPT), found
    return cause["kind"], cause["op"].split(".")[1], found["first_difference"]["module"], cause["line"]


@pytest.mark.parametrize(("name", "op", "module"), [("products", "addmm", "Sequential.0"), ("loose_product", "mm", "")])
def test_a_product_is_named_and_the_level_cures_it(check, name, op, module):
    found = check(name)
    assert named(found) == ("batch", op, module, line_of(name, SCRIPT))
    assert "--across batches" in found["cause"]["advice"] and "batch" in found["varied"]
    assert found["rerun"] == {
        "command": "samebits run --across batches",
        "verdict": "identical",
        "summary": "identical",
    }
    cured = check(name, "--across", "batches")
    assert cured["verdict"] == "identical" and "batch" in cured["varied"] and "batch" not in cured["not_varied"]


@pytest.mark.parametrize("name", ["keywords", "one_row"])
def test_the_text_has_the_line_and_says_when_the_level_is_no_cure(check, name):
    text = check(name, as_json=False)
    assert text.startswith("DIFFERENT from step 0: a row's result depends on its batch, at aten.mul.Tensor in Rounds\n")
    assert text.count("DIFFERENT") == 1 and f"batches.py:{line_of('rounded', SCRIPT)} ran aten.mul.Tensor" in text
    assert "Rerun under `samebits run --across batches`: still different" in text


@pytest.mark.parametrize(
    ("name", "kind", "op", "module", "mark"),
    [
        ("batch_norm", "batch_mixing", "native_batch_norm", "Sequential.1", "trained"),
        ("dropout", "batch_draws", "bernoulli_", "Sequential.1", "trained"),
        ("centred", "batch_mixing", "mean", "Sequential.0", "centred"),
    ],
)
def test_what_no_level_cures_is_told_from_rounding_and_the_script_runs_on_unchanged(
    check, tmp_path_factory, name, kind, op, module, mark
):
    found = check(name, "--keep", kept := tmp_path_factory.mktemp("kept"))
    assert named(found) == (kind, op, module, line_of(mark, SCRIPT))
    assert found["rerun"] is None and "across" not in found["cause"]["advice"]
    logs = [log.read_text() for log in kept.glob("*/run*/output.log")]
    assert len(logs) == 3 and len(set(logs)) == 1 and logs[0]


@pytest.mark.parametrize(
    ("name", "verdict", "said"),
    [
        ("sequence_first", "identical", "1 model call tried"),
        ("graph", "identical", "Graph raised IndexError on another batch, so its ops"),
        ("either_dimension", "inconclusive", "mixes dimension 0 and not dimension 1"),
        ("unexplained", "inconclusive", "CentredByNumPy gave other results in another batch"),
        ("no_rows", "inconclusive", "no model or op could be run on another batch"),
    ],
)
def test_it_says_what_was_compared(check, name, verdict, said):
    found = check(name)
    assert found["verdict"] == verdict and said in " ".join([found["summary"], *found["notes"]]), found
    assert ("batch" in found["varied"]) == (verdict == "identical")
