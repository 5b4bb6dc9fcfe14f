"""Replays an unfused graph from CUDA graphs, as `mode="reduce-overhead"` asks, with Inductor's own recorder."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from samebits.runtime import generators, private, usage

# A replay would skip what these do on the host. `keyed_sampling` counts the calls of the first.
_ON_THE_HOST = ("multinomial", "_print", "manual_seed", "stream", "event")


def replaying(graph: GraphModule) -> Callable[..., Any] | None:
    """None where a replay might not do all that the graph does, or where gradients are needed."""
    placeholders = graph.graph.find_nodes(op="placeholder")
    inputs = [_value(node) for node in placeholders]
    outputs = [_value(node) for node in tree_leaves(graph.graph.output_node().args)]
    nodes = [node for part in graph.modules() if isinstance(part, GraphModule) for node in part.graph.nodes]
    tensors = [x for node in nodes for x in tree_leaves(_value(node)) if isinstance(x, Tensor)]
    devices = {x.device for x in tensors}
    static = [at for at, node in enumerate(placeholders) if _has_fixed_address(node)]
    changed = [at for at, x in enumerate(inputs) if isinstance(x, Tensor) and _is_changed(x)]
    if not (
        len(devices) == 1
        and (device := devices.pop()).type == "cuda"
        and all(isinstance(x, torch._subclasses.FakeTensor) and x.layout == torch.strided for x in tensors)
        and all(isinstance(x, Tensor | torch.SymInt) for x in inputs)
        and all(isinstance(x, Tensor) and not x.requires_grad for x in outputs)
        # Other inputs are copied, and the graph would change the copy, or return a view of it.
        and set(changed) <= set(static)
        and not _memory(outputs) & _memory([x for at, x in enumerate(inputs) if at not in static])
        and not any(word in str(node.target).lower() for node in nodes if "call" in node.op for word in _ON_THE_HOST)
        and not private.missing(private.CAPTURED)
    ):
        return None
    return _Replayer(graph, inputs, static, changed, device).run


class _Replayer:
    def __init__(
        self, graph: GraphModule, inputs: list[Any], static: list[int], changed: list[int], device: torch.device
    ) -> None:
        from torch._inductor.cudagraph_trees import cudagraphify_impl
        from torch._inductor.cudagraph_utils import get_placeholder_info

        self._graph, self._changed = graph, changed
        self._sizes = [at for at, x in enumerate(inputs) if not isinstance(x, Tensor)]
        # By the values of the dynamic sizes, for each of which a graph is recorded.
        self._capturable: dict[tuple[int, ...], bool] = {}
        self._replay = cudagraphify_impl(
            self._record,
            [x if isinstance(x, Tensor) else 0 for x in inputs],
            static,
            device_index=device.index,
            is_backward=False,
            is_inference=True,
            stack_traces=[None] * len(tree_leaves(graph.graph.output_node().args)),
            placeholders=tuple(get_placeholder_info(graph.graph)),
            mutated_input_idxs=tuple(changed),
        )

    def run(self, *args: Any) -> Any:
        sizes = tuple(args[at] for at in self._sizes)
        if generators.capturing() or not self._capturable.get(sizes, True):
            return self._graph.forward(*args)
        if sizes not in self._capturable:
            before = _thread_state()
            with _noting_waits() as waits:
                outputs = self._graph.forward(*args)
            self._capturable[sizes] = not waits and _thread_state() == before
            return outputs
        outputs = self._replay(list(args))
        torch.autograd.graph.increment_version([args[at] for at in self._changed])
        usage.count("compiled", "cuda graph")
        return tuple(outputs)

    def _record(self, inputs: list[Any]) -> list[Any]:
        args = tuple(inputs)
        inputs.clear()
        # A cached cast of a weight would be freed while the recording still reads it.
        caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            return list(self._graph.forward(*args))
        finally:
            torch.set_autocast_cache_enabled(caching)


def _value(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _has_fixed_address(placeholder: Node) -> bool:
    """True of parameters, buffers and what `torch._dynamo.mark_static_address` has marked, such as a static cache."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def _is_changed(example: Tensor) -> bool:
    return example.is_inference() or example._version > 0


def _memory(values: list[Any]) -> set[int]:
    return {x.untyped_storage()._cdata for x in values if isinstance(x, Tensor)}


def _thread_state() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cuda")


@contextmanager
def _noting_waits() -> Iterator[list[str]]:
    """On leaving, the list has an entry for each time that the host waited for the GPU, which a capture forbids."""
    waits: list[str] = []
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        warnings.filterwarnings("always", "called a synchronizing")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(before)
    for each in caught:
        if "called a synchronizing" in str(each.message):
            waits.append(str(each.message))
        else:
            warnings.showwarning(each.message, each.category, each.filename, each.lineno)
