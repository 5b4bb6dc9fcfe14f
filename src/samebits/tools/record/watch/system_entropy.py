"""The operating system's randomness, where the user's own code asks for it, or Numba for its own generators."""

import hashlib
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from samebits._patching import Patcher
from samebits.tools.record import hooks, places
from samebits.tools.record.places import Place
from samebits.tools.record.watch import draws

_patch = Patcher("recorder", "note requests for the operating system's randomness")
# Frames to skip in search of the caller. Not the launcher's: an unseeded NumPy generator is a suspect of its own.
_SKIPPED_MODULES = ("samebits.tools.record.watch.", "samebits._patching.wrapping.", "random.", "secrets.", "uuid.")
# Numba's compiled code asks `os.urandom` for a whole state of this size at its first draw.
_NUMBA_STATE_BYTES = 624 * 4
# The first line that names `random` in each of the user's functions that Numba compiled.
_jitted: list[Place] = []


def install() -> None:
    _patch.wrap_builtin(os, "urandom", _urandom)
    _patch.replace("random", "_urandom", lambda _: os.urandom)
    _patch.wrap("numba.core.dispatcher", "Dispatcher.compile", _compile)


def _urandom(original: Callable[[int], bytes], size: int) -> bytes:
    if hooks.session is None:
        return original(size)
    if size == _NUMBA_STATE_BYTES and "numba" in sys.modules:
        seed = draws.unseeded("numba", _jitted[-1] if _jitted else None)
        return original(size) if seed is None else _bytes(seed, size)
    frame: FrameType | None = sys._getframe()
    while frame is not None and f"{frame.f_globals.get('__name__')}.".startswith(_SKIPPED_MODULES):
        frame = frame.f_back
    if frame is None or not places.is_users_frame(frame) or (place := hooks.users_line()) is None:
        return original(size)
    hooks.note("entropy", place)
    return _bytes(draws.fixed_seed(place), size) if hooks.intervenes("entropy", place) else original(size)


def _bytes(seed: int, size: int) -> bytes:
    return hashlib.shake_128(b"%d" % seed).digest(size)


def _compile(original: Callable[..., Any], dispatcher: Any, /, *args: Any, **kwargs: Any) -> Any:
    import dis

    code = dispatcher.py_func.__code__
    if hooks.session is not None and places.is_users(code.co_filename):
        drawing = (each.positions for each in dis.get_instructions(code) if each.argval == "random")
        if (where := next(drawing, None)) is not None and where.lineno is not None:
            _jitted.append(places.at(code.co_filename, where.lineno))
    return original(dispatcher, *args, **kwargs)
