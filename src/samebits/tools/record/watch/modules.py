"""Keeps track of the module being run. The hooks are global, since a module's own would turn its fast path off."""

import sys
import warnings
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as hooks

from samebits.runtime.dispatch import untraced
from samebits.tools.record import places, state


class Names:
    """The paths of the modules that have run, and of their weights, by id."""

    def __init__(self) -> None:
        self._modules: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        self.weights: dict[int, str] = {}

    def path(self, module: nn.Module, outer: tuple[str, ...]) -> str:
        """A module that is new gets its class's name under the one that called it, and names all that it holds."""
        known = self._modules.get(id(module))
        if known is not None and known[0]() is module:
            return known[1]
        prefix = ".".join((*outer[-1:], type(module).__name__))
        for path, inner in module.named_modules(prefix=prefix):
            self._modules[id(inner)] = weakref.ref(inner), path
        self.weights.update((id(weight), path) for path, weight in module.named_parameters(prefix))
        return self._modules[id(module)][1]


_handles: list[Any] = []
_names: Names | None = None


def follow(names: Names | None) -> None:
    """None takes the hooks off."""
    global _names
    _names = names
    if names is not None and not _handles:
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        _handles.append(hooks.register_module_forward_pre_hook(_enter))
        _handles.append(hooks.register_module_forward_hook(_leave, always_call=True))
    while _handles and names is None:
        _handles.pop().remove()
        state.thread.modules = ()
        places.pop_anchor(every=True)


def _enter(module: nn.Module, _: Any) -> None:
    if torch.compiler.is_compiling() or (names := _names) is None:
        return
    outer = state.thread.modules
    state.thread.modules = (*outer, names.path(module, outer))
    places.push_anchor(sys._getframe(1))


def _leave(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        state.thread.modules = state.thread.modules[:-1]
        places.pop_anchor()


untraced(_enter)
untraced(_leave)
