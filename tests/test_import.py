import subprocess
import sys

import samebits

SNAPSHOT = """
import os, random, sys, threading, warnings

def snapshot():
    hooks = (os.listdir, os.scandir, random.Random.seed, threading.Thread.start, sys.excepthook)
    return dict(os.environ), random.getstate(), list(sys.meta_path), list(sys.path), hooks
"""


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_changes_nothing_and_loads_no_torch():
    python(
        SNAPSHOT
        + """
before = snapshot(), list(warnings.filters)
import samebits, samebits.formats.report
assert (snapshot(), warnings.filters) == before
assert not {"torch", "numpy"} & set(sys.modules)
"""
    )


def test_loading_the_mode_does_not_enter_it_and_entering_loads_no_samples():
    python(
        SNAPSHOT
        + """
import torch
before = snapshot(), torch.initial_seed()
from samebits import reproducible, is_enabled, rng_state, SeededDataset
assert (snapshot(), torch.initial_seed()) == before
assert not is_enabled() and not torch.are_deterministic_algorithms_enabled()
with reproducible():
    assert "samebits.ops.pooling.ops" in sys.modules
    assert not [name for name in sys.modules if name.startswith("samebits.ops") and "samples" in name]
"""
    )


def test_help_loads_no_torch():
    shown = python("""
import sys
from samebits.cli import main
for arguments in (["--help"], *([name, "--help"] for name in main.commands)):
    main(arguments, standalone_mode=False)
assert not {"torch", "numpy"} & set(sys.modules)
""")
    assert "(SCRIPT | -m MODULE | -- PROGRAM)" in shown


def test_every_public_name_loads():
    assert {"reproducible", "set_seed", "is_enabled"} <= set(samebits.__all__)
    assert all(getattr(samebits, name) is not None for name in samebits.__all__)
