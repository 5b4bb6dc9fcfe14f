"""A compiled gather and scatter become one op, with the bits that they have in eager code."""

import pytest
import torch

import samebits
from tests.harness import assert_same_bits, counting, kernels_on_cpu, overridden
from tests.mode.compat.passes.graphs import assert_near, calls, in_float64, rewritten, with_gradients

NODES, EDGES = 23, 700


def graph(*row, nodes=NODES, edges=EDGES, dtype=torch.float32, device="cpu"):
    """Features, senders and receivers. Half of the edges go to one node, and none to the last."""
    torch.manual_seed(0)
    senders, receivers = torch.randint(nodes - 1, (2, edges), device=device)
    receivers[::2] = 3
    return torch.randn(nodes, *row, dtype=dtype, device=device, requires_grad=True), senders, receivers


def summed(x, receivers, messages):
    return torch.zeros_like(x).index_add(0, receivers, messages)


def plain(x, s, r):
    return summed(x, r, x[s])


def rectified(x, s, r):
    return summed(x, r, x[s].relu())


def weighted(x, s, r, w):
    return summed(x, r, w.unsqueeze(-1) * x.index_select(0, s))


def fused_forms(x, s, r):
    wide_s, wide_r = s[:, None].expand(-1, x.size(1)), r.view(-1, 1).expand(-1, x.size(1))
    zeros, (a, b, c, d, e) = torch.zeros_like(x), x.expand(5, -1, -1).unbind()
    return (
        rectified(a, s, r),
        zeros.scatter_add(0, wide_r, b.index_select(0, s)),
        zeros.scatter_reduce(0, wide_r, c.gather(0, wide_s), "sum"),
        zeros.index_put((r - NODES,), d[s - NODES], accumulate=True),
        (x.detach() * 2).index_add(0, r.int(), e[s.int()]),
    )


def assert_as_eager(function, args, sums, **options):
    with overridden():
        compiled, graphs = rewritten(function, **options)
        with counting() as ran:
            actual = with_gradients(compiled, *args)
        for ours, eager in zip(actual, with_gradients(function, *args), strict=True):
            assert_same_bits(ours, eager)
    assert ran["index_add/messages"] == sums
    assert_near(actual, with_gradients(function, *in_float64(*args)), 1e-5)
    return compiled, graphs


def saved_sizes(forward):
    return [node.meta["val"].numel() for node in forward.graph.output_node().all_input_nodes if "val" in node.meta]


def test_each_form_has_eagers_bits_and_saves_no_messages():
    _, graphs = assert_as_eager(fused_forms, graph(16), sums=10)
    assert max(saved_sizes(graphs[0])) < EDGES * 16
    assert calls(graphs, "aten.index.") == calls(graphs, "aten.gather") == 0


@pytest.mark.parametrize("row", [(20,), (3, 8)])
def test_weights_for_each_edge_and_head(row):
    args = (*graph(*row), torch.randn(EDGES, *row[:-1], requires_grad=True))
    _, graphs = assert_as_eager(weighted, args, sums=2)
    assert max(saved_sizes(graphs[0])) < EDGES * 16


def test_one_dynamic_graph_serves_any_size_and_narrow_rows():
    compiled, graphs = assert_as_eager(plain, graph(17), sums=2, dynamic=True)
    for args in (graph(40, nodes=90, edges=5), graph(3, edges=6000)):
        with overridden() as ran:
            for ours, eager in zip(with_gradients(compiled, *args), with_gradients(plain, *args), strict=True):
                assert_same_bits(ours, eager)
    assert ran["index_add/fixed_point"] and len(graphs) == 2


def test_what_is_no_message_passing_stays():
    def others(x, s, r, table):
        zeros, wide = torch.zeros_like(x), r[:, None].expand(-1, 16)
        return (
            summed(x, r, x[s] - x[r]),
            summed(x, r, x[s].cumsum(0)),
            summed(x, r, table[s].tanh()),
            summed(x, r, torch.where(x[(r + 1) % NODES] > 0, x[s], 0)),
            summed(x[:, :8], r, x[:, :8][s]),
            zeros.index_put((r,), x[s]),
            zeros.scatter_reduce(0, wide, x[s], "amax"),
            zeros.scatter_add(0, (wide + torch.arange(16)) % NODES, x[s]),
            zeros.scatter_add(0, wide[:, :15], x[s]),
            x.scatter_reduce(0, wide, x[s], "sum", include_self=False),
        )

    with overridden() as ran, torch.no_grad():
        compiled, _ = rewritten(others)
        args = (*graph(16), torch.randn(10 * EDGES, 16))
        torch.testing.assert_close(compiled(*args), others(*args))
    assert not ran["index_add/messages"]


@pytest.mark.parametrize(("rows", "inside"), [(10 * EDGES, True), (10 * EDGES, False), (EDGES, True)])
def test_gradients_use_the_rows_that_were_picked_before_a_table_changed(rows, inside):
    def scores(x, s, r, memory):
        found = (memory[s] * x[r]).sum(1)
        if inside:
            memory.neg_()
        return found

    def gradient(function):
        x, s, r = graph(16)
        total = function(x, s, r, memory := torch.randn(rows, 16)).sum()
        if not inside:
            memory.neg_()
        return torch.autograd.grad(total, x)[0]

    with overridden() as ran:
        actual = gradient(rewritten(scores)[0])
    assert not ran["index_add/messages"]
    # Inductor itself saves a small table.
    torch.testing.assert_close(actual, gradient(scores if rows > EDGES else rewritten(scores)[0]), atol=1e-4, rtol=0)


