"""Directory listings in sorted order. `os.walk`, `glob`, `pathlib` and `shutil` all list through these two calls."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from samebits._patching import Patcher


class _Entries(Iterator[os.DirEntry[Any]], AbstractContextManager["_Entries"]):
    """What `os.scandir` returns: an iterator that is also a context manager."""

    def __init__(self, entries: list[os.DirEntry[Any]]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> os.DirEntry[Any]:
        return next(self._entries)

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def name_of(entry: Any) -> Any:
    return getattr(entry, "name", entry)


def by_name(path: Any, entries: list[Any]) -> list[Any]:
    return sorted(entries, key=name_of)


def install(patch: Patcher, arrange: Callable[[Any, list[Any]], list[Any]] = by_name) -> None:
    """From now on each listing, of names or of entries, passes through `arrange(path, listing)`."""

    def listdir(original: Callable[[Any], list[Any]], /, path: Any = None) -> list[Any]:
        return arrange(path, original(path))

    def scandir(original: Callable[[Any], Any], /, path: Any = None) -> _Entries:
        with original(path) as entries:
            return _Entries(arrange(path, list(entries)))

    before = os.scandir
    patch.wrap_builtin(os, "listdir", listdir)
    patch.wrap_builtin(os, "scandir", scandir)
    # A module that a .pth file loaded may have taken its own reference.
    patch.rebind(os, ["listdir", "scandir"], lambda names: names.get("__name__") not in ("posix", "nt"))
    globber = getattr(sys.modules.get("glob"), "_StringGlobber", None)
    if globber is not None and globber.scandir is before:
        patch.set(globber, "scandir", staticmethod(os.scandir))
