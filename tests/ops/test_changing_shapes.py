"""Under `torch.compile`, lengths that change with every step make one static graph and then one dynamic one."""

import pytest
import torch

from samebits import ops
from samebits.ops._core.draws import Draw
from tests.harness import assert_same_bits


def planned(out, index, src):
    return ops.index_add(out, 0, ops.IndexPlan(index, len(out)), src)


CALLS = {
    "index_put": lambda out, index, src: ops.index_put(out, (index,), src, accumulate=True),
    "index_put, two indices": lambda out, index, src: ops.index_put(out, (index, index % 8), src[:, 0]),
    "linear_cross_entropy": lambda out, index, src: ops.linear_cross_entropy(src, out, index),
    "plan": planned,
}


def graphs_for(fn):
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(fn, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for terms in (20, 33, 64, 71, 130):
        draw = Draw("changing")
        inputs = draw.values(terms // 2, 8), draw.index(terms, size=terms // 2), draw.values(terms, 8)
        assert_same_bits(compiled(*inputs), fn(*inputs))
    return len(graphs)


@pytest.mark.parametrize("name", CALLS)
def test_few_graphs_serve_every_length(name):
    # Making a plan breaks the graph.
    assert graphs_for(CALLS[name]) in ((2, 3) if name == "plan" else (2,))


def test_a_length_that_is_pinned_is_seen():
    assert graphs_for(lambda out, index, src: sum(src[::8].unbind())) == 5
