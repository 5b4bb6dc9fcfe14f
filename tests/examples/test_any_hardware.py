import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import instruction_sets

DEMO = Path(__file__).parents[2] / "examples" / "any_hardware.py"


@pytest.mark.skipif("AVX2" not in instruction_sets(), reason="needs AVX2")
@pytest.mark.parametrize("gpus", [pytest.param(0, marks=pytest.mark.thorough), pytest.param(1, marks=pytest.mark.gpu)])
def test_plain_runs_differ_and_those_at_the_level_agree(gpus, monkeypatch):
    if not gpus:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    printed = subprocess.run([sys.executable, DEMO], stdout=subprocess.PIPE, text=True, check=True).stdout
    print(printed)
    assert f"Distinct results: {2 + gpus} without samebits, and 1 with it." in printed
    assert max(map(float, re.findall(r"loss ([\d.]+)", printed))) < 1
