"""Finds where PyTorch, or an override of ours, takes an op apart in another way on a GPU. It needs no GPU.

Fake tensors have a device and no memory, so a call on them shows which ops it would reach there.
"""

import itertools
import re
from contextlib import ExitStack
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from samebits.catalog import grouping
from samebits.ops._core import backend
from samebits.runtime import dispatch

# What their forward op saves for them differs by device among fake tensors, and not under our overrides.
TAKE_SAVED = re.compile("(_norm|log_sigmoid|embedding_bag).*_backward")


def on_device(sample, device, move=Tensor.to):
    args, options = tree_map_only(Tensor, lambda x: move(x.detach(), device).requires_grad_(x.requires_grad), sample)
    return args, options | {"device": device} if "device" in options else options


class Listing(TorchDispatchMode):
    """Of the ops that compute, with their dtypes, sizes and plain arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "prim" and grouping.group_of(op.name(), across="hardware").kind != "moves data":
            values = (x for x in tree_leaves((args, kwargs)) if not isinstance(x, torch.device))
            described = [(x.dtype, x.numel()) if isinstance(x, Tensor) else repr(x) for x in values]
            self.calls.append((str(op), None if TAKE_SAVED.search(op.name()) else described))
        return op(*args, **(kwargs or {}))


def _fake(x, device):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


def _backward(nodes, device):
    """Calls each node of the graph, since autograd's engine would ask for a real GPU."""
    seen = set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen and node.next_functions:
            seen.add(node)
            gradients = [torch.empty(x.shape, dtype=x.dtype, device=device) for x in node._input_metadata]
            with torch.no_grad():
                getattr(node, "apply", node)(*gradients)
            nodes += [each for each, _ in node.next_functions]


def trace(op, sample, device):
    """The calls, forward and backward, and whether they came to an end. A look at a value ends them early."""
    with ExitStack() as stack:
        # Our composite overrides leave fake tensors to PyTorch, since a kernel would read their memory.
        stack.enter_context(mock.patch.object(dispatch, "has_fake_tensors", lambda: False))
        for name in ("has_kernels", "has_cpu_kernels"):
            stack.enter_context(mock.patch.object(backend, name, lambda _: False))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False))
        listing = stack.enter_context(Listing())
        try:
            args, options = on_device(sample, device, _fake)
            _backward([x.grad_fn for x in tree_leaves(op(*args, **options)) if isinstance(x, Tensor)], device)
        except Exception:
            return listing.calls, False
    return listing.calls, True


def parting(op, sample):
    """The first ops that differ between the devices, or None."""
    (cpu, cpu_ended), (gpu, gpu_ended) = (trace(op, sample, device) for device in ("cpu", "cuda"))
    pairs = (
        itertools.zip_longest(cpu, gpu, fillvalue=("nothing",))
        if cpu_ended and gpu_ended
        else zip(cpu, gpu, strict=False)
    )
    return next((f"{b[0]} for {a[0]}" for a, b in pairs if a != b), None)
