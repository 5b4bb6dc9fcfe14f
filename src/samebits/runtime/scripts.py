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
        _set_graph_executor_optimize
    """
}
# Nodes that compute without the dispatcher, as `torch.jit.optimize_for_inference` leaves them, or on a thread whose
# executor optimises.
_OPAQUE = re.compile(r"prim::(\w*mkldnn\w*|\w*FusionGroup|TensorExpr\w*Group|StaticSubgraph|fork)", re.IGNORECASE)

_opaque: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
# A graph has an executor for each state of autocast. These hold no optimised plan, which they would go on using.
_cleared: weakref.WeakKeyDictionary[Any, set[tuple[bool, bool]]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def _graph_of(function: Any) -> Any:
    """Modules of one class share it. Python has one object for a graph, for as long as something holds that."""
    return vars(function).setdefault("_samebits_graph", function.graph)


def has_graph(function: Any) -> bool:
    """A method of a C++ class has none."""
    try:
        _graph_of(function)
    except RuntimeError:
        return False
    return True


def opaque_node(function: Any) -> str | None:
    if (graph := _graph_of(function)) not in _opaque:
        found = _OPAQUE.search(function.inlined_graph.str(False))
        _opaque[graph] = found[0] if found else None
    return _opaque[graph]


def call_plain(function: Any, call: Callable[[], Any]) -> Any:
    """Run each node as it stands."""
    autocast = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    with _lock:
        if autocast not in (cleared := _cleared.setdefault(_graph_of(function), set())):
            function._debug_flush_compilation_cache()
            cleared.add(autocast)
    with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        return call()


def note_optimised(function: Any) -> None:
    if _cleared:
        _cleared.pop(function.graph, None)
