"""Tier 4 for other people's autotuned kernels: a config too large for the GPU, real timing, and compiled code."""

import pytest
import torch

import samebits
from samebits.formats import report, tuning
from samebits.mode import stack
from samebits.mode.settings import Settings

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.gpu


# The first needs 1 MiB of shared memory. The second is by far the slowest.
@triton.autotune(
    [triton.Config({"BLOCK": block}, num_stages=stages) for block, stages in ((512, 16), (16, 1), (256, 3))], ["n"]
)
@triton.jit
def gram(x, out, chosen, n, BLOCK: tl.constexpr):
    rows, total = tl.arange(0, 32), tl.zeros([32, 32], tl.float32)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.dot(tl.load(x + rows[:, None] * n + at[None, :]), tl.load(x + rows[None, :] * n + at[:, None]))
    tl.store(out + rows[:, None] * 32 + rows[None, :], total)
    tl.store(chosen, BLOCK)


def block(x):
    out, chosen = x.new_empty(32, 32, dtype=torch.float32), x.new_empty(1, dtype=torch.int32)
    gram[(1,)](x, out, chosen, x.shape[1])
    return chosen


@pytest.fixture
def x():
    return torch.randn(32, 2**16, device="cuda", dtype=torch.float16)


def test_the_rule_then_a_saved_table(x, tmp_path):
    assert block(x).item() == 256
    with samebits.reproducible():
        assert block(x).item() == 16
    scope = stack.enter(Settings(tuning=str(tmp_path / "t.json"), save_tuning=True))
    try:
        block(x)
    finally:
        stack.leave(scope)
    assert tuning.read(tmp_path / "t.json").device_name == torch.cuda.get_device_name()
    with samebits.reproducible(tuning=tmp_path / "t.json"):
        assert block(x).item() == 256


def test_compiled_code_gets_the_rule(x, tmp_path):
    assert torch.compile(block, fullgraph=True)(x).item() == 256
    with samebits.reproducible(run_dir=tmp_path):
        assert torch.compile(block, fullgraph=True)(x).item() == 16
    assert [line for line in report.read(tmp_path)["triton_configs"] if "BLOCK=16" in line and "compiled" in line]
