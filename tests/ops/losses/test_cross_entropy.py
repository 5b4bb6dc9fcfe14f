"""The fused losses and the embedding shard, against PyTorch in float64."""

import os
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import samebits
from samebits import ops
from samebits.ops.losses import logits as fused
from samebits.ops.losses import projection
from samebits.ops.losses.reference.cross_entropy import Objective
from samebits.ops.losses.samples import plain_loss
from tests.harness import DEVICES, assert_same_bits, counting, kernels_on_cpu
from tests.ops.gpu_checks import assert_a_graph_replays, assert_no_host_sync

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about masked lanes

OPTIONS = [
    {},
    {"reduction": "sum", "label_smoothing": 0.2, "ignore_index": 3},
    {"reduction": "none", "z_loss": 0.01, "label_smoothing": 1.0},
]
each_option = pytest.mark.parametrize("options", OPTIONS, ids=lambda options: options.get("reduction", "mean"))
# The most that a result may be off, relative to its norm.
ERROR = {torch.float64: 1e-13, torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


@pytest.fixture(params=["cpu", "interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    interpreted = request.param == "interpreted"
    if interpreted and (os.environ.get("TRITON_INTERPRET") != "1" or not pytest.importorskip("triton")):
        pytest.skip("the GPU runs these kernels instead")
    with kernels_on_cpu() if interpreted else nullcontext():
        yield "cpu" if interpreted else request.param


def drawn(*shapes, classes, dtype=torch.float32, device="cpu", ignored=-100):
    """Values of these shapes, and a target for each row of the first."""
    torch.manual_seed(0)
    target = torch.randint(classes, shapes[0][:-1])
    target.view(-1)[1::3] = ignored
    return *(torch.randn(shape).to(device, dtype) for shape in shapes), target.to(device)


def results(loss_of, *values, wide=False):
    """The loss and its gradients, under an upstream gradient that differs from token to token."""
    leaves = [(x.double() if wide else x).detach().requires_grad_() for x in values]
    loss = loss_of(*leaves)
    upstream = torch.arange(3, 3 + loss.numel(), device=loss.device).view(loss.shape) % 7
    return loss.detach(), *torch.autograd.grad(loss, leaves, upstream.to(loss.dtype))


def assert_near(actual, exact, dtype):
    for ours, wanted in zip(actual, exact, strict=True):
        assert ours.shape == wanted.shape
        assert (ours - wanted).norm() <= ERROR[dtype] * wanted.norm()


@each_option
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("dtype", ERROR, ids=str)
@pytest.mark.parametrize("where", DEVICES)
def test_fused_against_float64(where, dtype, overwrite, options):
    x, target = drawn((2, 5, 37), classes=37, dtype=dtype, device=where, ignored=options.get("ignore_index", -100))
    ours = results(lambda x: ops.fused_cross_entropy(x * 1, target, overwrite_logits=overwrite, **options), x)
    assert (ours[0].dtype, ours[1].dtype) == (torch.promote_types(dtype, torch.float32), dtype)
    assert_near(ours, results(lambda x: plain_loss(x, target, **options), x, wide=True), dtype)


@pytest.mark.parametrize("overwrite", [False, True])
def test_large_masked_and_invalid_logits(device, overwrite):
    x, target = torch.randn(6, 300), torch.tensor([299, 299, 1, 1, 0, -100])
    x[0] += 1e4
    x[1, :290], x[2, 7], x[3, 7], x[4], x[5] = -torch.inf, torch.nan, torch.inf, -torch.inf, torch.nan
    exact = results(lambda x: plain_loss(x, target, reduction="none"), x, wide=True)
    exact[1][5] = 0  # An ignored row is not read.
    call = partial(ops.fused_cross_entropy, target=target.to(device), overwrite_logits=overwrite)
    ours = results(lambda x: call(x * 1, reduction="none"), x.to(device))
    torch.testing.assert_close([each.cpu() for each in ours], [each.float() for each in exact], equal_nan=True)


def test_a_row_has_the_same_bits_wherever_it_lies(device):
    x, target = drawn((3, 4200), classes=4200, device=device)
    call = partial(ops.fused_cross_entropy, reduction="none", label_smoothing=0.1)
    loss, grad = results(lambda x: call(x, target)[2], x)
    shifted = F.pad(x[2:], (1, 2))[:, 1:-2]
    alone = results(lambda x: call(x, target[2:].int())[0], shifted)
    assert_same_bits(alone[0], loss)
    assert_same_bits(alone[1], grad[2:])


def test_a_shard_of_the_vocabulary(device):
    x, target = drawn((4, 40), classes=40, device=device)
    target[0], target[2], target[3] = 9, 10, 30
    whole = Objective(-100, 0.1, 0.01, 40)
    shard, weights = whole._replace(start=10), x.new_ones(4)
    picked = fused.measure(x[:, 10:30], target, *shard)[1][2]
    assert picked.tolist() == [0, 0, x[2, 10].item(), 0]
    statistics = fused.measure(x, target, *whole)[1]
    expected = fused.differentiate(x, target, statistics, weights, *whole)[:, 10:30]
    torch.testing.assert_close(fused.differentiate(x[:, 10:30], target, statistics, weights, *shard), expected)


def test_logits_are_overwritten_only_if_asked():
    x, target = drawn((4, 9), classes=9)
    logits = x.requires_grad_() * 1
    kept = torch.autograd.grad(ops.fused_cross_entropy(logits, target), logits)[0]
    assert torch.equal(logits, x)
    loss = ops.fused_cross_entropy(logits, target, overwrite_logits=True)
    grad = torch.autograd.grad(loss, logits, retain_graph=True)[0]
    assert grad.data_ptr() == logits.data_ptr()
    torch.testing.assert_close(grad, kept)
    for stale in (loss, ops.fused_cross_entropy(x.tanh(), target, overwrite_logits=True)):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()


def test_second_derivatives():
    x, weight, target = drawn((4, 5), (5, 5), classes=5, dtype=torch.float64)
    call = partial(ops.fused_cross_entropy, target=target, label_smoothing=0.1, z_loss=0.1)
    assert torch.autograd.gradgradcheck(call, [x.requires_grad_()])
    assert torch.autograd.gradgradcheck(lambda w: ops.embedding_shard(target.abs(), w, 2), [weight.requires_grad_()])
    for loss in (call(x * 1, overwrite_logits=True), ops.linear_cross_entropy(x, weight, target)):
        with pytest.raises(RuntimeError, match="second derivative"):
            torch.autograd.grad(loss, x, create_graph=True)


@each_option
@pytest.mark.parametrize("dtype", ERROR, ids=str)
@pytest.mark.parametrize("where", DEVICES)
def test_projected_against_float64(where, dtype, options):
    shapes, ignored = [(3, 7, 8), (37, 8), (37,)], options.get("ignore_index", -100)
    x, weight, bias, target = drawn(*shapes, classes=37, dtype=dtype, device=where, ignored=ignored)
    values = x, weight / 4, bias
    exact = results(lambda *v: plain_loss(F.linear(*v), target, **options), *values, wide=True)
    for low_memory in (False, True):
        call = partial(ops.linear_cross_entropy, target=target, low_memory=low_memory, **options)
        ours = results(lambda x, w, b, call=call: call(x, w, bias=b), *values)
        assert {grad.dtype for grad in ours[1:]} == {dtype}
        assert_near(ours, exact, dtype)


def test_many_chunks_round_the_weights_gradient_once(monkeypatch):
    monkeypatch.setattr(projection, "_chunk_length", lambda *_: 4)
    x, weight, target = drawn((256, 8), (16, 8), classes=16, dtype=torch.bfloat16)
    exact = results(lambda w: plain_loss(x.double() @ w.T, target), weight / 8, wide=True)[1]
    once, often = (
        (results(partial(ops.linear_cross_entropy, x, target=target, low_memory=low), weight / 8)[1] - exact).norm()
        for low in (False, True)
    )
    assert once < 4e-3 * exact.norm() < often


@pytest.mark.parametrize("where", DEVICES)
def test_projected_under_autocast_frozen_and_twice(where):
    x, weight, target = drawn((12, 8), (24, 8), classes=24, device=where)
    exact = results(lambda x, w: plain_loss(x @ w.T, target), x, weight / 4, wide=True)
    with torch.autocast(where, torch.bfloat16):
        ours = results(partial(ops.linear_cross_entropy, target=target), x, weight / 4)
    assert_near(ours, exact, torch.bfloat16)
    assert (ours[2] - exact[2]).norm() > 1e-4 * exact[2].norm(), "autocast did nothing"
    with counting() as ran:
        loss = ops.linear_cross_entropy(x.requires_grad_(), weight / 4, target) * 3
        grads = [torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2)]
    assert ran["linear_cross_entropy"] == 2, "the first backward pass needs no logits"
    assert_near(grads, [exact[1]] * 2, torch.float32)


@pytest.mark.parametrize("tokens", [0, 3])
def test_no_counted_token_gives_nan_and_no_gradient(tokens):
    x, weight, target = torch.randn(tokens, 4), torch.randn(5, 4), torch.full((tokens,), -100)
    for loss, *grads in (
        results(partial(ops.fused_cross_entropy, target=target), x),
        results(lambda x: ops.fused_cross_entropy(x * 1, target, overwrite_logits=True), x),
        results(partial(ops.linear_cross_entropy, target=target), x, weight),
    ):
        assert loss.isnan() and not any(grad.any() for grad in grads)


def test_bad_calls():
    x, weight, target = drawn((4, 5), (6, 5), classes=5)
    plain, projected = partial(ops.fused_cross_entropy, x), partial(ops.linear_cross_entropy, x)
    for error, words, call in [
        (IndexError, "target 5 is outside", lambda: plain(target.clamp(min=5))),
        (IndexError, "target -100 is outside", lambda: projected(weight, target, ignore_index=0)),
        (TypeError, "float32 targets", lambda: plain(target.float())),
        (ValueError, r"targets of \[3\]", lambda: plain(target[:3])),
        (ValueError, "targets are on meta", lambda: plain(target.to("meta"))),
        (ValueError, "'max'", lambda: plain(target, reduction="max")),
        (ValueError, "label_smoothing is 2", lambda: plain(target, label_smoothing=2)),
        (ValueError, "z_loss is -1", lambda: plain(target, z_loss=-1)),
        (ValueError, "has 0 classes", lambda: projected(weight[:0], target)),
        (ValueError, r"weight of \[5, 6\]", lambda: projected(weight.T, target)),
        (ValueError, r"bias has the shape \[5\]", lambda: projected(weight, target, bias=x[0])),
        (TypeError, "weight is torch.float64", lambda: projected(weight.double(), target)),
        (TypeError, "float32 tokens", lambda: ops.embedding_shard(x, weight, 0)),
        (ValueError, "start is -1", lambda: ops.embedding_shard(target, weight, -1)),
        (ValueError, r"shape \[0, 5\]", lambda: ops.embedding_shard(target, weight[:0], 0)),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.parametrize(("size", "count"), [(30, 2000), (9000, 600), (30, 0)], ids=["dense", "few tokens", "none"])
@pytest.mark.parametrize("where", DEVICES)
def test_embedding_shards_make_up_the_whole(where, size, count):
    table, upstream, _ = drawn((size, 16), (count, 16), classes=1, device=where)
    tokens, third = torch.randint(size, (count,), device=where), size // 3
    whole = ops.embedding(tokens, table.requires_grad_(), third + 1)
    starts = range(0, size, third)
    parts = [ops.embedding_shard(tokens, table[at : at + third], at, padding_idx=third + 1) for at in starts]
    total = parts[0] + parts[1] + parts[2]
    assert_same_bits(total, whole)
    assert_same_bits(*(torch.autograd.grad(out, table, upstream)[0] for out in (total, whole)))


def _all_three(table, weight, tokens):
    x = ops.embedding_shard(tokens, table, 4)
    target = tokens.masked_fill(tokens == 5, -100)
    return (
        ops.fused_cross_entropy(x @ weight.T, target, z_loss=0.01, overwrite_logits=True)
        + ops.linear_cross_entropy(x, weight, target, label_smoothing=0.1)
        + ops.linear_cross_entropy(x, weight, target, reduction="none").square().mean()
    )


@pytest.mark.parametrize("where", DEVICES)
def test_compiled(where):
    table, weight, tokens = drawn((12, 8), (24, 8), classes=24, device=where, ignored=5)
    compiled = torch.compile(_all_three, fullgraph=True, backend="aot_eager" if where == "cpu" else "inductor")
    ours, eager = (results(partial(fn, tokens=tokens), table, weight) for fn in (compiled, _all_three))
    assert_near(ours, eager, torch.float32)


@pytest.mark.gpu
def test_no_host_sync_and_a_graph_replays():
    table, weight, tokens = drawn((600, 64), (1000, 64), classes=1000, dtype=torch.bfloat16, device="cuda", ignored=5)
    call = partial(
        results, lambda *values: _all_three(*values, tokens) + ops.fused_cross_entropy(values[0], tokens % 64)
    )
    assert_no_host_sync(call, table, weight)
    assert_a_graph_replays(call, table, weight)


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [50_257, 128_000])
def test_whole_vocabularies_repeat_and_are_right(classes):
    x, weight, target = drawn((512, 256), (classes, 256), classes=classes, dtype=torch.bfloat16, device="cuda")
    weight, options = weight / 8, {"label_smoothing": 0.1, "z_loss": 1e-4}
    fused_loss = partial(ops.fused_cross_entropy, target=target, **options)
    exact = results(lambda x, w: plain_loss(x @ w.T, target, **options), x, weight, wide=True)
    for loss_of in (
        lambda x, w: fused_loss(x @ w.T),
        lambda x, w: fused_loss(x @ w.T, overwrite_logits=True),
        partial(ops.linear_cross_entropy, target=target, **options),
    ):
        with samebits.reproducible():
            assert_near(results(loss_of, x, weight), exact, torch.bfloat16)
            call = partial(results, loss_of)
            assert samebits.probe(call, x, weight, runs=20, busy=True, cpu_control=False).distinct == 1


@pytest.mark.gpu
def test_the_logits_never_exist_whole():
    x, weight, target = drawn((8192, 256), (32_000, 256), classes=32_000, dtype=torch.bfloat16, device="cuda")
    for _ in range(2):  # The first call allocates cuBLAS's workspace.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results(partial(ops.linear_cross_entropy, target=target), x, weight)
    assert torch.cuda.max_memory_allocated() - before < 8192 * 32_000 * 2 / 8


@pytest.mark.gpu
def test_a_target_out_of_range_stops_the_gpu():
    code = (
        "import torch; from samebits import ops; x = torch.ones(2, 8, device='cuda');"
        "ops.fused_cross_entropy(x, torch.tensor([1, 8], device='cuda')).item()"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode and "target is outside the vocabulary" in done.stdout + done.stderr
