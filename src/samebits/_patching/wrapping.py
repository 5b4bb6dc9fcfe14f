"""Replaces another package's function with one that calls it."""

import functools
import os
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Replace a function with one that gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    # pickle looks a function up by these.
    if isinstance(owner, type(os)):
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    setattr(owner, name, wrapper)
    # Some methods of extension types can't be hashed.
    if any(original is function for function in os.supports_fd):
        os.supports_fd.add(wrapper)
