"""Replaces a built-in function with an object that behaves as one."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class Builtin:
    """It doesn't become a method when a class holds it, and it equals the original, by which Numba looks it up."""

    def __init__(self, module: str, name: str, original: Any, replacement: Callable[..., Any]) -> None:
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

    def __reduce__(self) -> str:
        return self.__name__


def wrap_builtin(module: Any, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the original as its first argument."""
    setattr(module, name, Builtin(module.__name__, name, getattr(module, name), replacement))


def rebind(owner: Any, originals: dict[str, Any], where: Callable[[dict[str, Any]], bool] = bool) -> None:
    """Point the names that `from owner import ...` has bound already at the replacements."""
    replacements = {id(original): getattr(owner, name) for name, original in originals.items()}
    for names in [vars(module) for module in list(sys.modules.values()) if isinstance(module, ModuleType)]:
        if where(names):
            names.update(
                {name: replacements[id(value)] for name, value in list(names.items()) if id(value) in replacements}
            )
