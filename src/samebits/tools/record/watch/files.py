"""The files that a run writes, and those that it reads which an earlier run of the same check wrote."""

import io
import json
import os
import sys
import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from samebits._patching import Function, Patcher, ignore
from samebits.formats.trace.redacting import disguised
from samebits.tools.record import hooks, places, state
from samebits.tools.record.session import Writing

_patch = Patcher("recorder", "note the files that a run writes and reads, and their random names")
# A release may lack one of these, as torch 2.16 does `torch.jit.save`.
_patch_writers = Patcher(_patch.owner, _patch.reason, if_missing=ignore)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_PATHS = (str, bytes, os.PathLike)
_MOST_NAMES = 1024
_MOST_FOLDERS = 32
# Calls that open a file in native code: module, function, and the place of the path among the arguments.
_NATIVE_WRITERS = (
    ("pyarrow.parquet", "ParquetWriter.__init__", 1),
    ("pandas", "DataFrame.to_parquet", 1),
    ("pyarrow.feather", "write_feather", 1),
    ("polars", "DataFrame.write_parquet", 1),
    ("polars", "DataFrame.write_csv", 1),
    ("polars", "DataFrame.write_ipc", 1),
    ("h5py", "File.__init__", 1),
    ("sqlite3", "connect", 0),
    ("safetensors.numpy", "save_file", 1),
    ("torch.jit", "RecursiveScriptModule.save", 1),
    ("torch.jit", "save", 1),
    ("torch.export", "save", 1),
)
_leftovers: frozenset[str] = frozenset()
_open_files: "weakref.WeakSet[Any]" = weakref.WeakSet()


def install() -> None:
    _patch.when_imported("samebits.runtime.building", lambda building: building.surroundings.append(state.unwatched))
    _patch.wrap_builtin(io, "open", _open)
    # In `builtins` too. Python's import system keeps the original.
    _patch.rebind(io, ["open"], lambda names: names.get("__name__") not in ("_io", "_frozen_importlib_external"))
    _patch.wrap_builtin(os, "open", _open_descriptor)
    _patch.wrap_builtin(os, "mkdir", _make_folder)
    for name in ("rename", "replace"):
        _patch.wrap_builtin(os, name, _rename)
    for module, name, at in _NATIVE_WRITERS:
        _patch_writers.wrap(module, name, partial(_write_natively, name, at))
    _patch.wrap_builtin(os, "system", _run_program)
    _patch.wrap("subprocess", "Popen.__init__", _run_program)
    _patch.wrap("uuid", "uuid4", _uuid)
    _patch.wrap("secrets", "token_hex", _token)
    _patch.wrap("secrets", "token_urlsafe", _token)


def watch_leftovers(listing: str) -> None:
    global _leftovers
    _leftovers = frozenset(json.loads(Path(listing).read_bytes()))
    # A cache is often found from Python, and then read in native code.
    _patch.wrap_builtin(os, "stat", _stat)


def _real(path: Any) -> str | None:
    if hooks.session is None or state.thread.muted or not isinstance(path, _PATHS):
        return None
    with state.unwatched(), suppress(OSError):
        return os.path.realpath(os.fsdecode(path))
    return None


def writing(path: Any, appends: bool = False) -> None:
    session, real = hooks.session, _real(path)
    if session is not None and real is not None and (place := places.here(stop_at_import=True)) is not None:
        start = session.written[real].start if real in session.written else appends and os.path.getsize(real)
        session.written[real] = Writing(place, start * appends, appends)
        hooks.note("wrote", place, disguised(real), most=1)


def reading(path: Any, how: str = "read") -> None:
    if _leftovers and (real := _real(path)) in _leftovers:
        hooks.note("leftover", places.here(), disguised(real), how)
    elif how == "read" and (session := hooks.session) is not None and session.written and isinstance(path, _PATHS):
        with suppress(OSError, KeyError):
            session.written[os.path.abspath(os.fsdecode(path))].read_back = True


def saving_in(folder: Any) -> None:
    session = hooks.session
    if session is not None and isinstance(folder, str | os.PathLike) and not state.thread.muted:
        with suppress(OSError):
            session.folders[os.path.abspath(folder)] = None
        if len(session.folders) > _MOST_FOLDERS:
            # The first ones are the run's own, and the latest are those of its checkpoints.
            del session.folders[list(session.folders)[_MOST_FOLDERS // 2]]


def flush() -> None:
    """A script may leave it to Python to close its files."""
    for file in list(_open_files):
        with suppress(OSError, ValueError):
            file.flush()


def _open(original: Function, /, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
    opened = original(file, mode, *args, **kwargs)
    if hooks.session is not None and not state.is_compiling() and not state.thread.muted:
        if "r" in mode or "+" in mode:
            reading(file)
        if opened.writable():
            writing(file, appends="a" in mode)
            _open_files.add(opened)
    return opened


def _open_descriptor(original: Function, /, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    descriptor = original(path, flags, *args, **kwargs)
    if hooks.session is not None and kwargs.get("dir_fd") is None:
        _note_temporary(path)
        (writing if flags & _WRITING else reading)(path)
    return descriptor


def _make_folder(original: Function, /, path: Any, *args: Any, **kwargs: Any) -> None:
    if hooks.session is not None and kwargs.get("dir_fd") is None:
        _note_temporary(path)
        saving_in(path)
    original(path, *args, **kwargs)


def _note_temporary(path: Any) -> None:
    if sys._getframe(3).f_globals.get("__name__") == "tempfile":
        _named(os.path.basename(os.fsdecode(path)))


def _rename(original: Function, /, src: Any, dst: Any, **options: Any) -> None:
    original(src, dst, **options)
    session, old, new = hooks.session, _real(src), _real(dst)
    if session is not None and old is not None and new is not None and not options:
        inside = [path for path in session.written if path.startswith(old + os.sep)] if os.path.isdir(new) else []
        for path in [new + path.removeprefix(old) for path in inside] or [new]:
            writing(path)


def _stat(original: Function, /, path: Any, **options: Any) -> Any:
    reading(path, "found")
    return original(path, **options)


def _write_natively(name: str, at: int, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    path = args[at] if at < len(args) else None
    # A database or an HDF5 file is opened for both.
    if name in ("connect", "File.__init__"):
        reading(path)
    writing(path)
    return original(*args, **kwargs)


def _run_program(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if hooks.session is not None and not state.thread.muted and places.users_call(through="subprocess"):
        hooks.note("program", hooks.users_line(), most=1)
    return original(*args, **kwargs)


def _named(*names: str) -> None:
    if hooks.session is not None and len(hooks.session.evidence.names) < _MOST_NAMES:
        hooks.session.evidence.names.update(names)


def _uuid(original: Function) -> Any:
    made = original()
    _named(str(made), made.hex, made.hex[:8])
    return made


def _token(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    token = original(*args, **kwargs)
    _named(token)
    return token
