"""Runs a graph that Dynamo has captured with the very calls that eager code makes.

Inductor decomposes, fuses and tiles by the sizes that it sees, and AOTAutograd takes composite ops apart before our
overrides of them can run. Dynamo's graph still holds the program's own calls. Importing this imports the compiler.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._dynamo.backends.registry import lookup_backend
from torch._higher_order_ops.wrap import tag_activation_checkpoint, wrap_activation_checkpoint
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint, noop_context_fn

from samebits.runtime import captured_graphs

# PyTorch's own backends, whose results are meant to be those of eager code.
_REPLACED = ("inductor", "cudagraphs", "eager", "aot_eager", "aot_eager_decomp_partition")
_CHECKPOINTS = tag_activation_checkpoint, wrap_activation_checkpoint


def options_of(backend: Any) -> Mapping[str, Any] | None:
    """The Inductor options that one of PyTorch's backends stands for, or None for any other backend."""
    while True:
        if isinstance(backend, torch._TorchCompileInductorWrapper):
            return backend.config
        if isinstance(backend, torch._TorchCompileWrapper):
            backend = backend.compiler_fn
        elif hasattr(backend, "_torchdynamo_orig_backend"):
            backend = backend._torchdynamo_orig_backend
        elif hasattr(getattr(backend, "__self__", None), "backend_compile_fn"):
            # DDP cuts the graph up so that its reductions overlap the backward pass, as they do in eager code.
            backend = backend.__self__.backend_compile_fn
        else:
            name = next((name for name in _REPLACED if lookup_backend(name) is backend), None)
            return None if name is None else {"triton.cudagraphs": True} if name == "cudagraphs" else {}


def is_eager(backend: Any) -> bool:
    """Whether this is the backend with which `flex_attention` and `torch.cond` run under a tracer."""
    return getattr(backend, "__qualname__", "").startswith("make_eager_backend_with_torch_function_mode")


def compiled(graph: GraphModule, options: Mapping[str, Any]) -> Callable[..., Any]:
    keep_checkpoints(graph)
    with_cuda_graphs = options.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs)
    return (captured_graphs.replaying(graph) if with_cuda_graphs else None) or graph.forward


def keep_checkpoints(graph: GraphModule) -> None:
    """Dynamo leaves these to AOTAutograd. Run as they are, they save no memory, or redraw their dropout masks."""
    for part in (each for each in graph.modules() if isinstance(each, GraphModule)):
        nodes = [node for node in part.graph.nodes if node.target in _CHECKPOINTS]
        for node in nodes:
            node.target = _checkpoint
        if nodes:
            part.recompile()


def _checkpoint(region: GraphModule, *args: Any, **options: Any) -> Any:
    options.update(use_reentrant=False, context_fn=region.meta.get("_checkpoint_context_fn", noop_context_fn))
    return checkpoint(region, *args, **options)
