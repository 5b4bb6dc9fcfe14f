import itertools
import re
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.tools.check.forking import Forks

DEMO = Path(__file__).parents[2] / "examples" / "gnn_demo.py"


@pytest.mark.thorough
@pytest.mark.skipif(not (find_spec("torch_geometric") and find_spec("sklearn")), reason="needs the `demo` extra")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_plain_runs_differ_and_samebits_runs_agree(device, monkeypatch, capsys, tmp_path):
    numbers, log = itertools.count(1), tmp_path / "output.log"

    def run(command, env, **options):
        """Imports take most of a run's time, so on the CPU only the last is a fresh process."""
        if device == "cuda" or next(numbers) == 4:
            return subprocess.run(command, env=env, **options)
        status = forks.run(command, env, log)
        sys.stderr.write(log.with_suffix(".err").read_text())
        return subprocess.CompletedProcess(command, status, log.read_bytes())

    main = runpy.run_path(str(DEMO))["main"]
    main.__globals__["subprocess"] = SimpleNamespace(run=run, PIPE=subprocess.PIPE)
    monkeypatch.setattr(sys, "argv", [str(DEMO), "--device", device, "--steps", "40"])
    with Forks(*filter(find_spec, ["torch._dynamo", "sklearn.datasets", "transformers"])) as forks:
        assert main() == 0
    printed = capsys.readouterr().out
    rows = re.findall(r"^(plain|samebits) \d +([0-9a-f]{16}) +([\d.]+)%", printed, re.MULTILINE)
    assert [variant for variant, _, _ in rows] == ["plain", "samebits"] * 2
    assert rows[0][1] != rows[2][1]
    assert rows[1][1] == rows[3][1]
    assert all(float(accuracy) > 90 for _, _, accuracy in rows)
    assert "Without samebits: DIFFERENT" in printed


@pytest.mark.parametrize(
    ("plain", "ours", "status", "said"),
    [
        ("ab", "cc", 0, "With samebits: the same weights, bit for bit"),
        ("aa", "cc", 0, "it did not show in these runs"),
        ("ab", "cd", 1, "With samebits: DIFFERENT"),
    ],
)
def test_conclusion_follows_the_digests(plain, ours, status, said, capsys):
    runs = [[{"digest": digest, "device": "cpu", "training": 1.0} for digest in pair] for pair in (plain, ours)]
    assert runpy.run_path(str(DEMO))["conclude"](*runs) == status
    assert said in capsys.readouterr().out
