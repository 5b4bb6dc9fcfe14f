import json
import subprocess
import sys
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import samebits
from samebits.formats import report

pytestmark = pytest.mark.gpu

LAZY = """
import json, os, sys, torch, samebits
draw = lambda: torch.rand(3, device="cuda").tolist()
torch.manual_seed(5)
with samebits.reproducible(6, run_dir=sys.argv[1]):
    pass
assert not torch.cuda.is_initialized()
if (child := os.fork()) == 0:
    try:
        draw()
        os._exit(0)
    finally:
        os._exit(1)
assert os.waitpid(child, 0)[1] == 0, "a forked child can't use the GPU"
with samebits.reproducible(7):
    inside = draw()
after = draw()
for seed, expected in ((7, inside), (5, after)):
    torch.manual_seed(seed)
    assert draw() == expected, seed
print(json.dumps([torch.cuda.get_device_name(0), torch.cuda.device_count()]))
"""


def test_entering_leaves_cuda_unstarted_and_still_restores_its_generators(tmp_path):
    done = subprocess.run([sys.executable, "-c", LAZY, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "too late" not in done.stderr
    found = report.read(tmp_path)
    assert [found["device_name"], found["device_count"]] == json.loads(done.stdout)
    assert found["cuda_available"] and found["driver_version"] and found["cudnn_version"]


def test_gpu_generators_are_seeded_restored_and_checkpointed():
    def draw():
        return torch.rand(3, device="cuda").tolist()

    assert draw() != draw()
    before = torch.cuda.get_rng_state()
    with samebits.reproducible(1):
        first, state, second = draw(), samebits.rng_state(), draw()
        samebits.set_rng_state(state)
        assert draw() == second
    with samebits.reproducible(1):
        assert draw() == first
    assert torch.equal(torch.cuda.get_rng_state(), before)


def attention_gradients(backends, dtype, runs=10):
    generator = samebits.make_generator(0, "cuda")
    q, k, v, grad = (torch.randn(1, 4, 4096, 64, device="cuda", dtype=dtype, generator=generator) for _ in range(4))
    inputs = [x.requires_grad_() for x in (q, k, v)]
    found = set()
    for _ in range(runs):
        with sdpa_kernel(backends) if backends else nullcontext():
            out = F.scaled_dot_product_attention(*inputs)
        tensors = (out.detach(), *torch.autograd.grad(out, inputs, grad))
        found.add(b"".join(x.float().cpu().numpy().tobytes() for x in tensors))
    return {hash(bits) for bits in found}


@pytest.mark.parametrize(
    ("backends", "dtype"),
    [
        (None, torch.float16),
        ([SDPBackend.FLASH_ATTENTION], torch.float16),
        ([SDPBackend.EFFICIENT_ATTENTION], torch.float32),
        ([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], torch.float16),
    ],
    ids=["default", "flash", "efficient", "cudnn-allowed"],
)
def test_warn_only_gives_attention_the_strict_bits(backends, dtype):
    with samebits.reproducible():
        strict = attention_gradients(backends, dtype, runs=2)
    with samebits.reproducible(warn_only=True):
        assert attention_gradients(backends, dtype) == strict and len(strict) == 1
        assert torch.is_deterministic_algorithms_warn_only_enabled()


def test_pytorchs_own_warn_only_does_let_attention_vary():
    with samebits.reproducible(deterministic=False), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.use_deterministic_algorithms(True, warn_only=True)
        assert len(attention_gradients([SDPBackend.FLASH_ATTENTION], torch.float16)) > 1


def test_an_alert_from_autograds_thread_is_raised_or_listed(tmp_path, monkeypatch):
    monkeypatch.setattr("samebits.ops.pooling.ops.is_gradient", lambda *_: False)  # so that we decline the op

    def backward():
        x = torch.randn(1, 1, 9, 9, device="cuda", requires_grad=True)
        F.fractional_max_pool2d(x, 2, output_size=5).sum().backward()

    with pytest.raises(RuntimeError, match="samebits: this op"), samebits.reproducible():
        backward()
    with pytest.warns(samebits.SamebitsWarning) as caught, samebits.reproducible(warn_only=True, run_dir=tmp_path):
        backward(), backward()
    assert sum("fractional_max_pool2d" in str(warning.message) for warning in caught) == 1
    assert ["fractional_max_pool2d" in op for op in report.read(tmp_path)["nondeterministic_ops"]] == [True]


def test_a_graph_captured_under_the_mode_replays_by_the_seed():
    x, graph = torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
    F.dropout(x)
    with samebits.reproducible(1), torch.cuda.graph(graph), samebits.reproducible(2):
        out = F.dropout(x)

    def replay():
        graph.replay()
        return out.tolist()

    under = samebits.reproducible(3)(replay)
    assert under() == under() and replay() != replay()
