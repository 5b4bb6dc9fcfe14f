import re
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

DEMO = Path(__file__).parents[2] / "examples" / "gnn_demo.py"


@pytest.mark.skipif(not (find_spec("torch_geometric") and find_spec("sklearn")), reason="needs the `demo` extra")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_plain_runs_differ_and_samebits_runs_agree(device):
    done = subprocess.run([sys.executable, DEMO, "--device", device, "--steps", "40"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = re.findall(r"^(plain|samebits) \d +([0-9a-f]{16}) +([\d.]+)%", done.stdout, re.MULTILINE)
    assert [variant for variant, _, _ in rows] == ["plain", "samebits"] * 2
    assert rows[0][1] != rows[2][1]
    assert rows[1][1] == rows[3][1]
    assert all(float(accuracy) > 90 for _, _, accuracy in rows)
    assert "Without samebits: DIFFERENT" in done.stdout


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
