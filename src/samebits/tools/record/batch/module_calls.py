"""Tells listeners when a module is called. The hooks are global, since a module's own would turn its fast path off."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from samebits.runtime import watching
from samebits.runtime.dispatch import untraced


class Listener(NamedTuple):
    # Gets the module, and its positional and keyword arguments.
    enter: Callable[[nn.Module, Any], object]
    leave: Callable[[], object] = bool
    # None for every thread.
    thread: int | None = None


_listeners: list[Listener] = []


def add(listener: Listener) -> None:
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
    _listeners.append(listener)
    watching.set_module_hooks((_enter, _leave))


@contextmanager
def listening(enter: Callable[[nn.Module, Any], object], leave: Callable[[], object] = bool) -> Iterator[None]:
    """In this thread."""
    with warnings.catch_warnings():
        add(listener := Listener(enter, leave, threading.get_ident()))
        try:
            yield
        finally:
            _listeners.remove(listener)
            if not _listeners:
                watching.set_module_hooks(None)


def _ours() -> list[Listener]:
    return [each for each in _listeners if each.thread in (None, threading.get_ident())]


def _enter(module: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling():
        for listener in _ours():
            listener.enter(module, (args, watching.hooked_kwargs(sys._getframe(1))))


def _leave(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        for listener in _ours():
            listener.leave()


untraced(_enter)
untraced(_leave)
