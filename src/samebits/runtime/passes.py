"""Runs passes of ours on Inductor's joint graph, which holds forward and backward before they are partitioned.

Importing this module imports the compiler.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.fx.node import map_arg

# Says whether it changed the graph.
Pass = Callable[[Graph], bool]

# What a new node takes over: where it came from, and what the partitioner is told about it.
_INHERITED = ("stack_trace", "nn_module_stack", "seq_nr", "custom", "partitioner_tag", "recompute", "ac_graph_id")


class _Passes(CustomGraphPass):
    """The user's passes, and then ours."""

    def __init__(self, theirs: Sequence[Any], ours: Sequence[Pass], files: tuple[str, ...]) -> None:
        self.theirs, self.ours, self.files = theirs, ours, files

    def __call__(self, graph: Graph) -> None:
        for theirs in self.theirs:
            theirs(graph)
        if sum(ours(graph) for ours in self.ours):
            graph.eliminate_dead_code()

    def uuid(self) -> Any:
        """Part of every cache key. None turns the caches off, as a pass with no identifier does by itself."""
        theirs = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.theirs]
        return (get_hash_for_files(self.files), *theirs) if all(theirs) else None


def added(ours: Sequence[Pass], sources: Sequence[Any]) -> AbstractContextManager[Any]:
    """Run these passes in what is compiled meanwhile. A change to their files, or to those of `sources`, recompiles."""
    theirs: Any = config.joint_custom_post_pass
    # The compiler's entry calls itself, and a model compiled ahead of time must run without Python.
    if isinstance(theirs, _Passes) or V.aot_compilation is True:
        return nullcontext()
    theirs = theirs if isinstance(theirs, list | tuple) else [theirs] if theirs else []
    files = (__file__, *(inspect.getfile(each) for each in (*ours, *sources)))
    return cast(AbstractContextManager[Any], config.patch(joint_custom_post_pass=_Passes(theirs, ours, files)))


def insert(before: Node, target: Callable[..., Any], *args: Any, **options: Any) -> Node:
    """A new call in front of a node, with the fake value that later passes expect."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, options)
    node.meta.update({key: before.meta[key] for key in _INHERITED if key in before.meta})
    args, options = map_arg((args, options), lambda arg: arg.meta["val"])
    fake_mode: Any = detect_fake_mode(before.meta["val"])
    with fake_mode, enable_python_dispatcher():
        node.meta["val"] = target(*args, **options)
    return node
