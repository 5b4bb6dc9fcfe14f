"""Recomputes an activation checkpoint as it first ran, even if the level has changed since.

The second run must save the same tensors as the first, and the mode changes which kernels run and what they save.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from samebits._patching import Patcher
from samebits.runtime import level
from samebits.runtime.dispatch import Mark
from samebits.runtime.flags import Flags
from samebits.runtime.level import Level
from samebits.runtime.plans.sizes import needs_python

NAMES = {"torch.utils.checkpoint": "_CheckpointFrame.recompute_fn CheckpointFunction.forward"}

_State = tuple[Level, Flags]
_lock = threading.RLock()
# The backward passes that are now recomputing a checkpoint that isn't reentrant.
_recomputing: list[int] = []
_mark = Mark("Metal")  # tells the native launcher
_backward_pass = torch._C._current_graph_task_id


def current_node() -> Any:
    return torch._C._current_autograd_node()  # type: ignore[attr-defined]


def in_engine() -> bool:
    """Whether autograd's engine has made this call."""
    return _backward_pass() != -1


def may_be_running() -> bool:
    """In the engine: whether this call may be part of a forward pass that is run again, even with grad mode off."""
    node = current_node()
    if _recomputing or isinstance(node, torch.autograd.function.BackwardCFunction):
        needs_python("a backward pass that may be a recomputation")
    return (
        _backward_pass() in _recomputing
        # Off inside a custom function's forward.
        or not torch._C._is_fwd_grad_enabled()
        # The reentrant checkpoints of PyTorch, DeepSpeed, Megatron and others.
        or "checkpoint" in type(node).__name__.lower()
    )


def _marked(function: Callable[..., Any], *args: Any) -> Any:
    _recomputing.append(current := _backward_pass())
    try:
        with _mark.set():
            return function(*args)
    finally:
        _recomputing.remove(current)


def _state() -> _State:
    return level.current, Flags.current()


def _enter(state: _State) -> None:
    level.current = state[0]
    state[1].apply()


def _run_in(state: _State, function: Callable[..., Any], *args: Any) -> Any:
    # Autograd has a thread for each device.
    with _lock:
        before = _state()
        _enter(state)
        try:
            return function(*args)
        finally:
            _enter(before)


def at_current_level(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, to be run later as if it were called now."""
    state = _state()

    def call(*args: Any, **kwargs: Any) -> Any:
        bound = functools.partial(function, *args, **kwargs)
        return bound() if state[0] == level.current else _run_in(state, bound)

    return call


def keep_level(patch: Patcher, checkpoint: Any) -> None:
    """Takes `torch.utils.checkpoint`."""
    # For checkpoints that were made before the mode ever began.
    earlier = Level.OFF, Flags.current()

    def remember(frame: Any, function: Callable[..., Any]) -> None:
        vars(frame).update(recompute_fn=function, samebits_state=_state())

    def recall(frame: Any) -> Any:
        function, state = vars(frame)["recompute_fn"], vars(frame).get("samebits_state", earlier)
        if state[0] >= Level.BATCHES:
            function = functools.partial(_marked, function)
        return function if state[0] == level.current else functools.partial(_run_in, state, function)

    def reentrant(forward: Callable[..., Any], ctx: Any, function: Callable[..., Any], /, *args: Any) -> Any:
        return forward(ctx, at_current_level(function), *args)

    patch.set(checkpoint._CheckpointFrame, "recompute_fn", property(recall, remember))
    patch.wrap(checkpoint.CheckpointFunction, "forward", reentrant)
