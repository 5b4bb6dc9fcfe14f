"""Inductor's passes and partitioner without its code generation, which is slow on the CPU."""

import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._pytree import tree_map_only


def rewritten(function, **options):
    """The function compiled to graphs that run eagerly, and the list that they are added to."""
    graphs = []

    def keep(graph, inputs, **_):
        graphs.append(graph)
        # Generated code doesn't see which inputs need gradients.
        return make_boxed_func(lambda *args: graph.forward(*tree_map_only(torch.Tensor, torch.detach, args)))

    def backend(graph, inputs):
        from torch._inductor import compile_fx

        with torch._functorch.config.patch(enable_autograd_cache=False):
            return compile_fx.compile_fx(graph, inputs, inner_compile=keep)

    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **{"dynamic": False} | options), graphs


def calls(graphs, name):
    return sum(name in str(node.target) for graph in graphs for node in graph.graph.nodes)


def with_gradients(function, *args, learned=()):
    """The results, and then the gradients of all that needs one, for a fixed gradient of the results."""
    results = function(*args)
    results = results if isinstance(results, tuple) else (results,)
    upstream = [torch.arange(x.numel(), device=x.device).mul(0.7).sin().bfloat16().view(x.shape).to(x) for x in results]
    leaves = [x for x in (*args, *learned) if x.requires_grad]
    return [*(x.detach() for x in results), *torch.autograd.grad(results, leaves, upstream)]


def in_float64(*tensors):
    return [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in tensors]


def assert_near(actual, exact, tolerance):
    errors = [float((x - y).abs().max() / y.abs().max()) for x, y in zip(actual, exact, strict=True)]
    assert all(error <= tolerance for error in errors), f"errors of the results, then of the gradients: {errors}"
