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
# Hopper has a file of its own, since it takes as long as all of these.
EXTENTS = {
    "sm_75": "kernels",
    "gfx942": "kernels",
    "sm_80": "particular",
    "sm_100": "particular",
    "sm_120": "particular",
}


def check(target, extent, share=0, shares=1):
    from tests.ops.compile_ahead import is_wanted

    done = subprocess.run(
        [sys.executable, "-m", "tests.ops.compile_ahead", target, extent, str(share), str(shares)],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report.pop("_control") == ["float atomic", "older is not carried round its loop"]
    assert report.pop("_uncarried") == []
    assert report == {kernel.jit.fn.__name__: [] for kernel in kernel_names() if is_wanted(kernel, target, extent)}


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("target", EXTENTS)
def test_no_float_atomics_or_inexact_instructions(target, pytestconfig):
    check(target, "launches" if pytestconfig.getoption("every_launch") else EXTENTS[target])
