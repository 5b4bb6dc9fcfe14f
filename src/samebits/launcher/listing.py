"""Directory listings in sorted order. `os.walk`, `glob`, `pathlib` and `shutil` all list through these two calls."""

import os
import sys
from collections.abc import Callable
from typing import Any


class _Entries:
    """What `os.scandir` returns: an iterator that is also a context manager."""

    def __init__(self, entries: list[os.DirEntry[Any]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> os.DirEntry[Any]:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


class _Builtin:
    """Like the built-in function that it replaces, it doesn't become a method when a class holds it."""

    def __init__(self, original: Callable[..., Any], function: Callable[[Any], Any]) -> None:
        self._function = function
        self.__wrapped__, self.__doc__, self.__module__ = original, original.__doc__, "os"
        self.__name__ = self.__qualname__ = original.__name__

    def __call__(self, path: Any = None) -> Any:
        return self._function(path)

    def __reduce__(self) -> str:
        return self.__name__


def name_of(entry: Any) -> Any:
    return getattr(entry, "name", entry)


def by_name(path: Any, entries: list[Any]) -> list[Any]:
    return sorted(entries, key=name_of)


def install(arrange: Callable[[Any, list[Any]], list[Any]] = by_name) -> None:
    """From now on each listing, of names or of entries, passes through `arrange(path, listing)`."""
    _listdir, _scandir = os.listdir, os.scandir

    def arranged_scandir(path: Any) -> _Entries:
        with _scandir(path) as entries:
            return _Entries(arrange(path, list(entries)))

    listdir = _Builtin(_listdir, lambda path: arrange(path, _listdir(path)))
    scandir = _Builtin(_scandir, arranged_scandir)
    replacements: list[tuple[Callable[..., Any], _Builtin]] = [(_listdir, listdir), (_scandir, scandir)]
    for original, replacement in replacements:
        # shutil and os.fwalk ask this set whether they may pass a file descriptor.
        if original in os.supports_fd:
            os.supports_fd.add(replacement)
        # Besides os itself, a module that a .pth file loaded may have taken its own reference.
        for name, module in list(sys.modules.items()):
            if name != "posix" and getattr(module, "__dict__", {}).get(original.__name__) is original:
                setattr(module, original.__name__, replacement)
    globber = getattr(sys.modules.get("glob"), "_StringGlobber", None)
    if globber is not None and globber.scandir is _scandir:
        globber.scandir = staticmethod(scandir)
