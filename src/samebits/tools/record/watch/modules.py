"""Keeps track of the module being run. The hooks are global, since a module's own would turn its fast path off."""

import sys
import warnings
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as hooks

from samebits.runtime.dispatch import untraced
from samebits.tools.record import places, state

_handles: list[Any] = []


def follow(on: bool) -> None:
    if on and not _handles:
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        _handles.append(hooks.register_module_forward_pre_hook(_enter))
        _handles.append(hooks.register_module_forward_hook(_leave, always_call=True))
    while _handles and not on:
        _handles.pop().remove()
        state.thread.modules = ()
        places.pop_anchor(every=True)


def _enter(module: nn.Module, _: Any) -> None:
    if torch.compiler.is_compiling() or (recorder := state.recorder) is None:
        return
    outer = state.thread.modules
    name = recorder.names.get(id(module))
    if name is None or name[0]() is not module:
        recorder.name(module, ".".join((*outer[-1:], type(module).__name__)))
        name = recorder.names[id(module)]
    state.thread.modules = (*outer, name[1])
    places.push_anchor(sys._getframe(1))


def _leave(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        state.thread.modules = state.thread.modules[:-1]
        places.pop_anchor()


untraced(_enter)
untraced(_leave)
