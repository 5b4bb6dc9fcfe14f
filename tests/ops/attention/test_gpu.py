"""Tier 4 for attention: every option against float64, repeats with a control, memory, graphs and a clean exit."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import samebits
from samebits.formats import report
from samebits.ops.attention import backward as attention_backward
from samebits.ops.attention import tiles as tiling
from samebits.runtime import cudnn
from tests.harness import assert_same_bits, counting
from tests.ops.attention.exact import Call, with_gradients
from tests.ops.gpu_checks import assert_a_graph_replays, assert_no_host_sync, assert_repeats_where_pytorch_varies

pytestmark = pytest.mark.gpu

MIB = 2**20
FLASH, EFFICIENT, CUDNN = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION
CAUSAL = Call(2, 8, 8, 1024, 1024, 128, causal=True)
GROUPED = CAUSAL._replace(key_heads=2, layout="tokens first", scale=0.05)
MASKED = Call(2, 8, 8, 1031, 1031, 64, mask="empty rows", layout="tokens first")
CALLS = {
    "causal": CAUSAL,
    "grouped": GROUPED,
    "odd": Call(3, 6, 6, 1001, 1001, 80, causal=True, layout="packed"),
    "cross": Call(8, 8, 8, 4096, 77, 40, layout="expanded"),
    "narrow values": CAUSAL._replace(value_width=64),
    "empty rows": MASKED,
    "lowest": MASKED._replace(mask="lowest"),
    "padding": MASKED._replace(mask="padding", key_heads=2),
    "shared": MASKED._replace(mask="shared", queries=1152, keys=1024),
    "bias": MASKED._replace(mask="bias"),
}


@pytest.fixture
def with_package():
    if cudnn.generation(torch.device("cuda")) != 9 or cudnn.frontend() is None:
        pytest.skip("needs a Hopper GPU and samebits[cudnn]")


def attend(q, k, v, mask=None, *, call, backend=None, dropout=0.0):
    with sdpa_kernel(backend) if backend else nullcontext():
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, **call.options())


def both_ways(q, k, v, upstream, mask, **options):
    return with_gradients(partial(attend, mask=mask, **options), q, k, v, upstream)


def assert_accurate(found, wanted):
    """Rounding the result alone costs about a quarter of this."""
    for name, x, y in zip(("output", "query", "key", "value"), found, wanted, strict=True):
        error, eps = x.double() - y, torch.finfo(x.dtype).eps
        assert error.norm() < eps * y.norm() and error.abs().max() < 3 * eps * y.abs().max(), name


def check(call, dtype=torch.bfloat16, **options):
    """Returns the kernels that ran. Filled memory shows a read of workspace that nothing wrote."""
    drawn = call.draw(dtype, "cuda")
    with samebits.reproducible(fill_memory=True), counting() as ran:
        found = both_ways(*drawn, call=call, **options)
    assert_accurate(found, call.expected(*drawn))
    with samebits.reproducible():
        for x, y in zip(found, both_ways(*drawn, call=call, **options), strict=True):
            assert_same_bits(x, y)
    return ran


@pytest.mark.parametrize("name", CALLS)
def test_every_option_is_accurate(name, with_package):
    ran = check(CALLS[name])
    assert ran["attention/forward"] == ran["attention/cudnn"] == 1


def test_float16_and_the_widest_heads(with_package):
    assert check(MASKED, torch.float16)["attention/cudnn"] == 1
    # Whether cuDNN has a deterministic backward pass for these depends on its release.
    for call in (GROUPED._replace(width=256), CAUSAL._replace(width=192, value_width=128)):
        assert check(call)["attention/forward"] == 1


@pytest.mark.parametrize(("call", "backend"), [(CAUSAL, FLASH), (CAUSAL, EFFICIENT), (CAUSAL, CUDNN), (MASKED, CUDNN)])
def test_a_chosen_backend_is_served(call, backend, with_package):
    assert check(call, backend=backend)["attention/cudnn"] == 1


@pytest.mark.parametrize("call", [Call(1, 4, 2, 1, 300, 64), Call(1, 2, 2, 50, 90, 64, causal=True)])
def test_a_small_call_may_ask_for_cudnn_too(call):
    assert not check(call, backend=CUDNN)["attention"]
    q, k, v, *_ = call.draw(torch.bfloat16, "cuda")
    with samebits.reproducible():
        wanted = attend(q, k, v, call=call, backend=CUDNN)
        with torch.inference_mode():
            assert_same_bits(attend(q, k, v, call=call, backend=CUDNN), wanted)


@pytest.mark.parametrize(("call", "backend"), [(GROUPED, None), (CAUSAL, CUDNN), (MASKED, None)])
def test_without_the_package(call, backend, monkeypatch):
    monkeypatch.setattr(cudnn, "frontend", lambda: None)
    assert not check(call, backend=backend)["attention/cudnn"]


@pytest.mark.parametrize(
    ("call", "mib"),
    [(GROUPED, 8), (GROUPED, 4), (GROUPED, 1), (GROUPED._replace(causal=False), 4), (MASKED, 16), (MASKED, 4)],
)
def test_tiles_are_accurate(call, mib, with_package, monkeypatch):
    monkeypatch.setattr(tiling, "WORKSPACE_BYTES", mib * MIB)
    assert check(call)["attention/cudnn"] == 1


@pytest.mark.parametrize("call", [Call(1, 8, 8, 16384, 16384, 128, causal=True), Call(1, 1, 1, 24001, 24001, 64, True)])
def test_long_sequences_stay_within_the_workspace(call, with_package):
    q, k, v, upstream, _ = call.draw(torch.bfloat16, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with samebits.reproducible(), counting() as ran:
        found = both_ways(q, k, v, upstream, None, call=call)
    assert ran["attention/cudnn"] and torch.cuda.max_memory_allocated() - before < 4 * q.nbytes + (1024 + 96) * MIB
    assert_accurate([x[:, -1:] for x in found], call.expected(*(x[:, -1:] for x in (q, k, v, upstream)), None))


def test_the_packages_public_launch_gives_the_same_bits(with_package, monkeypatch):
    drawn, results = CAUSAL.draw(torch.bfloat16, "cuda"), []
    for releases in ((), cudnn.DIRECT_RELEASES):
        monkeypatch.setattr(cudnn, "DIRECT_RELEASES", releases)
        monkeypatch.setattr(cudnn, "_graphs", {})
        attention_backward._plan.cache_clear()
        with samebits.reproducible():
            results.append(both_ways(*drawn, call=CAUSAL))
        assert [x.direct is not None for x in cudnn._graphs.values()] == [cudnn.frontend_release()[:2] in releases]
    for x, y in zip(*results, strict=True):
        assert_same_bits(x, y)


@pytest.mark.parametrize("alone", [True, False])
def test_a_bias_that_is_learned(alone, with_package):
    call = CALLS["bias"]
    q, k, v, upstream, bias = call.draw(torch.bfloat16, "cuda")
    q.requires_grad_(not alone)
    wide = bias.double().requires_grad_()
    (wanted,) = torch.autograd.grad(
        attend(q.double(), k.double(), v.double(), wide, call=call), wide, upstream.double()
    )
    with samebits.reproducible():
        (found,) = torch.autograd.grad(attend(q, k, v, bias.requires_grad_(), call=call), bias, upstream)
    assert (found - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize(("call", "mib"), [(GROUPED, 1024), (GROUPED, 4), (MASKED, 16)])
def test_dropouts_gradient_uses_the_forward_passs_draws(call, mib, with_package, monkeypatch):
    monkeypatch.setattr(tiling, "WORKSPACE_BYTES", mib * MIB)
    q, k, v, upstream, mask = drawn = call.draw(torch.bfloat16, "cuda")
    # Equal scores and one-hot values show which probabilities a seed drops.
    columns = []
    for block in F.pad(torch.eye(call.keys, device="cuda"), (0, -call.keys % call.width)).split(call.width, 1):
        with samebits.reproducible(3):
            columns.append(attend(q * 0, k, torch.empty_like(v).copy_(block), mask, call=call, dropout=0.25))
    kept = torch.cat(columns, 3)[..., : call.keys] > 0
    seen = torch.ones_like(kept).tril() if mask is None else mask.expand_as(kept)
    assert abs(kept.sum() / seen.sum() - 0.75) < 0.01 and not torch.equal(kept[1, 0], kept[1, -1])
    with samebits.reproducible(3), counting() as ran:
        found = both_ways(*drawn, call=call, dropout=0.25)
    assert ran["attention/cudnn"] == len(tiling.tiles(q.shape, k.shape, False))
    assert_accurate(found, call.expected(*drawn, kept=kept.double() / 0.75))
    inner = partial(attend, mask=mask, call=call, dropout=0.25)
    with samebits.reproducible(3):
        again = with_gradients(partial(checkpoint, inner, use_reentrant=False), q, k, v, upstream)
    for x, y in zip(found, again, strict=True):
        assert_same_bits(x, y)


@pytest.mark.parametrize(
    ("call", "options"),
    [
        (Call(4, 16, 4, 4096, 4096, 128, causal=True), {}),
        (Call(1, 8, 8, 16384, 16384, 128, causal=True), {}),
        (MASKED._replace(mask="padding"), {}),
        # Short causal calls add up in one order even with atomics.
        (Call(4, 16, 4, 4096, 4096, 128), {"dropout": 0.25}),
    ],
)
def test_it_repeats_on_a_busy_gpu(call, options, with_package):
    def seeded(*drawn):
        torch.manual_seed(1)
        return both_ways(*drawn, call=call, **options)

    assert_repeats_where_pytorch_varies("attention/cudnn", seeded, *call.draw(torch.bfloat16, "cuda"))


@pytest.mark.parametrize(("call", "mib"), [(GROUPED, 1024), (MASKED, 1024), (GROUPED, 4)])
def test_graphs_and_no_host_sync(call, mib, with_package, monkeypatch):
    monkeypatch.setattr(tiling, "WORKSPACE_BYTES", mib * MIB)
    drawn = call.draw(torch.bfloat16, "cuda")
    assert_no_host_sync(partial(both_ways, call=call), *drawn)
    assert_a_graph_replays(partial(both_ways, call=call), *drawn)


@pytest.mark.parametrize(
    ("call", "options"), [(CAUSAL, {"backend": CUDNN}), (CALLS["padding"], {}), (GROUPED, {"dropout": 0.25})]
)
def test_compiled_code_gives_the_eager_bits(call, options, with_package):
    def inner(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, **named)

    *tensors, mask = call.draw(torch.bfloat16, "cuda")
    dropout, named, results = options.get("dropout", 0.0), call.options(), []
    for function in (inner, torch.compile(inner, fullgraph=True, dynamic=False)):
        with samebits.reproducible(), counting() as ran, sdpa_kernel(CUDNN) if "backend" in options else nullcontext():
            results.append(with_gradients(function, *tensors))
        assert ran["attention/cudnn"] == 1
    for x, y in zip(*results, strict=True):
        assert_same_bits(x, y)


@pytest.mark.parametrize("call", [GROUPED, MASKED._replace(mask="shared")])
def test_the_passes_may_lie_on_either_side_of_the_mode(call):
    q, k, v, upstream, mask = drawn = call.draw(torch.bfloat16, "cuda")
    inputs, wanted = [x.detach().requires_grad_() for x in (q, k, v)], call.expected(*drawn)
    with samebits.reproducible():
        out = attend(*inputs, mask, call=call)
    assert_accurate((out, *torch.autograd.grad(out, inputs, upstream)), wanted)
    out = attend(*inputs, mask, call=call, backend=EFFICIENT if call.mask else None)
    with samebits.reproducible():
        assert_accurate((out, *torch.autograd.grad(out, inputs, upstream)), wanted)


def test_cudnns_forward_pass_goes_back_through_flash_without_the_package(with_package, monkeypatch):
    monkeypatch.setattr(cudnn, "frontend", lambda: None)
    q, k, v, upstream, _ = drawn = GROUPED.draw(torch.bfloat16, "cuda")
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*inputs, call=GROUPED, backend=CUDNN)
    with samebits.reproducible(), counting() as ran:
        assert_accurate((out, *torch.autograd.grad(out, inputs, upstream)), GROUPED.expected(*drawn))
    assert ran["attention/flash"] == 1


def test_threads_streams_and_devices_agree(with_package):
    def work(number):
        device = torch.device("cuda", number % torch.cuda.device_count())
        moved = [x.to(device) for x in drawn[:4]]
        torch.cuda.synchronize(device)
        with torch.cuda.stream(torch.cuda.Stream(device)):
            return [x.cpu() for x in both_ways(*moved, None, call=CAUSAL)]

    drawn = CAUSAL.draw(torch.bfloat16, "cuda")
    with samebits.reproducible(), ThreadPoolExecutor(2) as pool:
        first, *others = pool.map(work, range(6))
    for other in others:
        for x, y in zip(first, other, strict=True):
            assert_same_bits(x, y)


def test_another_process_agrees_and_exits_cleanly(with_package, tmp_path):
    script = """
