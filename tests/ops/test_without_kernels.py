"""A GPU machine on which Triton can't run."""

import os
import subprocess
import sys

import pytest
import torch

from samebits.ops._core import backend
from tests.harness import digest, overridden
from tests.samples import SMALL, label, path, run

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::samebits.SamebitsWarning")]


@pytest.fixture
def no_triton(monkeypatch):
    monkeypatch.setattr(backend, "triton_fault", lambda device: "there is none")
    monkeypatch.setattr(backend, "_serves", backend._serves.__wrapped__)
    monkeypatch.setattr(
        "samebits.ops._core.kernels.launch.Kernel.__call__", lambda *_: pytest.fail("a kernel was launched")
    )


@pytest.mark.usefixtures("no_triton")
@pytest.mark.parametrize("sample", SMALL, ids=label)
def test_every_sample_still_repeats_and_is_right(sample):
    with overridden(across=sample.across):
        expected, results = run(sample), [run(sample, "cuda") for _ in range(5)]
    assert len(set(map(digest, results))) == 1
    if path(sample).startswith("topk/"):
        return  # PyTorch's own, which takes others of equal values
    if not expected.is_floating_point() and not expected.is_complex():
        assert torch.equal(results[0].cpu(), expected)
        return
    # PyTorch's kernels may round after every term.
    lost = 64 * torch.finfo(expected.dtype).eps * float(expected[expected.isfinite()].abs().max())
    torch.testing.assert_close(results[0].cpu(), expected, rtol=0, atol=lost, equal_nan=True)


SCRIPT = """
import os, sys
sys.modules.update(dict.fromkeys(os.environ.get("ABSENT", "").split()))
import torch, samebits
from samebits.formats import report
from samebits.runtime import usage
with samebits.reproducible(run_dir=sys.argv[1]):
    table, image = torch.nn.Embedding(100, 64).cuda(), torch.randn(1, 2, 9, 9, device="cuda", requires_grad=True)
    table(torch.randint(100, (512,), device="cuda")).sum().backward()
    torch.nn.functional.adaptive_avg_pool2d(image, 4).sum().backward()
print(table.weight.grad.sum().item(), round(image.grad.sum().item()), *(op for op in usage.ran() if "/" not in op))
print(*report.read(sys.argv[1])["warnings"])
found = samebits.doctor()
print(found.verdict, *(finding.fix for finding in found.findings if finding.name == "triton"))
"""


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"TRITON_CACHE_DIR": "/dev/null/cache"}, "can't start"), ({"ABSENT": "triton"}, "not installed")],
)
def test_pytorch_serves_what_it_can_and_the_references_the_rest(change, reason, tmp_path):
    environ = os.environ | change
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results, listed, doctor = done.stdout.splitlines()
    assert results == "32768.0 32 adaptive_avg_pool_backward"
    assert reason in listed and reason in doctor and doctor.startswith("healthy")
