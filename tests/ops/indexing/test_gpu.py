"""Tier 4 for scatters and sparse products, beyond what test_full_size.py asks of every op."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import samebits
from samebits import ops
from tests.harness import assert_same_bits, counting
from tests.samples import full_sized, on_gpu

pytestmark = pytest.mark.gpu


def randn(*shape):
    return torch.randn(*shape, device="cuda")


def skewed(terms, size):
    return (size ** torch.rand(terms, device="cuda")).long() - 1


SAMPLES = full_sized("indexing", "sparse")


def test_the_last_write_wins():
    fn, src, index = on_gpu(SAMPLES["scatter scalars"])
    with samebits.reproducible():
        ours = fn(src, index)
    last = index.new_full(ours.shape, -1).scatter_reduce_(0, index, torch.arange(len(src), device="cuda"), "amax")
    assert torch.equal(ours, torch.where(last < 0, 0, src[last]))


@pytest.mark.parametrize("width", [64, 256])
def test_scratch_for_wide_rows_is_under_a_quarter_of_the_input(width):
    src, index, out = randn(500_000, width), skewed(500_000, 20_000), randn(20_000, width)
    with samebits.reproducible():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out.index_add_(0, index, src)
    assert 0 < torch.cuda.max_memory_allocated() - before < src.nbytes / 4


def test_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free GPU memory")
    rows, width, many = (1 << 21) + 9, 1 << 10, (1 << 31) + 5
    x = torch.zeros(rows, width, dtype=torch.bfloat16, device="cuda")
    ends = torch.tensor([rows - 1, 0, rows - 1], device="cuda")
    with samebits.reproducible(), counting() as ran:
        x.index_add_(0, ends, x.new_ones(3, width))
        x.view(-1).put_(ends * width + 1, x.new_tensor([5, 6, 7]))
        x.view(-1).index_add_(0, ends * width + 2, x.new_tensor([1, 2, 3]))
        assert x[ends[:2], :4].tolist() == [[2, 7, 6, 2], [1, 6, 3, 1]]
        sums = x.new_zeros(2, width).index_add_(0, torch.arange(rows, device="cuda") // (rows - 1), x)
        assert torch.equal(sums, x[[0, -1]])
        flat, first = x.view(-1)[:many].zero_(), ends[1].expand(many)
        flat[-2:] = x.new_tensor([3, 4])
        assert x.new_zeros(1).index_add_(0, first, flat).item() == 7
        assert x.new_zeros(1).index_copy_(0, first, flat).item() == 4
    assert ran["index_add/segment"] == 3 and ran["index_add/fixed_point"] == ran["index_copy/last_write"] == 1


OUT_OF_RANGE = {
    "small": "torch.zeros(9, 2).index_add_(0, torch.tensor([9]), torch.ones(1, 2))",
    "sorted": "torch.zeros(9, 32).index_add_(0, torch.full((999,), -1), torch.ones(999, 32))",
    "bins": "torch.zeros(9).index_add_(0, torch.full((99999,), 2**32), torch.ones(99999))",
    "two indices": "torch.zeros(4, 5).index_put_((torch.tensor([0, 0]), torch.tensor([1, 5])), torch.ones(2))",
    "column": "torch.sparse_csr_tensor([0, 1], [7], [1.0], (1, 3), device='cuda') @ torch.ones(3)",
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_index_out_of_range_is_an_error(name):
    setup = "import torch, samebits; samebits.set_seed(0); torch.set_default_device('cuda')"
    script = f"{setup}; {OUT_OF_RANGE[name]}; torch.cuda.synchronize()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=os.environ)
    assert done.returncode != 0 and "samebits: index out of bounds" in done.stdout + done.stderr, done.stderr


@pytest.mark.parametrize("kind", ["GCN", "GraphSAGE", "GAT", "PNA"])
def test_unmodified_graph_networks_train_to_the_same_weights(kind):
    gnn = pytest.importorskip("torch_geometric.nn")
    torch.manual_seed(0)
    x, labels, edges = randn(5000, 32), skewed(5000, 7), torch.stack([skewed(90_000, 5000), skewed(90_000, 5000)])
    options = (
        {"aggregators": ["mean", "max", "std"], "scalers": ["identity"], "deg": torch.ones(4)} if kind == "PNA" else {}
    )

    def train():
        torch.manual_seed(0)
        net = getattr(gnn, kind)(32, 32, 2, 7, **options).cuda()
        optimizer, losses = torch.optim.SGD(net.parameters(), 0.01), []
        for _ in range(5):
            optimizer.zero_grad()
            losses.append(F.cross_entropy(net(x, edges), labels))
            losses[-1].backward()
            optimizer.step()
        return torch.cat([torch.stack(losses), *(p.flatten() for p in net.parameters())]).detach()

    stock = [train() for _ in range(3)]
    assert not all(torch.equal(run, stock[0]) for run in stock)
    with samebits.reproducible(), counting() as ran:
        ours = train()
        assert_same_bits(train(), ours)
    assert ran["scatter_add/segment"] and ran["index_add/segment"]
    torch.testing.assert_close(ours, stock[0], rtol=1e-3, atol=1e-4)


def test_complex_products_use_the_reference():
    src, index = torch.polar(1 + randn(999) / 99, randn(999)), skewed(999, 9)
    ours = ops.scatter_reduce(src.new_ones(9), 0, index, src, "prod")
    torch.testing.assert_close(ours.cpu(), src.new_ones(9).cpu().scatter_reduce(0, index.cpu(), src.cpu(), "prod"))
