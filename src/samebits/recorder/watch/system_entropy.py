"""The operating system's randomness, where the user's own code asks for it."""

import hashlib
import itertools
import os
import random
import sys
from collections.abc import Callable
from types import FrameType

from samebits.mode.launch.children import wrap
from samebits.recorder import places, state

_GO_BETWEENS = ("samebits", "random", "secrets", "uuid")
_numbers = itertools.count()


def install() -> None:
    wrap(os, "urandom", _urandom)
    random._urandom = os.urandom  # type: ignore[attr-defined]


def _urandom(original: Callable[[int], bytes], size: int) -> bytes:
    frame: FrameType | None = sys._getframe()
    while frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in _GO_BETWEENS:
        frame = frame.f_back
    if frame is None or not places.is_users(frame.f_code.co_filename) or (place := state.asker()) is None:
        return original(size)
    if state.pinned("entropy", place):
        return hashlib.shake_128(b"%d" % next(_numbers)).digest(size)
    state.note("entropy", place)
    return original(size)
