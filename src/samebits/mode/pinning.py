"""Gives a call one precision in its forward pass, and again in each autograd node that it made."""

import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from samebits.mode.precision import stack as precision_stack
from samebits.runtime import graphs
from samebits.runtime.flags import uncompiled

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


class _Call(NamedTuple):
    hooks: "ModuleHooks"
    held: precision_stack.Held
    first_node: int
    frame: FrameType | None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Call] = []


_thread = _Thread()


def _module_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is graphs.MODULE_CALL:
            yield frame
        frame = frame.f_back


def end_interrupted_calls() -> None:
    """PyTorch calls no hook after Ctrl-C, so a pin that it interrupted is still in force."""
    calls = _thread.calls
    while calls and calls[-1].frame is not None and calls[-1].frame not in _module_frames():
        precision_stack.release(calls.pop().held)


class ModuleHooks:
    """Holds only the choice, so that a pinned module can be copied and pickled."""

    def __init__(self, choice: Mapping[str, str]) -> None:
        self.choice = choice

    @uncompiled
    def before(self, *_: Any) -> None:
        end_interrupted_calls()
        frame = next(_module_frames(), None)
        _thread.calls.append(_Call(self, precision_stack.hold(self.choice), graphs.next_node_number(), frame))

    @uncompiled
    def after(self, _module: nn.Module, args: Any, output: Any) -> None:
        end_interrupted_calls()
        # An earlier hook may have raised before ours ran.
        for call in reversed(_thread.calls):
            if call.hooks is self:
                _thread.calls.remove(call)
                precision_stack.release(call.held)
                pin_backward(results_of(output, args), call.first_node, self.choice)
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
