"""Across batches, a graph alone has the bits that it has in a batch."""

import os
import random

import pytest
import torch

import samebits
from samebits import ops
from samebits.errors import UnsupportedError
from samebits.ops._core.draws import Draw
from tests.harness import DEVICES, assert_same_bits, counting, kernels_on_cpu, references_on_cpu

each_device = pytest.mark.parametrize("device", DEVICES)


def across_batches():
    return samebits.reproducible(across="batches")


def scatters(seed, dtype):
    """Each kind of reduction, with NaN, infinities and signed zeros among its terms."""
    draw, pick = Draw(f"scatter {seed}"), random.Random(seed)
    size, terms, width = pick.choice([3, 40, 9000]), pick.choice([5, 300, 500]), pick.choice([1, 5, 150])
    how = ("sum", "mean", "prod", "amax", "amin")[seed % 5]
    out, src = (draw.values(2, n, width, dtype=dtype, near_one=how == "prod", special=4000) for n in (size, terms))
    index = draw.index(1, terms, 1, size=size).expand(src.shape)
    if seed % 3 == 0:
        out, src = (x.mT.contiguous().mT for x in (out, src))
    return out.scatter_reduce_(1, index, src, how, include_self=seed % 2 == 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_cpus_kernel_has_the_references_bits(dtype):
    for seed in range(10 if dtype == torch.float32 else 5):
        with across_batches(), counting() as ran:
            ours = scatters(seed, dtype)
            with references_on_cpu():
                assert_same_bits(ours, scatters(seed, dtype))
        assert ran["scatter_reduce/chain"] == 2
        if dtype == torch.float32:
            torch.testing.assert_close(ours, scatters(seed, dtype), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="the GPU runs these kernels instead")
def test_long_chains_among_many_empty_rows_in_the_interpreter():
    draw = Draw("hubs")
    index, src = draw.index(900, size=30000), draw.values(900, 2)
    matrix = torch.sparse_coo_tensor(
        torch.stack([index, torch.arange(900)]), src[:, 0], (30000, 900), check_invariants=True
    )
    with across_batches():
        expected = matrix @ src
        with kernels_on_cpu():
            assert_same_bits(matrix @ src, expected)


@each_device
def test_ops_by_name_and_counts_take_the_same_chain(device):
    draw = Draw("by name", device)
    index, src, zeros = draw.index(20000, size=4), draw.values(20000), torch.zeros(4, device=device)
    expected = torch.zeros(4).index_add(0, index.cpu(), src.cpu())
    assert not torch.equal(ops.index_add(zeros, 0, index, src).cpu(), expected)
    with across_batches():
        assert_same_bits(ops.index_add(zeros, 0, index, src), expected)
        assert_same_bits(ops.index_add(zeros, 0, ops.IndexPlan(index, 4), src), expected)
        assert_same_bits(zeros.put(index - 4, src, accumulate=True), expected)
        assert_same_bits(index.bincount(src), expected)


def test_bad_indices_and_unserved_calls_raise():
    x, index = torch.ones(3, 2), torch.tensor([0, 1, 3])
    with across_batches():
        with pytest.raises(IndexError, match="index 3 is out of bounds"):
            x.index_add(0, index, x)
        with pytest.raises(UnsupportedError, match="complex64"):
            x.cfloat().scatter(0, index[:2, None], 2, reduce="multiply")
        with pytest.raises(UnsupportedError, match="sparse"):
            x.to_sparse_csc() @ x.T.to_sparse_csc()


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("multiply", [torch.matmul, torch.sparse.mm])
def test_a_graphs_square_is_the_same_among_other_graphs(layout, multiply):
    generator = torch.Generator().manual_seed(0)
    graphs = [torch.randn(size, size, generator=generator).relu() for size in (5, 70, 33)]
    with across_batches():
        alone, among = (x.to_sparse(layout=layout) for x in (graphs[1], torch.block_diag(*graphs)))
        alone, among = multiply(alone, alone), multiply(among, among)
    assert alone.layout == layout
    assert_same_bits(alone.to_dense(), among.to_dense()[5:75, 5:75])
    torch.testing.assert_close(alone.to_dense(), (graphs[1].double() @ graphs[1].double()).float())


@each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pyg_models(device, dtype):
    pyg = pytest.importorskip("torch_geometric")
    torch.manual_seed(0)
    graphs = [
        pyg.data.Data(torch.randn(nodes, 12).to(dtype), torch.randint(nodes, (2, edges))).to(device)
        for nodes, edges in ((1, 0), (7, 30), (400, 9000), (30, 12000))
    ]
    kinds = (pyg.nn.GCN, pyg.nn.GAT, pyg.nn.GIN, pyg.nn.GraphSAGE)
    models = [kind(12, 24, 2, **{"heads": 4} if kind is pyg.nn.GAT else {}).to(device, dtype).eval() for kind in kinds]
    pools = (pyg.nn.global_add_pool, pyg.nn.global_mean_pool, pyg.nn.global_max_pool)

    @torch.no_grad()
    def by_graph(model, *graphs):
        batch = pyg.data.Batch.from_data_list(graphs)
        nodes = model(batch.x, batch.edge_index)
        pooled = torch.stack([pool(nodes, batch.batch) for pool in pools], 1)
        return [torch.cat(both) for both in zip(nodes.split([len(x.x) for x in graphs]), pooled, strict=True)]

    def alone_and_together():
        return [
            (by_graph(model, graph)[0], result)
            for model in models
            for graph, result in zip(graphs, by_graph(model, *graphs), strict=True)
        ]

    with across_batches(), counting() as ran:
        ours = alone_and_together()
    assert ran["scatter_add/chain"]
    for alone, together in ours:
        assert_same_bits(alone, together)
    if dtype == torch.float32:
        with samebits.reproducible():
            default = alone_and_together()
        assert not all(torch.equal(*pair) for pair in default)
        for (actual, _), (expected, _) in zip(ours, default, strict=True):
            assert (actual - expected).norm() < 1e-5 * expected.norm()
