"""NumPy's uninitialised arrays."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from samebits.mode.launch.children import wrap
from samebits.mode.launch.imports import after_import
from samebits.recorder import places, state
from samebits.recorder.places import Place

# The latest ones, each with its first address and its size.
_allocated: deque[tuple[weakref.ref[Any], int, int, Place]] = deque(maxlen=64)


def install() -> None:
    after_import("numpy", _watch)


def _watch(numpy: Any) -> None:
    originals = {name: getattr(numpy, name) for name in ("empty", "empty_like")}
    for name in originals:
        wrap(numpy, name, _empty)
    # Numba recognises the original functions by identity.
    after_import("numba.core", lambda _: vars(numpy).update(originals))


def _empty(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    array = original(*args, **kwargs)
    # Libraries fill what they allocate.
    if state.session is None or not places.called_by_user(2) or not hasattr(array, "__array_interface__"):
        return array
    place = state.asker()
    if place is not None and not array.dtype.hasobject:
        if state.pinned("uninitialised", place):
            array[...] = 0
        else:
            state.note("empty", place, "numpy")
            _allocated.append((weakref.ref(array), array.__array_interface__["data"][0], array.nbytes, place))
    return array


def allocated_at(address: int) -> Place | None:
    """The line that left the array at this address uninitialised, if one did."""
    live = (
        place for array, start, size, place in tuple(_allocated) if 0 <= address - start < size and array() is not None
    )
    return next(live, None)
