"""Tier 3: every kernel compiles for each architecture, into code with nothing that could move a bit."""

import json
import os
import pkgutil
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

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
    from samebits.ops._core import kernels
    from samebits.ops._core.kernels.launch import Kernel

    unreached = () if find_spec("torchvision") else ("roi", "roi_gather", "deform")
    names = [module.name for module in pkgutil.iter_modules(kernels.__path__) if module.name not in unreached]
    modules = [import_module(f"samebits.ops._core.kernels.{name}") for name in names]
    return [(name, value) for module in modules for name, value in vars(module).items() if isinstance(value, Kernel)]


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
