"""Tier 3: every kernel compiles for each architecture, into code with nothing that could move a bit."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.samples import kernel_names

pytest.importorskip("triton")

# `make compile` takes every launch for every target. The extents are those of `compile_ahead`.
# Hopper has a file of its own, which CI runs.
EXTENTS = {
    "sm_75": "kernels",
    "gfx942": "particular",
    "sm_80": "particular",
    "sm_100": "particular",
}
# The compiler spends a tenth of its time in malloc, less if that keeps what was freed.
MALLOC = {"GLIBC_TUNABLES": "glibc.malloc.top_pad=67108864:glibc.malloc.tcache_count=4000:glibc.malloc.mxfast=0"}


@cache
def compile_ahead(*extents, line_info):
    """Line numbers change no instruction, so only `make compile` spends time on them."""
    switches = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "0" if line_info else "1"}
    return subprocess.run(
        [sys.executable, "-m", "tests.ops.compile_ahead", *map("=".join, extents)],
        env=os.environ | MALLOC | switches,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )


def check(target, extents, config):
    """The targets in `extents` share a process, which takes as long to start as a small one does to compile."""
    from tests.ops.compile_ahead import is_wanted

    if every_launch := config.getoption("every_launch"):
        extents = {target: "launches"}
    done = compile_ahead(*extents.items(), line_info=every_launch)
    assert done.returncode == 0, done.stderr
    report, extent = json.loads(done.stdout)[target], extents[target]
    assert report.pop("_control") == ["float atomic", "older is not carried round its loop"]
    if target == "sm_90":
        assert [name.split(".")[0] for name in report.pop("_undefined")] == ["div", "ex2", "math", "mma"]
    assert report.pop("_uncarried") == []
    assert report == {kernel.jit.fn.__name__: [] for kernel in kernel_names() if is_wanted(kernel, target, extent)}


@pytest.mark.thorough
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("target", [*EXTENTS, "sm_120"])
def test_no_float_atomics_or_inexact_instructions(target, pytestconfig):
    if target not in EXTENTS and not pytestconfig.getoption("every_launch"):
        pytest.skip("it has sm_80's products and shared memory; `make compile` takes it")
    check(target, EXTENTS, pytestconfig)
