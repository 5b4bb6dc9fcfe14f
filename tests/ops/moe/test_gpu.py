"""Tier 4 for mixtures of experts and causal convolution, at sizes that fill a GPU."""

import subprocess
import sys
from functools import partial
from itertools import pairwise

import pytest
import torch

import samebits
from samebits import ops
from samebits.ops.moe.samples import multiply, permute, unpermute
from samebits.ops.sequence.samples import convolve
from samebits.runtime import level
from tests.harness import assert_same_bits, counting
from tests.ops.gpu_checks import assert_a_graph_replays, assert_no_host_sync, assert_repeats_where_pytorch_varies
from tests.samples import gradients

pytestmark = pytest.mark.gpu
EXPERTS, K = 32, 8


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def assert_rounded_once(ours, exact):
    for got, wanted in zip(ours, exact, strict=True):
        allowed = max(torch.finfo(got.dtype).eps / 2, 2e-6)
        assert (got - wanted).abs().max() <= 1.05 * allowed * wanted.abs().max()


def assert_repeats(path, fn, *args):
    """For ops whose PyTorch form repeats too, so that no control can vary."""
    with counting() as ran:
        assert samebits.probe(fn, *args, runs=20, busy=True, cpu_control=False).distinct == 1
    assert ran[path] >= 20
    assert_no_host_sync(fn, *args)
    assert_a_graph_replays(fn, *args)


@pytest.mark.parametrize(("width", "dtype"), [(256, torch.bfloat16), (32, torch.float32), (1000, torch.float16)])
def test_topk_and_map(width, dtype):
    scores = (randn(20_001, width, dtype=dtype) * 4).round() + 0
    with samebits.reproducible(), counting() as ran:
        values, indices = scores.topk(K)
    assert ran["topk/passes"] == 1 and torch.equal(values, scores.topk(K).values)
    assert torch.equal(indices, scores.sort(descending=True, stable=True).indices[:, :K])
    probabilities, taken = ops.routing_map(values, indices, width)
    assert_same_bits(probabilities, torch.zeros_like(scores).scatter(1, indices, values))
    assert torch.equal(taken, torch.zeros_like(taken).scatter(1, indices, True))


def there_and_back(x, weights, experts, upstream):
    def call(x, weights):
        if not level.current:
            return unpermute(permute(x, experts, EXPERTS), experts, EXPERTS, weights)
        plan = ops.TokenPlan(experts, EXPERTS)
        return ops.unpermute_tokens(ops.permute_tokens(x, plan), plan, weights)

    return gradients(call, upstream, x, weights)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_permuting_repeats_with_the_cpus_bits(dtype):
    x, weights, upstream = (randn(4099, width, dtype=dtype) for width in (520, K, 520))
    args = x, weights, torch.randint(EXPERTS + 1, (4099, K), device="cuda") // 8 * 8, upstream
    assert_repeats_where_pytorch_varies("unpermute_tokens/spread", there_and_back, *args)
    assert_no_host_sync(there_and_back, *args)
    assert_a_graph_replays(there_and_back, *args)
    with samebits.reproducible():
        for got, wanted in zip(there_and_back(*args), there_and_back(*(x.cpu() for x in args)), strict=True):
            assert_same_bits(got, wanted)


@pytest.mark.parametrize(
    ("dtype", "inner", "transposed"),
    [
        (torch.bfloat16, 520, True),
        (torch.bfloat16, 520, False),
        (torch.bfloat16, 516, True),
        (torch.float16, 520, False),
        (torch.float32, 520, True),
    ],
)
def test_grouped_mm(dtype, inner, transposed):
    x, upstream = randn(3000, inner, dtype=dtype), randn(3000, 264, dtype=dtype)
    weight = randn(7, 264, inner, dtype=dtype).mT if transposed else randn(7, inner, 264, dtype=dtype)
    offsets = torch.tensor([0, 1, 130, 130, 1777, 2901, 2901], dtype=torch.int32, device="cuda")
    exact = gradients(lambda *args: multiply(*args, offsets), upstream.double(), x.double(), weight.double())
    x[2901:] = upstream[2901:] = torch.nan
    call = partial(gradients, lambda *args: ops.grouped_mm(*args, offsets))
    with samebits.reproducible(fill_memory=True):
        ours = call(upstream, x, weight)
    for got, wanted in zip(ours, exact, strict=True):
        assert (got - wanted).norm() <= max(torch.finfo(dtype).eps / 2, 2e-6) * wanted.norm()
    assert not (ours[0][2901:].any() or ours[1][2901:].any() or ours[2][::3].any())
    native = dtype == torch.bfloat16 and inner % 8 == 0 and torch.cuda.get_device_capability()[0] in (9, 10)
    assert_repeats(f"grouped_mm/{'native' if native else 'tiles'}", call, upstream, x, weight)


