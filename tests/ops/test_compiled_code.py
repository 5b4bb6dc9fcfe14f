"""Tier 3: every kernel compiles for each architecture, into code with nothing that could move a bit."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.samples import kernel_names

pytest.importorskip("triton")

# `make compile` takes every launch for every target. The extents are those of `compile_ahead`.
EXTENTS = {
    "sm_90": "launches",
    "sm_75": "kernels",
    "gfx942": "kernels",
    "sm_80": "particular",
    "sm_100": "particular",
    "sm_120": "particular",
}


def every_kernel():
    return [(name.partition(".")[0], kernel) for kernel, name in kernel_names().items()]


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("target", EXTENTS)
def test_no_float_atomics_or_inexact_instructions(target, pytestconfig):
    from tests.ops.compile_ahead import is_wanted

    extent = "launches" if pytestconfig.getoption("every_launch") else EXTENTS[target]
    done = subprocess.run(
        [sys.executable, "-m", "tests.ops.compile_ahead", target, extent],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report.pop("_control") == ["float atomic", "older is not carried round its loop"]
    assert report.pop("_uncarried") == []
    assert report == {name: [] for name, kernel in every_kernel() if is_wanted(kernel, target, extent)}
