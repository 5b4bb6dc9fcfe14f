"""`precision(...).pin(module)`. Users' pickled models name this module, so its classes must stay here."""

import sys
import threading
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from samebits.mode.precision import backward
from samebits.mode.precision import stack as precision_stack
from samebits.runtime import graphs
from samebits.runtime.flags import uncompiled


class _Call(NamedTuple):
    """A call of a pinned module that is under way."""

    hooks: "ModuleHooks"
    held: precision_stack.Held
    first_node: int
    frame: FrameType | None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Call] = []


_thread = _Thread()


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
    def after(self, _module: object, args: Any, output: Any) -> None:
        end_interrupted_calls()
        # An earlier hook may have raised before ours ran.
        for call in reversed(_thread.calls):
            if call.hooks is self:
                _thread.calls.remove(call)
                precision_stack.release(call.held)
                backward.apply(backward.results_of(output, args), call.first_node, self.choice)
                return


class Pin:
    """`remove()` frees the module again."""

    def __init__(self, module: nn.Module, choice: Mapping[str, str]) -> None:
        hooks = ModuleHooks(choice)
        self._handles = [
            module.register_forward_pre_hook(hooks.before),
            module.register_forward_hook(hooks.after, always_call=True, prepend=True),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()


def end_interrupted_calls() -> None:
    """PyTorch calls no hook after Ctrl-C, so a pin that it interrupted is still in force."""
    calls = _thread.calls
    while calls and calls[-1].frame is not None and calls[-1].frame not in _module_frames():
        precision_stack.release(calls.pop().held)


def _module_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is graphs.MODULE_CALL:
            yield frame
        frame = frame.f_back
