"""`ProductKernel` keeps `wgmma` and `tcgen05` out through switches of Triton's, which a new release could drop."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SCRIPT = """
import torch
from samebits.ops.sequence.kernels.recurrent_forward import chunk_inverses as kernel
from tests.ops.compile_ahead import compile_launch

half, single = torch.zeros(1, dtype=torch.bfloat16), torch.zeros(1)
args = [half, single.long(), single, single, half, 1, 1, 1, 1, 64, 64, 6]

def has(instruction, target):
    return instruction in compile_launch(kernel.jit, args, kernel.tensors, kernel.variables, 4, target).asm["ptx"]

with kernel.compiling():
    print(has("wgmma", "sm_90"), has("tcgen05", "sm_100"))
print(has("wgmma", "sm_90"), has("tcgen05", "sm_100"))
"""


def test_our_products_avoid_wgmma_and_tcgen05_and_leave_them_to_others():
    env = {**os.environ, "TRITON_INTERPRET": "0"}
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=env, cwd=root, capture_output=True, text=True)
    assert done.stdout.split() == ["False", "False", "True", "True"], done.stderr
