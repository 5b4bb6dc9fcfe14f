"""What tier 4 asks of every call."""

import torch
from torch.utils._pytree import tree_leaves

import samebits
from tests.harness import assert_same_bits, counting


def assert_repeats_where_pytorch_varies(path, fn, *args):
    assert samebits.probe(fn, *args, runs=50, busy=True, cpu_control=False).distinct > 1
    with samebits.reproducible(), counting() as ran:
        assert samebits.probe(fn, *args, runs=50, busy=True, cpu_control=False).distinct == 1
    assert ran[path] >= 50


def assert_no_host_sync(fn, *args):
    with samebits.reproducible():
        fn(*args)
        torch.cuda.set_sync_debug_mode("error")
        try:
            fn(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def assert_a_graph_replays(fn, *args):
    with samebits.reproducible():
        expected, graph = fn(*args), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = tree_leaves(fn(*args))
    for _ in range(2):
        for result in captured:
            result.fill_(7)
        graph.replay()
        for result, wanted in zip(captured, tree_leaves(expected), strict=True):
            assert_same_bits(result, wanted)
