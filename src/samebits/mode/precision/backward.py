"""Gives each autograd node the precision of the call that made it."""

import weakref
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from samebits.mode.precision import stack as precision_stack
from samebits.runtime import graphs

_METADATA = "samebits.precision"
# How far into a result to look for tensors.
_DEPTH = 8


class _NodeHooks:
    def __init__(self, choice: Mapping[str, str]) -> None:
        self.choice = choice
        self._running: tuple[precision_stack.Held, int] | None = None

    def before(self, _: Any) -> None:
        held = precision_stack.hold(self.choice)
        self._running = held, graphs.next_node_number()
        # If the node raises, `after` is never called.
        witness = _NodeHooks({})
        weakref.finalize(witness, precision_stack.release, held)
        graphs.keep_until_backward_ends(witness)

    def after(self, gradients: Iterable[Tensor | None], _: Any) -> None:
        if self._running is not None:
            (held, first), self._running = self._running, None
            precision_stack.release(held)
            # With create_graph, for the second derivative.
            apply(gradients, first, self.choice)


def apply(outputs: Iterable[Tensor | None], first_node: int, choice: Mapping[str, str]) -> None:
    for node in graphs.nodes_behind(outputs, range(first_node, graphs.next_node_number())):
        hooks = node.metadata.get(_METADATA)
        if hooks is None:
            hooks = node.metadata[_METADATA] = _NodeHooks(choice)
            node.register_prehook(hooks.before)
            node.register_hook(hooks.after)
        else:
            # An inner call came first, and its choice wins.
            hooks.choice = {**choice, **hooks.choice}


def results_of(output: object, args: Iterable[object]) -> list[Tensor]:
    """The tensors in what a call returned, be it a distribution or the like, and those it may have written to."""
    found = [arg for arg in args if isinstance(arg, Tensor)]
    level, seen = [output], set()
    for _ in range(_DEPTH):
        values, level = level, []
        for value in values:
            if isinstance(value, Tensor):
                found.append(value)
            elif id(value) not in seen and not isinstance(value, type | ModuleType | nn.Module):
                seen.add(id(value))
                level += _members(value)
    return found


def _members(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots)]
