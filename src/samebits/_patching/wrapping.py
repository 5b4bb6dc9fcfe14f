"""What a patch puts in a function's place. Hooks that look for their caller skip this module's frames."""

import functools
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]


def calling(replacement: Function, original: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    return wrapper


def name_like(value: object, original: object, target: object, name: str) -> None:
    """Give a nested function the looks of the one that it replaces."""
    if not (isinstance(value, FunctionType) and "<locals>" in value.__qualname__ and callable(original)):
        return
    functools.update_wrapper(value, original)
    # pickle looks a function up by these.
    if isinstance(target, ModuleType):
        value.__module__, value.__qualname__ = target.__name__, name
    elif isinstance(target, type):
        value.__module__, value.__qualname__ = target.__module__, f"{target.__qualname__}.{name}"


class Builtin:
    """It doesn't become a method when a class holds it, and it equals the original, by which compilers look it up."""

    def __init__(self, module: str, name: str, original: Any, replacement: Function) -> None:
        self.__wrapped__, self._replacement = original, replacement
        self.__module__, self.__name__, self.__doc__ = module, name, original.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> Any:
        return self.__name__
