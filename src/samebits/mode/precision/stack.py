"""The choices of precision in force. The switches belong to the process, so all threads share one stack."""

import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from samebits.errors import SettingError
from samebits.mode.settings import NO_TF32
from samebits.runtime import level, tf32


@dataclass(eq=False)
class Held:
    before: tf32.State


_held: list[Held] = []
_lock = threading.RLock()
# Whether the switches are being put back, and not chosen.
restoring = False


def depth() -> int:
    return len(_held)


def hold(choice: Mapping[str, str]) -> Held:
    if level.current is level.Level.HARDWARE and "tf32" in choice.values():
        raise SettingError(NO_TF32)
    with _lock:
        held = Held(tf32.State.current())
        _held.append(held)
        try:
            tf32.choose(choice, _held[0].before)
        except BaseException:
            release(held)
            raise
        return held


def release(held: Held) -> None:
    global restoring
    with _lock:
        if held not in _held:
            return
        at = _held.index(held)
        del _held[at]
        if at < len(_held):
            # A later choice is still in force, and takes over the undoing.
            _held[at].before = held.before
            return
        restoring = True
        try:
            held.before.restore()
        finally:
            restoring = False


def suspend(choices: list[Held]) -> Callable[[], None]:
    """Release choices, and return a function that puts the switches as they are now in force again."""
    # Those made after the first of them too, which would otherwise take over its undoing.
    choices = _held[_held.index(choices[0]) :] if choices and choices[0] in _held else []
    now = tf32.State.current() if choices else None
    for held in reversed(choices):
        release(held)

    def resume() -> None:
        if now is not None:
            with _lock:
                choices[0].before = tf32.State.current()
                _held.extend(choices)
                now.restore()

    return resume


if hasattr(os, "register_at_fork"):
    # The thread that holds the lock may not exist in the child. `logging` resets its locks in the same way.
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