import sys, torch, samebits
with samebits.reproducible(run_dir=sys.argv[1]):
    q = torch.randn(2, 8, 1024, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True).sum().backward()
torch.save(q.grad, sys.argv[1] + "/grad.pt")
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0 and "leak" not in done.stderr, done.stderr
    with samebits.reproducible():
        q = torch.randn(2, 8, 1024, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        F.scaled_dot_product_attention(q, q, q, is_causal=True).sum().backward()
    assert_same_bits(q.grad, torch.load(tmp_path / "grad.pt"))
    found = report.read(tmp_path)
    assert "attention/cudnn" in found["kernels"] and found["packages"][cudnn.PACKAGE] == cudnn.frontend().__version__


MATH = SDPBackend.MATH
ASKING_FOR_MATH = {
    "sdp_kernel": lambda: torch.backends.cuda.sdp_kernel(enable_flash=False, enable_mem_efficient=False),
    "alone": lambda: sdpa_kernel(MATH),
    "first": lambda: sdpa_kernel([MATH, CUDNN, FLASH, EFFICIENT], set_priority=True),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("how", ASKING_FOR_MATH)
def test_asking_for_math_gives_it_and_its_second_derivative(how, dropout):
    q = torch.randn(2, 8, 1024, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def penalty(context):
        torch.manual_seed(0)
        with context:
            out = F.scaled_dot_product_attention(q, q, q, dropout_p=dropout)
        return torch.autograd.grad(torch.autograd.grad(out.sum(), q, create_graph=True)[0].square().sum(), q)[0]

    # PyTorch resets the priorities at its first call.
    F.scaled_dot_product_attention(q, q, q)
    expected = penalty(sdpa_kernel(MATH))
    with samebits.reproducible():
        assert_same_bits(penalty(ASKING_FOR_MATH[how]()), expected)
