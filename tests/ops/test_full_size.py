"""Tier 4 for the ops that PyTorch's flag refuses or misses: at full size, on a busy GPU."""

import pytest
import torch
import torch.nn.functional as F

import samebits
from tests.harness import assert_same_bits
from tests.ops.gpu_checks import assert_a_graph_replays, assert_no_host_sync, assert_repeats_where_pytorch_varies

pytestmark = pytest.mark.gpu


def randn(*shape):
    return torch.randn(*shape, device="cuda")


def index(*shape, size):
    return torch.randint(size, shape, device="cuda")


def backward(fn, *shape, last=False):
    def call(x, upstream):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(fn(x), x, upstream)[0]

    x = randn(*shape).contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)
    return call, x, torch.randn_like(fn(x))


def resizing(mode, *shape, last=False, **options):
    return backward(lambda x: F.interpolate(x, scale_factor=2.5, mode=mode, **options), *shape, last=last)


def bags():
    words = index(4096, 16, size=300)
    return backward(lambda table: F.embedding_bag(words, table, mode="max"), 300, 64)


def ctc():
    labels = index(16, 60, size=7) + 1
    return backward(lambda x: F.ctc_loss(x.log_softmax(2), labels, [400] * 16, [60] * 16, reduction="none"), 400, 16, 8)


def fractional(x):
    return F.fractional_max_pool2d(x, 3, 50, _random_samples=x.new_full((*x.shape[:2], 2), 0.37))


CALLS = {
    "interpolate_backward linear": lambda: resizing("linear", 8, 64, 1001),
    "interpolate_backward bilinear": lambda: resizing("bilinear", 4, 33, 61, 67),
    "interpolate_backward channels last": lambda: resizing("bilinear", 4, 33, 61, 67, last=True),
    "interpolate_backward bicubic": lambda: resizing("bicubic", 4, 33, 61, 67),
    "interpolate_backward antialiased": lambda: resizing("bicubic", 4, 33, 61, 67, antialias=True),
    "interpolate_backward trilinear": lambda: resizing("trilinear", 2, 9, 17, 19, 23),
    "pad_backward reflect": lambda: backward(lambda x: F.pad(x, (9,) * 6, "reflect"), 4, 16, 21, 22, 23),
    "pad_backward replicate": lambda: backward(lambda x: F.pad(x, (9,) * 4, "replicate"), 8, 64, 65, 67),
    "adaptive_avg_pool_backward": lambda: backward(lambda x: F.adaptive_avg_pool3d(x, 9), 4, 32, 20, 21, 22),
    "avg_pool3d_backward": lambda: backward(lambda x: F.avg_pool3d(x, 3, 2, 1), 4, 16, 33, 34, 35),
    "max_pool3d_backward": lambda: backward(lambda x: F.max_pool3d(x, 3, 2, 1), 4, 16, 33, 34, 35),
    "adaptive_max_pool_backward": lambda: backward(lambda x: F.adaptive_max_pool3d(x, 20), 4, 32, 33, 33, 33),
    "fractional_max_pool_backward": lambda: backward(fractional, 8, 64, 65, 67),
    "embedding_bag_backward": bags,
    "ctc_loss_backward": ctc,
    "max_unpool": lambda: (
        lambda x, at: F.max_unpool2d(x, at, 2), randn(8, 16, 64, 64), index(8, 16, 64, 64, size=999)
    ),
    "cumprod": lambda: (lambda x: x.cumprod(0), 1 + randn(8_000_003) / 1e4),
    "logcumsumexp": lambda: (lambda x: x.logcumsumexp(0), randn(8_000_003)),
    "bincount": lambda: (torch.bincount, index(2_000_003, size=999), randn(2_000_003)),
    "median": lambda: (lambda x: x.median(1).indices, randn(2048, 2049).round()),
    "nll_loss2d": lambda: (F.nll_loss, randn(300, 5, 64, 64), index(300, 64, 64, size=5)),
}  # fmt: skip
PICKS = ("max_unpool", "median")
WAITS = ("bincount", "ctc_loss_backward")  # as PyTorch's kernels do


def build(name):
    torch.manual_seed(0)
    return CALLS[name]()


@pytest.mark.parametrize("name", CALLS)
def test_one_output_where_pytorch_has_many(name):
    assert_repeats_where_pytorch_varies(name.split()[0], *build(name))


@pytest.mark.parametrize("name", [name for name in CALLS if name not in PICKS])
def test_as_accurate_as_pytorch(name):
    fn, *args = build(name)
    with samebits.reproducible():
        ours = fn(*args)
    stock, exact = fn(*args), fn(*(x.double() if x.is_floating_point() else x for x in args))
    assert ours.stride() == stock.stride()
    assert (ours - exact).norm() <= max(2 * (stock - exact).norm(), 4 * 2**-23 * exact.norm())


@pytest.mark.parametrize("name", [name for name in CALLS if name not in WAITS])
def test_no_host_sync_and_graph_capture(name):
    call = build(name)
    assert_no_host_sync(*call)
    assert_a_graph_replays(*call)


FORWARDS = {
    "bilinear": lambda x: F.interpolate(x[0], scale_factor=1.7, mode="bilinear"),
    "trilinear": lambda x: F.interpolate(x, scale_factor=1.7, mode="trilinear"),
    "replicate": lambda x: F.pad(x, (1,) * 6, "replicate"),
    "max pooling": lambda x: F.max_pool3d(x.round(), 3, 2, return_indices=True)[1],
    "histc": lambda x: torch.histc(x, 100, -2, 3),
    "histc of its own range": lambda x: torch.histc(x, 5000),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_a_forward_has_pytorchs_bits(name):
    x = randn(2, 9, 17, 19, 23)
    with samebits.reproducible():
        ours = FORWARDS[name](x)
    assert_same_bits(ours, FORWARDS[name](x))


@pytest.mark.parametrize("op", [torch.cumsum, torch.cumprod, torch.logcumsumexp])
def test_a_compiled_scan_repeats(op):
    x = 1 + randn(1_000_003) / 1e4

    def distinct():
        torch.compiler.reset()
        fn = torch.compile(lambda x: op(x * 1.00001, 0))
        fn(x)
        return samebits.probe(fn, x, runs=50, busy=True, cpu_control=False).distinct

    assert distinct() > 1
    with samebits.reproducible():
        assert distinct() == 1


def test_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free GPU memory")
    grad = torch.zeros(33, 1, 8194, 8194, dtype=torch.bfloat16, device="cuda")
    grad[-1, 0, -2:, -2:] = 1
    with samebits.reproducible():
        out = torch.ops.aten.replication_pad2d_backward(grad, grad[..., 2:, 2:], [1] * 4)
    assert out[-1, 0, -1, -1] == 4 and out.sum() == 4


def test_ops_that_tracing_would_refuse_compile():
    def fn(x, at):
        return x.round().median(1).indices, torch.histc(x, 10, -1, 1), F.max_unpool2d(x, at, 2)

    args = randn(4, 64, 64), index(4, 64, 64, size=99)
    with samebits.reproducible():
        for compiled, eager in zip(torch.compile(fn, fullgraph=True)(*args), fn(*args), strict=True):
            assert_same_bits(compiled, eager)


def test_compiled_flex_attention_refuses_a_learned_bias():
    from torch.nn.attention.flex_attention import flex_attention

    q, bias = randn(2, 2, 128, 32).requires_grad_(), randn(128).requires_grad_()
    with samebits.reproducible(), pytest.raises(Exception, match="score_mod captures"):
        torch.compile(flex_attention)(q, q, q, lambda score, b, h, i, j: score + bias[j]).sum().backward()