@pytest.mark.parametrize("channels_last", [False, True])
def test_causal_conv1d(channels_last):
    upstream, x = (randn(1, 9000, 520).mT if channels_last else randn(1, 520, 9000) for _ in range(2))
    parameters, bounds = (randn(520, 4), randn(520)), [0, 1, 1, 2048, 4099, 9000]
    options = {"activation": "silu", "cu_seqlens": torch.tensor(bounds, device="cuda")}
    call = partial(gradients, partial(ops.causal_conv1d, **options))
    ours = call(upstream, x, *parameters)
    exact = gradients(partial(convolve, **options), *(each.double() for each in (upstream, x, *parameters)))
    assert_rounded_once(ours, exact)
    assert_repeats("causal_conv1d", call, upstream, x, *parameters)
    for start, end in pairwise(bounds):
        pieces = (each[..., start:end].contiguous() for each in (upstream, x))
        alone = gradients(partial(ops.causal_conv1d, activation="silu"), *pieces, *parameters)
        for part, whole in zip(alone[:2], ours, strict=False):
            assert_same_bits(part, whole[..., start:end])


def test_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of free GPU memory")
    x, weight = randn(1, (1 << 19) + 64, 4096).mT, randn(4096, 4)
    call = partial(gradients, partial(ops.causal_conv1d, activation="silu"))
    ends = [each[..., -8:].clone() for each in call(x, x, weight)[:2]]
    for got, wanted in zip(ends, call(x[..., -16:], x[..., -16:], weight), strict=False):
        assert_same_bits(got, wanted[..., -8:])
    tokens = x[0].T[: (1 << 16) + 8]
    plan = ops.TokenPlan(torch.arange(K, device="cuda").expand(len(tokens), K), K)
    assert torch.equal(ops.unpermute_tokens(ops.permute_tokens(tokens, plan), plan), tokens * K)


def test_inductor_gives_the_same_bits():
    def layer(x, scores, weight, taps):
        x = ops.causal_conv1d(x.T[None], taps, activation="silu")[0].T
        weights, experts = scores.topk(K)
        plan = ops.TokenPlan(experts, EXPERTS)
        return ops.unpermute_tokens(ops.grouped_mm(ops.permute_tokens(x, plan), weight.mT, plan.offsets), plan, weights)

    tensors = randn(999, 264), randn(999, 520), randn(999, EXPERTS), randn(EXPERTS, 264, 520), randn(520, 4)
    with samebits.reproducible():
        compiled, eager = gradients(torch.compile(layer, fullgraph=True), *tensors), gradients(layer, *tensors)
    for got, wanted in zip(compiled, eager, strict=True):
        assert_same_bits(got, wanted)


BAD_VALUES = {
    "names one expert twice": "ops.routing_map(ones(1, 2), tensor([[1, 1]]), 3)",
    "offsets must ascend": "ops.grouped_mm(ones(4, 8), ones(2, 8, 8), tensor([3, 2]))",
    "cu_seqlens must ascend": "ops.causal_conv1d(ones(1, 2, 8), ones(2, 2), cu_seqlens=tensor([0, 9]))",
}


def test_bad_values_are_errors():
    setup = "import torch; from torch import ones, tensor; from samebits import ops; torch.set_default_device('cuda')"
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    running = {
        message: subprocess.Popen([sys.executable, "-c", f"{setup}; {call}; torch.cuda.synchronize()"], **piped)
        for message, call in BAD_VALUES.items()
    }
    outputs = {message: process.communicate()[0] for message, process in running.items()}
    for message, output in outputs.items():
        assert running[message].returncode != 0 and message in output, output
