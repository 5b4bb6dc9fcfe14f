"""Files that one run of a check reads and an earlier one wrote."""

import errno
import os
import stat
import sys
from collections.abc import Callable
from typing import Any

from samebits.mode.launch.children import wrap
from samebits.mode.launch.imports import after_import
from samebits.recorder import state

_CACHES = ("__pycache__", ".pyc", "torchinductor_", ".triton", "torch_extensions")
_SYSTEM = ("/proc/", "/sys/")
_stat = os.stat


def install() -> None:
    sys.addaudithook(_audit)
    # It opens files in Rust.
    after_import("safetensors.torch", lambda module: wrap(module, "load_file", _load_file))
    if state.session is not None and any(pin[0] == "leftover" for pin in state.session.plan.pins):
        wrap(os, "stat", _stat_unless_hidden)


def _is_leftover(path: Any) -> bool:
    session = state.session
    if session is None or session.plan.leftovers is None or not isinstance(path, str | bytes | os.PathLike):
        return False
    name = os.fsdecode(path)
    if name.startswith(_SYSTEM) or any(part in name for part in _CACHES):
        return False
    try:
        status = _stat(name)
    except (OSError, ValueError):
        return False
    since, until = session.plan.leftovers
    return stat.S_ISREG(status.st_mode) and since <= status.st_mtime < until


def hidden(path: Any) -> bool:
    """Whether this run's experiment is to behave as if the file weren't there."""
    session = state.session
    return session is not None and any(pin[0] == "leftover" for pin in session.plan.pins) and _is_leftover(path)


def _reading(path: Any) -> None:
    if state.thread.muted or not _is_leftover(path):
        return
    if hidden(path):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    state.note("leftover", state.asker(), os.path.abspath(os.fsdecode(path)))


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and not args[2] & (os.O_WRONLY | os.O_TRUNC | os.O_CREAT):
        _reading(args[0])


def _load_file(original: Callable[..., Any], filename: Any, *args: Any, **kwargs: Any) -> Any:
    _reading(filename)
    return original(filename, *args, **kwargs)


def _stat_unless_hidden(original: Callable[..., Any], path: Any, **options: Any) -> Any:
    if hidden(path):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    return original(path, **options)
