"""Uninitialised memory that no recorded op allocates: NumPy's, and torch's inside a DataLoader."""

import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from samebits._patching import Patcher
from samebits.tools.record import hooks, places, source, state
from samebits.tools.record.places import Place

_patch = Patcher("recorder", "note arrays that are left uninitialised")
_MOST_SAMPLES = 1 << 16
# The latest ones, each with its first address, its size, and a sample of what it held at first.
_allocated: deque[tuple[weakref.ref[Any], int, int, Place, Any]] = deque(maxlen=64)


def install() -> None:
    for name in ("empty", "empty_like"):
        _patch.wrap_builtin("numpy", name, _empty)


def _empty(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    array = original(*args, **kwargs)
    # Libraries fill what they allocate.
    if hooks.session is None or state.is_compiling() or not places.is_users_frame(sys._getframe(2)):
        return array
    place = hooks.users_line()
    is_plain = hasattr(array, "__array_interface__") and not array.dtype.hasobject
    if place is not None and is_plain and _calls_empty(place):
        if left_empty(place, "numpy"):
            array[...] = 0
        else:
            start, size = array.__array_interface__["data"][0], array.nbytes
            _allocated.append((weakref.ref(array), start, size, place, _bytes(array)))
    return array


def _calls_empty(place: Place) -> bool:
    """Whether the line itself calls `empty`. Native code has no frame, so its calls look like the user's."""
    return "empty" in source.text(place.file, place.line)


def left_empty(place: Place | None, library: str) -> bool:
    """Note an allocation whose writes are not recorded. Returns whether this run's experiment is to zero it."""
    if place is None or not _calls_empty(place):
        return False
    hooks.note("empty", place, library)
    return hooks.intervenes("uninitialised", place)


def _bytes(array: Any) -> Any:
    """A copy of evenly spaced elements, counted from the last, with a row for each."""
    if not array.nbytes:
        return None
    return array.__array__().flat[:: -(array.size // _MOST_SAMPLES + 1)].view("u1").reshape(-1, array.itemsize)


def allocated_at(address: int) -> Place | None:
    """The line that left the array at this address uninitialised, unless every element has changed since."""
    for reference, start, size, place, before in tuple(_allocated):
        if 0 <= address - start < size and (array := reference()) is not None:
            comparable = before is not None and size == array.nbytes and before.shape[1] == array.itemsize
            return None if comparable and (before != _bytes(array)).any(1).all() else place
    return None
