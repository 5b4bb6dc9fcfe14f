"""Keeps TorchScript's executor from rewriting a graph, which it fuses after profiling the sizes of its first calls."""

import re
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

NAMES = {
    "torch._C": """
        ScriptFunction._debug_flush_compilation_cache ScriptMethod._debug_flush_compilation_cache
        _jit_set_profiling_mode _get_graph_executor_optimize _set_graph_executor_optimize
    """
}
# Nodes that compute without the dispatcher, as `torch.jit.optimize_for_inference` leaves them.
_OPAQUE = re.compile(r"prim::(\w*mkldnn\w*|\w*FusionGroup|TensorExpr\w*Group|StaticSubgraph)", re.IGNORECASE)

# For each graph whose executor holds a plain plan, its first opaque node or None. An executor keeps one plan.
_plain: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def _graph_of(function: Any) -> Any:
    """Modules of one class share it. Python has one object for a graph, for as long as something holds that."""
    return vars(function).setdefault("_samebits_graph", function.graph)


def opaque_node(function: Any) -> str | None:
    graph = _graph_of(function)
    if graph in _plain:
        return _plain[graph]
    found = _OPAQUE.search(function.inlined_graph.str(False))
    return found and found[0]


def call_plain(function: Any, call: Callable[[], Any]) -> Any:
    """Run each node as it stands."""
    graph = _graph_of(function)
    if graph in _plain:
        return call()
    with _lock:
        function._debug_flush_compilation_cache()
        # The executor reads these as it makes its plan, in the first call.
        profiling = torch._C._jit_set_profiling_mode(False)
        try:
            with torch.jit.optimized_execution(False):
                return call()
        finally:
            torch._C._jit_set_profiling_mode(profiling)
            _plain[graph] = opaque_node(function)


def restore(function: Any) -> None:
    """Let the executor optimise again."""
    if _plain and (graph := function.graph) in _plain:
        with _lock:
            _plain.pop(graph, None)
            function._debug_flush_compilation_cache()
