"""The explicit way to PyTorch's own kernels. Any other call that an override makes may reach another override."""

import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


class _Thread(threading.local):
    wants_native = False


thread = _Thread()


def native(function: Callable[_P, _R], /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
    """Call `function` with every op in it left to PyTorch."""
    before, thread.wants_native = thread.wants_native, True
    try:
        return function(*args, **kwargs)
    finally:
        thread.wants_native = before
