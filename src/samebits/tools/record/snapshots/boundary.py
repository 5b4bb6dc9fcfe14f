"""Finds where data enters a training step, and where the step's gradients are known.

Data enters in a loader's batch, in the arguments of an outermost module, or as the other operand of a function that
is applied outside any module to something that needs a gradient, such as the labels of a loss. A function mode finds
the last kind. It slows every call and would turn PyTorch's fast paths off, so it is on only between a module's return
and the backward pass, unless the script is seen to need more.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from samebits._patching import Function, Patcher
from samebits.formats.snapshot import Ending
from samebits.runtime import casting, generators, graphs, snapshots, watching
from samebits.runtime.dispatch import untraced
from samebits.runtime.flags import uncompiled
from samebits.tools.record import current, places, state
from samebits.tools.record.places import Place

_T = TypeVar("_T")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_patch = Patcher("recorder", "find what enters a step, for snapshots")


class Site(NamedTuple):
    place: Place
    # The user's line that led there, which tells an evaluation's call of a helper from the training's.
    caller: Place | None


def site() -> Site:
    frame = sys._getframe(1)
    found: list[Place] = []
    while len(found) < 2:
        if places.is_users_frame(frame):
            found.append(places.at(frame.f_code.co_filename, frame.f_lineno or 0))
        if frame.f_back is None:
            break
        frame = frame.f_back
    return Site(found[0] if found else places.here() or places.at("<unknown>", 0), found[1] if found[1:] else None)


@contextmanager
def aside() -> Iterator[None]:
    """For our own work in the middle of the script's."""
    with state.unwatched(), snapshots.functions_unwatched(), torch.no_grad(), casting.off():
        yield


class Observer:
    """Its `on_` methods are called on the training thread, and none of them inside a module or a backward pass."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.depth = 0
        # Whether to follow functions before a module has run, whether one has, and whether to see the inner ones.
        self.early = self.after_module = self.follows_inner = False
        # The last value with one element that the script used, for a step that ends before its backward pass.
        self.last: Tensor | None = None
        self._mode = _Functions()
        self._mode_on = self._in_mode = self._stepping = False
        self.decisions = 0

    def begin(self) -> None:
        _install()
        current.observer = self
        self.switch()

    def end(self, crashed: bool) -> None:
        if threading.get_ident() == self.thread:
            self.ask(self.on_exit, crashed)
        self.leave()

    def leave(self) -> None:
        if current.observer is self:
            current.observer = None
        self.switch()

    def mark(self) -> None:
        if _present() is self and not self.depth:
            self.decide("mark", None)
            self.after_step(None)

    def decide(self, ending: Ending, optimizer: Optimizer | None) -> None:
        self.after_module, self._stepping = False, True
        self.switch()
        self.ask(self.on_gradients, ending, optimizer)
        self.decisions += 1
        self.last = None

    def after_step(self, optimizer: Optimizer | None) -> None:
        if self._stepping:
            self._stepping = False
            self.ask(self.on_stepped, optimizer)
            self.switch()

    def switch(self, off: bool = False) -> None:
        wanted = (self.early or self.after_module) and not (off or self.depth or self._stepping)
        wanted = wanted and current.observer is self
        # While the mode handles a call it is off the stack, and PyTorch puts it back afterwards.
        if wanted != self._mode_on and not self._in_mode and threading.get_ident() == self.thread:
            snapshots.place_mode(self._mode, wanted)
            self._mode_on = wanted

    def ask(self, method: Callable[..., _T], /, *args: Any) -> _T | None:
        """No fault of ours may reach the script."""
        try:
            with aside():
                return method(*args) if current.observer is self else None
        except Exception as error:
            self.on_failure(error)
            return None

    def on_failure(self, error: Exception) -> None:
        raise NotImplementedError

    def on_module(self, module: nn.Module, arguments: Arguments) -> Arguments | None:
        """An outermost module is about to run with gradients on. It may be given other arguments."""

    def on_output(self, output: object) -> None:
        """That module has returned."""

    def on_enter(self, module: nn.Module) -> None:
        """With `follows_inner`, for every module."""

    def on_leave(self, module: nn.Module, output: object) -> None:
        """With `follows_inner`, for every module."""

    def on_function(self, name: str, arguments: Arguments) -> Arguments | None:
        """A function is about to be applied to something that needs a gradient."""

    def on_result(self, name: str, arguments: Arguments, result: Tensor | None) -> None:
        """That function has returned. `result` is what it added to the graph."""

    def on_batch(self, loader: str, batch: Any) -> tuple[Any] | None:
        """It may return another batch."""

    def on_scale(self, scaler: Any, loss: object) -> None:
        """A scaler that is enabled is about to scale a loss."""

    def on_backward(self, losses: list[Tensor]) -> None:
        """A backward pass that accumulates gradients is about to begin."""

    def on_gradients(self, ending: Ending, optimizer: Optimizer | None) -> None:
        """The step's gradients are known, and no optimizer has used them."""

    def on_stepped(self, optimizer: Optimizer | None) -> None:
        """The step is over."""

    def on_exit(self, crashed: bool) -> None:
        """The recording ends."""


def _present() -> Observer | None:
    observer = cast("Observer | None", current.observer)
    if observer is None or current.active() is None or observer.thread != threading.get_ident():
        return None
    # Under `torch.jit.trace`, ops of ours would become a part of the script's graph.
    traced = torch.jit.is_tracing()  # type: ignore[attr-defined]
    return None if traced or generators.capturing() or graphs.in_backward() or snapshots.in_transform() else observer


