"""Tier 4: full-size samples repeat on a busy GPU, where stock PyTorch's kernels do not."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import samebits
from tests.harness import assert_same_bits
from tests.ops.gpu_checks import assert_a_graph_replays, assert_no_host_sync, assert_repeats_where_pytorch_varies
from tests.samples import full_sized, on_gpu, path

pytestmark = pytest.mark.gpu


def randn(*shape):
    return torch.randn(*shape, device="cuda")


def index(*shape, size):
    return torch.randint(size, shape, device="cuda")


SAMPLES = full_sized()
PICKS = ("scatter ", "max_unpool", "median")
# As PyTorch's kernels do.
WAITS = ("bincount", "ctc_loss_backward", "index_add of to_dense")
# In some releases these forward passes wait for the device or leave the stream.
UNCAPTURED = ("ps_roi_align", "deform")


@pytest.mark.parametrize("name", SAMPLES)
def test_one_output_where_pytorch_has_many(name):
    assert_repeats_where_pytorch_varies(path(SAMPLES[name]), *on_gpu(SAMPLES[name]))


@pytest.mark.parametrize("name", [name for name in SAMPLES if not name.startswith(PICKS)])
def test_as_accurate_as_pytorch(name):
    fn, *args = on_gpu(SAMPLES[name])
    with samebits.reproducible(fill_memory=True):
        found = fn(*args)
    wide = fn(*(x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in args))
    for ours, stock, exact in zip(*map(tree_leaves, (found, fn(*args), wide)), strict=True):
        if name in full_sized("sampling"):
            assert ours.is_contiguous()
        elif name not in full_sized("sparse"):
            assert ours.stride() == stock.stride()
        assert (ours - exact).norm() <= max(2 * (stock - exact).norm(), 4 * 2**-23 * exact.norm())


@pytest.mark.parametrize("name", [name for name in SAMPLES if not name.startswith(WAITS)])
def test_no_host_sync_and_graph_capture(name):
    call = on_gpu(SAMPLES[name])
    assert_no_host_sync(*call)
    if not name.startswith(UNCAPTURED):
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
