"""Recomputes an activation checkpoint as it first ran, even if the level has changed since.

The second run must save the same tensors as the first, and the mode changes which kernels run and what they save.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

from samebits._patching import Patcher
from samebits.runtime import level
from samebits.runtime.flags import Flags
from samebits.runtime.level import Level

NAMES = {"torch.utils.checkpoint": "_CheckpointFrame.recompute_fn"}

_State = tuple[Level, Flags]
_lock = threading.RLock()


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
    """Takes `torch.utils.checkpoint`. A reentrant checkpoint needs nothing: it keeps no tensor from its first run."""
    # For checkpoints that were made before the mode ever began.
    earlier = Level.OFF, Flags.current()

    def remember(frame: Any, function: Callable[..., Any]) -> None:
        vars(frame).update(recompute_fn=function, samebits_state=_state())

    def recall(frame: Any) -> Any:
        function, state = vars(frame)["recompute_fn"], vars(frame).get("samebits_state", earlier)
        return function if state[0] == level.current else functools.partial(_run_in, state, function)

    patch.set(checkpoint._CheckpointFrame, "recompute_fn", property(recall, remember))
