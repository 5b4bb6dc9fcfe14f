"""Finds the user's line on the stack."""

import os
import re
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator
from functools import cache
from itertools import islice, takewhile
from types import FrameType
from typing import Any

# Whose a frame is. Internal ones are torch's, NumPy's, Triton's, the standard library's and ours.
_USER, _LIBRARY, _INTERNAL, _IMPORT = range(4)
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))) + os.sep
_INSTALLED = ("site-packages", "dist-packages")
_WORKERS = ("from multiprocessing.", "joblib.externals.loky.")
_GENERATED = ("torchinductor_", f"{os.sep}.triton{os.sep}")


class Place:
    """A line of source. There is one object for each, so they compare and hash by identity, which is quick."""

    __slots__ = ("file", "line", "via")

    def __init__(self, file: str, line: int, via: str | None) -> None:
        self.file, self.line, self.via = file, line, via


_kinds: dict[str, int] = {}
_places: dict[tuple[object, ...], Place] = {}


@cache
def _standard_library() -> tuple[str, ...]:
    return tuple(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "platstdlib"))


def is_worker() -> bool:
    """Whether this process was spawned by `multiprocessing` or its like."""
    return any(word == "--multiprocessing-fork" or word.startswith(_WORKERS) for word in sys.orig_argv[1:])


def _classify(file: str, module: str = "") -> int:
    package = module.partition(".")[0]
    if file.startswith("<frozen importlib"):
        return _IMPORT
    if file.startswith("<"):
        return _USER if module == "__main__" and not is_worker() else _INTERNAL
    path = os.path.abspath(file)
    compiled = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if path.startswith(_PACKAGE) or package in ("torch", "numpy", "triton") or any(p in path for p in _GENERATED):
        return _INTERNAL
    # PyTorch Geometric writes a module for each layer to a temporary file, with another name in each run.
    if module and re.fullmatch(rf"{re.escape(module)}_\w{{8}}\.py", os.path.basename(path)):
        return _INTERNAL
    if compiled and path.startswith(os.path.join(compiled, "")):
        return _INTERNAL
    if any(part in _INSTALLED for part in path.split(os.sep)) or path.startswith(f"{site.USER_SITE}{os.sep}"):
        return _LIBRARY
    if path.startswith(_standard_library()):
        return _INTERNAL
    # A console script, such as pytest's, only starts a library.
    return _LIBRARY if os.path.dirname(path) == os.path.dirname(sys.executable) else _USER


def is_users(file: str) -> bool:
    return _classify(file) == _USER


def at(file: str, line: int) -> Place:
    return _places.get((file, line)) or _places.setdefault((file, line), Place(os.path.abspath(file), line, None))


class _Thread(threading.local):
    # The frame that called the running module, the user's innermost frame above it, and the anchor before.
    anchor: tuple[FrameType, FrameType | None, Any] | None = None


_thread = _Thread()


def push_anchor(frame: FrameType) -> None:
    """Until it is popped, searches stop at this frame: a deep model's stack is then not walked for each op."""
    _thread.anchor = frame, _search(frame, False)[0], _thread.anchor


def pop_anchor(every: bool = False) -> None:
    _thread.anchor = None if every or _thread.anchor is None else _thread.anchor[2]


def _search(frame: FrameType | None, stop_at_import: bool) -> tuple[FrameType | None, FrameType | None]:
    """The innermost frame of the user's, and the innermost of a library's below it."""
    anchor, above, _ = _thread.anchor or (None, None, None)
    library = None
    while frame is not None:
        if frame is anchor and above is not None and not stop_at_import:
            return above, library or _library_below(frame, above)
        kind = _kinds.get(frame.f_code.co_filename)
        if kind is None:
            kind = _kind_of(frame)
        if kind != _INTERNAL:
            if kind == _USER:
                break
            if kind == _IMPORT:
                if stop_at_import:
                    return None, None
            elif library is None:
                library = frame
        frame = frame.f_back
    return frame, library


def _library_below(frame: FrameType | None, user: FrameType) -> FrameType | None:
    while frame is not None and frame is not user:
        if _kind_of(frame) == _LIBRARY:
            return frame
        frame = frame.f_back
    return None


def _kind_of(frame: FrameType) -> int:
    file = frame.f_code.co_filename
    if file not in _kinds:
        _kinds[file] = _classify(file, str(frame.f_globals.get("__name__")))
    return _kinds[file]


def here(stop_at_import: bool = False) -> Place | None:
    """The innermost line of the user's code. With none on the stack, the innermost of a library's."""
    user, library = _search(sys._getframe(1), stop_at_import)
    if user is not None and library is not None:
        return _through(user, library)
    frame = user or library
    return None if frame is None else at(frame.f_code.co_filename, frame.f_lineno or 0)


def _through(user: FrameType, library: FrameType) -> Place:
    key = user.f_code.co_filename, user.f_lineno or 0, library.f_code.co_filename, library.f_lineno
    place = _places.get(key)
    if place is None:
        name = key[2]
        for folder in _INSTALLED:
            name = name.rpartition(f"{folder}{os.sep}")[2]
        place = _places[key] = Place(os.path.abspath(key[0]), key[1], f"{name}:{key[3]}")
    return place


def _callers() -> Iterator[FrameType]:
    """From the frame that called into samebits, outwards."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            yield frame
        frame = frame.f_back


def users_call(through: str = "") -> bool:
    """Whether the user's own code called the hooked function, directly or `through` one module."""
    callers = (frame for frame in _callers() if str(frame.f_globals.get("__name__")).partition(".")[0] != through)
    return any(_kind_of(frame) == _USER for frame in islice(callers, 1))


def copying() -> bool:
    """Whether `copy` or `pickle` is making a generator."""
    return any(frame.f_globals.get("__name__") in ("copy", "numpy.random._pickle") for frame in islice(_callers(), 2))


def loader_calls() -> bool:
    """Whether a DataLoader's own code called the hooked function, directly or through more of torch's."""
    own = takewhile(lambda frame: _kind_of(frame) == _INTERNAL, _callers())
    return any(str(frame.f_globals.get("__name__")).startswith("torch.utils.data") for frame in own)


def called_by_samebits() -> bool:
    """Whether one of our ops, and not the program, made the call that the recorder is watching."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and _kind_of(frame) == _INTERNAL:
        if frame.f_code.co_filename.startswith(os.path.join(_PACKAGE, "ops", "")):
            return True
        frame = frame.f_back
    return False


def is_users_frame(frame: FrameType) -> bool:
    return _kind_of(frame) == _USER


def is_librarys_frame(frame: FrameType) -> bool:
    return _kind_of(frame) == _LIBRARY


def called_internally(depth: int) -> bool:
    """Whether the frame that far above the caller's is torch's, the standard library's or ours."""
    return _kind_of(sys._getframe(depth + 1)) == _INTERNAL