def test_batch_norms_running_statistics_stop_no_fusion():
    norm = torch.nn.BatchNorm1d(16)
    with overridden() as ran:
        with_gradients(rewritten(lambda x, s, r: plain(norm(x), s, r))[0], *graph(16))
    assert ran["index_add/messages"] == 2


def test_indices_are_checked_as_in_eager_code():
    def strict(x, s, r):
        return summed(x, r, x.index_select(0, s))

    x, s, r = graph(16)
    for function, bad in ((plain, [(NODES, 0), (-NODES - 1, 0), (0, NODES), (0, -1)]), (strict, [(-1, 0)])):
        with overridden(), torch.no_grad():
            compiled, graphs = rewritten(function)
            for s[5], r[5] in bad:
                for call in (function, compiled):
                    with pytest.raises(IndexError):
                        call(x, s, r)
        assert calls(graphs, "sum_messages") == 1


@pytest.mark.parametrize(("dtype", "fused"), [(torch.float32, 1), (torch.bfloat16, 0)], ids=str)
def test_half_precision_products_keep_their_rounding(dtype, fused):
    def mixed(x, s, r, w):
        messages = w.unsqueeze(1) * x[s]
        return x.new_zeros(x.shape, dtype=messages.dtype).index_add(0, r, messages)

    args = (*graph(16, dtype=torch.bfloat16), torch.randn(EDGES, dtype=dtype))
    with overridden() as ran:
        actual, expected = (with_gradients(each, *args) for each in (rewritten(mixed)[0], mixed))
    assert ran["index_add/messages"] == fused
    for ours, eagers in zip(actual, expected, strict=True):
        assert_same_bits(ours, eagers)


@pytest.mark.parametrize("name", ["GIN", "GCN", "GraphSAGE", "GAT"])
def test_pytorch_geometrics_layers_are_fused_and_share_their_sorts(name):
    models = pytest.importorskip("torch_geometric.nn")
    x, *edges = graph(32)
    options = {"GAT": {"heads": 2, "add_self_loops": False}, "GCN": {"add_self_loops": False}}.get(name, {})
    model, args = getattr(models, name)(32, 32, 2, **options), (x, torch.stack(edges))
    with overridden() as ran:
        compiled, graphs = rewritten(model, dynamic=name == "GIN")
        actual = with_gradients(compiled, *args)
    assert (ran["index_add/messages"], calls(graphs, "group_edges")) == (4, 2)
    assert_near(actual, with_gradients(model.double(), *in_float64(*args)), 1e-4)


def test_a_users_pass_runs_first_and_is_part_of_the_cache_key():
    from torch._inductor import config
    from torch._inductor.custom_graph_pass import CustomGraphPass

    seen = []

    class Theirs(CustomGraphPass):
        def __init__(self, name):
            self.name = name

        def __call__(self, graph):
            seen.append((calls([graph.owning_module], "samebits"), config.joint_custom_post_pass.uuid()))

        def uuid(self):
            return self.name

    for theirs in (Theirs("a"), Theirs("b"), Theirs("c").__call__):
        with overridden() as ran, config.patch(joint_custom_post_pass=theirs), torch.no_grad():
            rewritten(plain)[0](*graph(16))
            assert config.joint_custom_post_pass == theirs
        assert ran["index_add/messages"] == 1
    ours = seen[0][1][0]
    assert seen == [(0, (ours, "a")), (0, (ours, "b")), (0, None)]


def test_nothing_is_fused_outside_the_mode(monkeypatch):
    with samebits.reproducible():
        monkeypatch.setattr("samebits.runtime.level.all_on_cpu", True)
    with counting() as ran, torch.no_grad():
        rewritten(plain)[0](*graph(16))
    assert not ran


def test_the_kernels_give_the_references_bits():
    pytest.importorskip("triton")
    x, s, r = (each.detach() for each in graph(2, 8, edges=300))
    weights, ops = torch.randn(300, 2, 1), torch.ops.samebits

    def call(edges):
        groups = ops.group_edges(r[:edges], NODES, False)
        return ops.sum_messages(x, s[:edges] - NODES, True, weights[:edges], r[:edges], *groups, x)

    expected = call(300)
    with kernels_on_cpu():
        assert_same_bits(call(300), expected)
        assert_same_bits(call(0), x)


@pytest.mark.gpu
def test_compiled_on_a_gpu_it_repeats_with_eagers_bits():
    def layers(x, y, s, r, w):
        return rectified(x, s, r), weighted(y, s, r, w)

    x, s, r = graph(64, nodes=5000, edges=200_000, device="cuda")
    y = torch.randn(5000, 4, 16, device="cuda", requires_grad=True)
    args = (x, y, s, r, torch.randn(len(s), 4, device="cuda"))
    torch.compiler.reset()
    compiled = torch.compile(layers, fullgraph=True, dynamic=True)
    first, *later = (with_gradients(compiled, *args)[0] for _ in range(10))
    assert not all(torch.equal(first, each) for each in later), "the control didn't vary"

    with samebits.reproducible():
        eager = with_gradients(layers, *args)
        with counting() as ran:
            runs = [with_gradients(compiled, *args) for _ in range(5)]
    assert ran["index_add/messages"] == 20, ran
    assert_near(runs[0], with_gradients(layers, *in_float64(*args)), 1e-5)
    for run in runs:
        for ours, expected in zip(run, eager, strict=True):
            assert_same_bits(ours, expected)
