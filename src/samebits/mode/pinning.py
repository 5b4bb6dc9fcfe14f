"""Gives a call one precision in its forward pass, and again in each autograd node that it made."""

import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from samebits.mode import precision_stack
from samebits.runtime import graphs
from samebits.runtime.flags import uncompiled
from samebits.runtime.inspection import tensors_among

_METADATA = "samebits.precision"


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
            pin_backward(gradients, first, self.choice)


def pin_backward(outputs: Iterable[Tensor | None], first_node: int, choice: Mapping[str, str]) -> None:
    for node in graphs.nodes_behind(outputs, range(first_node, graphs.next_node_number())):
        hooks = node.metadata.get(_METADATA)
        if hooks is None:
            hooks = node.metadata[_METADATA] = _NodeHooks(choice)
            node.register_prehook(hooks.before)
            node.register_hook(hooks.after)
        else:
            # An inner call was pinned first, and wins.
            hooks.choice = {**choice, **hooks.choice}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[tuple[ModuleHooks, precision_stack.Held, int]] = []


_thread = _Thread()


class ModuleHooks:
    """Holds only the choice, so that a pinned module can be copied and pickled."""

    def __init__(self, choice: Mapping[str, str]) -> None:
        self.choice = choice

    @uncompiled
    def before(self, *_: Any) -> None:
        _thread.calls.append((self, precision_stack.hold(self.choice), graphs.next_node_number()))

    @uncompiled
    def after(self, _module: nn.Module, _args: Any, output: Any) -> None:
        # An earlier hook may have raised before ours ran.
        for call in reversed(_thread.calls):
            if call[0] is self:
                _thread.calls.remove(call)
                precision_stack.release(call[1])
                pin_backward(tensors_among(output), call[2], self.choice)
                return


class Pin:
    """`remove()` frees the module again."""

    def __init__(self, module: nn.Module, choice: Mapping[str, str]) -> None:
        hooks = ModuleHooks(choice)
        self._handles: list[RemovableHandle] = [
            module.register_forward_pre_hook(hooks.before),
            module.register_forward_hook(hooks.after, always_call=True, prepend=True),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