@cache
def _install() -> None:
    _patch.replace(nn.Module, "__call__", _calling_modules)
    # The mode can't be taken out from inside a call that it handles.
    _patch.wrap(Tensor, "backward", _without_mode)
    _patch.wrap(*watching.RUN_BACKWARD, _backward)
    _patch.wrap(*watching.NEXT_BATCH, _next_batch)
    _patch.wrap(torch.amp.GradScaler, "scale", _scale)
    _patch.wrap(torch.amp.GradScaler, "step", _scaler_step)
    register_optimizer_step_pre_hook(uncompiled(_before_step))
    register_optimizer_step_post_hook(uncompiled(_after_step))


def _calling_modules(original: Function) -> Function:
    """Global hooks would send every module down PyTorch's slow path, and are not shown keyword arguments."""

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        observer = cast("Observer | None", current.observer)
        if observer is None or (observer.depth and not observer.follows_inner):
            return original(module, *args, **kwargs)
        if (arguments := _enter(observer, module, (args, kwargs))) is None:
            return original(module, *args, **kwargs)
        output = None
        try:
            output = original(module, *arguments[0], **arguments[1])
        finally:
            _leave(observer, module, output)
        return output

    snapshots.pass_over(call)
    return call


def _enter(observer: Observer, module: nn.Module, arguments: Arguments) -> Arguments | None:
    if _present() is None:
        return None
    observer.depth += 1
    if observer.depth == 1:
        observer.switch()
        if torch.is_grad_enabled():
            other = observer.ask(observer.on_module, module, arguments)
            arguments = other or arguments
            observer.after_module = True
    if observer.follows_inner:
        observer.ask(observer.on_enter, module)
    return arguments


def _leave(observer: Observer, module: nn.Module, output: object) -> None:
    if observer.follows_inner:
        observer.ask(observer.on_leave, module, output)
    observer.depth -= 1
    if not observer.depth and torch.is_grad_enabled():
        observer.ask(observer.on_output, output)
    observer.switch()


class _Functions(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return _function(func, (args, kwargs or {}))


def _function(func: Any, arguments: Arguments) -> Any:
    observer = cast("Observer | None", current.observer)
    if observer is None or observer._in_mode or observer.thread != threading.get_ident():
        return func(*arguments[0], **arguments[1])
    observer._in_mode = True
    try:
        name = getattr(func, "__name__", "")
        first = None if name in ("__get__", "__set__") else _first_in_graph((*arguments[0], *arguments[1].values()))
        if first is None or observer.depth or _present() is None:
            return func(*arguments[0], **arguments[1])
        with state.unwatched(), snapshots.functions_unwatched():
            if first.numel() == 1 and not first.is_leaf:
                observer.last = first.detach()
        if not torch.is_grad_enabled():
            return func(*arguments[0], **arguments[1])
        other = observer.ask(observer.on_function, name, arguments)
        arguments = other or arguments
        result = func(*arguments[0], **arguments[1])
        made = _first_in_graph([arguments[0][0] if name == "__setitem__" else result])
        observer.ask(observer.on_result, name, arguments, None if made is None or made.is_leaf else made)
        return result
    finally:
        observer._in_mode = False


for _each in (_enter, _leave, _function, _Functions.__torch_function__):
    untraced(_each)


def _first_in_graph(values: Sequence[Any]) -> Tensor | None:
    for value in values:
        if isinstance(value, Tensor):
            if value.requires_grad:
                return value
        elif isinstance(value, list | tuple) and (found := _first_in_graph(value)) is not None:
            return found
    return None


@uncompiled
def _switch(off: bool) -> None:
    if (observer := _present()) is not None:
        observer.switch(off)


def _without_mode(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if current.observer is None or torch.compiler.is_compiling():
        return original(*args, **kwargs)
    _switch(True)
    try:
        return original(*args, **kwargs)
    finally:
        _switch(False)


def _backward(original: Function, /, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("accumulate_grad") and (observer := _present()) is not None:
        observer.ask(observer.on_backward, [each for each in outputs if isinstance(each, Tensor)])
        observer.after_module = False
    return original(outputs, *args, **kwargs)


def _next_batch(original: Function, iterator: Any) -> Any:
    batch = _without_mode(original, iterator)
    if (observer := _present()) is not None and torch.is_grad_enabled():
        return (observer.ask(observer.on_batch, snapshots.loader_of(iterator), batch) or (batch,))[0]
    return batch


def _scale(original: Function, scaler: Any, /, outputs: Any) -> Any:
    if (observer := _present()) is not None and scaler.is_enabled():
        observer.ask(observer.on_scale, scaler, outputs)
    return original(scaler, outputs)


def _scaler_step(original: Function, scaler: Any, /, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    observer = _present()
    before = None if observer is None else observer.decisions
    result = original(scaler, optimizer, *args, **kwargs)
    if observer is not None and observer.decisions == before and scaler.is_enabled():
        observer.decide("skipped", optimizer)
        observer.after_step(None)
    return result


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    if (observer := _present()) is None or watching.optimizer_depth() > 1:
        return None
    closure = next(filter(callable, (*args[1:2], kwargs.get("closure"))), None)
    if closure is None:
        observer.decide("optimizer", optimizer)
        return None
    before = observer.decisions

    def then_decide(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        # An optimizer may call it again, with weights of its own choosing.
        if observer.decisions == before:
            observer.decide("optimizer", optimizer)
        return loss

    if kwargs.get("closure") is closure:
        return args, kwargs | {"closure": then_decide}
    return (args[0], then_decide, *args[2:]), kwargs


def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (observer := _present()) is not None and watching.optimizer_depth() == 1:
        observer.after_step(optimizer)
