"""Finds the user's line on the stack."""

import os
import site
import sys
import sysconfig
from functools import cache
from types import FrameType

_USER, _LIBRARY, _PLUMBING, _IMPORT = range(4)
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_INSTALLED = ("site-packages", "dist-packages")
_GENERATED = ("torchinductor_", f"{os.sep}.triton{os.sep}")


class Place:
    """A line of source. There is one object for each, so they compare and hash by identity, which is quick."""

    __slots__ = ("file", "line", "reads_clock", "via")

    def __init__(self, file: str, line: int, via: str | None) -> None:
        self.file, self.line, self.via = file, line, via
        self.reads_clock: bool | None = None


_kinds: dict[str, int] = {}
_places: dict[tuple[object, ...], Place] = {}


@cache
def _standard_library() -> tuple[str, ...]:
    return tuple(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "platstdlib"))


def _classify(file: str, module: str = "") -> int:
    package = module.partition(".")[0]
    if file.startswith("<frozen importlib"):
        return _IMPORT
    if file.startswith("<"):
        return _USER if module == "__main__" else _PLUMBING
    path = os.path.abspath(file)
    compiled = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if path.startswith(_PACKAGE) or package in ("torch", "numpy", "triton") or any(p in path for p in _GENERATED):
        return _PLUMBING
    if compiled and path.startswith(os.path.join(compiled, "")):
        return _PLUMBING
    if any(part in _INSTALLED for part in path.split(os.sep)) or path.startswith(f"{site.USER_SITE}{os.sep}"):
        return _LIBRARY
    if path.startswith(_standard_library()):
        return _PLUMBING
    # A console script, such as pytest's, only starts a library.
    return _LIBRARY if os.path.dirname(path) == os.path.dirname(sys.executable) else _USER


def is_users(file: str) -> bool:
    return _classify(file) == _USER


def at(file: str, line: int) -> Place:
    return _places.get((file, line)) or _places.setdefault((file, line), Place(os.path.abspath(file), line, None))


def here(stop_at_import: bool = False) -> Place | None:
    """The innermost line of the user's code. With none on the stack, the innermost of a library's."""
    frame: FrameType | None = sys._getframe(1)
    library = None
    while frame is not None:
        file = frame.f_code.co_filename
        kind = _kinds.get(file)
        if kind is None:
            kind = _kinds[file] = _classify(file, str(frame.f_globals.get("__name__")))
        if kind != _PLUMBING:
            if kind == _USER:
                return at(file, frame.f_lineno or 0) if library is None else _through(frame, library)
            if kind == _IMPORT:
                if stop_at_import:
                    return None
            elif library is None:
                library = frame
        frame = frame.f_back
    return None if library is None else at(library.f_code.co_filename, library.f_lineno or 0)


def asker() -> Place | None:
    return here(stop_at_import=True)


def _through(user: FrameType, library: FrameType) -> Place:
    key = user.f_code.co_filename, user.f_lineno or 0, library.f_code.co_filename, library.f_lineno
    place = _places.get(key)
    if place is None:
        name = key[2]
        for folder in _INSTALLED:
            name = name.rpartition(f"{folder}{os.sep}")[2]
        place = _places[key] = Place(os.path.abspath(key[0]), key[1], f"{name}:{key[3]}")
    return place


def called_by_user(depth: int) -> bool:
    """Whether the frame that far above the caller's is the user's."""
    frame = sys._getframe(depth + 1)
    file = frame.f_code.co_filename
    if file not in _kinds:
        _kinds[file] = _classify(file, str(frame.f_globals.get("__name__")))
    return _kinds[file] == _USER
