"""Where there is no seccomp, each Python process tells the supervisor what it is about to change."""

import json
import os
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from samebits._patching import Patcher
from samebits.tools._sandbox.messages import WRITING, Action, Change

_patch = Patcher("sandbox", "save a file before native code writes it")
# The path of the supervisor's socket.
ADDRESS = "SAMEBITS_SANDBOX_SOCKET"

# For each audit event: its action, and which arguments hold each path and the descriptor that it starts from.
_EVENTS: dict[str, tuple[Action, list[tuple[int, int | None]]]] = {
    "open": ("write", [(0, None)]),
    "os.truncate": ("write", [(0, None)]),
    "os.mkdir": ("create", [(0, 2)]),
    "os.symlink": ("create", [(1, 2)]),
    "os.remove": ("remove", [(0, 1)]),
    "os.rmdir": ("remove", [(0, 1)]),
    "os.rename": ("move", [(0, 2), (1, 3)]),
    "os.link": ("link", [(0, 2), (1, 3)]),
    "os.chmod": ("attributes", [(0, 2)]),
    "os.chown": ("attributes", [(0, 3)]),
    "os.utime": ("attributes", [(0, 3)]),
}
# Functions that open a file in native code: module, function, and the path's position and keyword.
_WRITERS = (
    ("torch.serialization", "_open_zipfile_writer_file.__init__", 1, "name"),
    ("torch.jit._script", "RecursiveScriptModule.save", 1, "f"),
    ("safetensors", "serialize_file", 1, "filename"),
    ("pyarrow.parquet", "ParquetWriter.__init__", 1, "where"),
)


def start() -> None:
    address = os.environ[ADDRESS]
    sys.addaudithook(partial(_audit, address))
    watch_writers(address)


def watch_writers(address: str) -> None:
    for module, name, position, keyword in _WRITERS:
        _patch.wrap(module, name, partial(_write, address, position, keyword))


def _audit(address: str, event: str, arguments: tuple[Any, ...]) -> None:
    if event == "sqlite3.connect" and isinstance(arguments[0], str | bytes | os.PathLike):
        name = os.fsdecode(arguments[0])
        if name.startswith("file:"):
            from urllib.parse import unquote, urlsplit

            name = "" if "mode=ro" in name else unquote(urlsplit(name).path)
        for suffix in ("", "-journal", "-wal", "-shm") if name not in ("", ":memory:") else ():
            _before_native(address, name + suffix)
    elif event in _EVENTS and (event != "open" or arguments[2] & WRITING):
        action, places = _EVENTS[event]
        # Opening the descriptor was seen.
        if action == "write" and isinstance(arguments[0], int):
            return
        follow = action in ("write", "attributes")
        paths = [_path(arguments[name], -1 if at is None else arguments[at], follow) for name, at in places]
        _tell(address, Change(action, *paths))


def _write(
    address: str, position: int, keyword: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    path = args[position] if len(args) > position else kwargs.get(keyword)
    if isinstance(path, str | os.PathLike):
        _before_native(address, os.fsdecode(path))
    return original(*args, **kwargs)


def _before_native(address: str, name: str) -> None:
    """It may write in place, or replace the file."""
    _tell(address, Change("write", _path(name, -1, True)))
    _tell(address, Change("remove", _path(name, -1, False)))


def _path(name: Any, start: int, follow: bool) -> str:
    if isinstance(name, int):
        return _path_of(name)
    path = os.path.join(_path_of(start) if start >= 0 else "", os.fsdecode(name)).rstrip("/") or "/"
    if follow:
        return os.path.realpath(path)
    return os.path.normpath(os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)))


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
    return os.path.realpath(f"/proc/self/fd/{descriptor}")


def _tell(address: str, change: Change) -> None:
    with socket.socket(socket.AF_UNIX) as line:
        line.settimeout(None)
        line.connect(address)
        line.sendall(json.dumps(change).encode() + b"\n")
        if (answer := line.recv(1)) != b"\0":
            raise OSError(answer[0] if answer else 0, "samebits could not save the file first", change.path)
