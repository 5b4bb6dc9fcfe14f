"""Gives each new thread and process a key of its own from its parent's streams, however it is started."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from samebits.mode import streams
from samebits.mode.launch import entropy, handover
from samebits.mode.launch.imports import after_import
from samebits.mode.settings import rank_from_environment

# Called before a worker ends, or may be ended, with no exit handlers.
before_worker_ends: list[Callable[[], None]] = []

_forking = threading.local()
_environ_lock = threading.RLock()
_inherited: dict[str, str] = {}


def rank_label() -> str:
    """Tells torchrun, which has no rank, from its rank 0."""
    return str(rank_from_environment()) + ("r" if "RANK" in os.environ else "")


def install() -> None:
    for name in (handover.RUN, handover.RECORD, handover.AUDIT, "PYTHONHASHSEED"):
        if name in os.environ:
            _inherited[name] = os.environ[name]
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
    wrap(threading.Thread, "start", _start_thread)
    wrap(os, "system", _system)
    wrap(os, "execve", _execve)
    for name in ("posix_spawn", "posix_spawnp"):
        if hasattr(os, name):
            wrap(os, name, _posix_spawn)
    after_import("_posixsubprocess", _take_over_fork_exec)
    after_import("multiprocessing.spawn", lambda spawn: wrap(spawn, "get_preparation_data", _preparation_data))
    after_import("multiprocessing.process", lambda process: wrap(process.BaseProcess, "_bootstrap", _bootstrap))


def wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Replace a function with one that gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    # pickle looks a function up by these.
    if isinstance(owner, type(os)):
        wrapper.__module__ = owner.__name__
    setattr(owner, name, wrapper)
    # Some methods of extension types can't be hashed.
    if any(original is function for function in os.supports_fd):
        os.supports_fd.add(wrapper)


def process_key(key: int) -> int:
    """Ranks on different machines have the same lineage, so their numbers go into their keys."""
    places = (os.environ.get(name, "0") for name in ("NODE_RANK", "LOCAL_RANK"))
    return streams.derive(key, rank_from_environment(), *places)


def become(key: int) -> None:
    """Make this process the child that `key` was drawn for. As after any fork, only `random` gets a new seed."""
    streams.begin_process(process_key(key))
    entropy.global_seed = streams.derive(process_key(key), "globals") % 2**32
    if "random" in sys.modules:
        sys.modules["random"].seed(entropy.global_seed)
    # For a program that this process becomes by exec, or that C code starts.
    os.environ[handover.LINEAGE] = _lineage(streams.derive(key, "exec"))


def _lineage(key: int) -> str:
    return f"{key} {rank_label()}"


def _start_thread(start: Callable[..., None], thread: threading.Thread, /, *args: Any, **kwargs: Any) -> None:
    if thread.ident is None:
        streams.assign(thread, streams.draw("thread"))
    start(thread, *args, **kwargs)


def _before_fork() -> None:
    _forking.key = streams.draw("fork")


def _after_fork() -> None:
    global _environ_lock
    _environ_lock = threading.RLock()
    become(_forking.key)


def _additions(environ: Mapping[str, str]) -> dict[str, str]:
    """What a child needs on top of the environment that it was given, even one built from nothing."""
    missing = {name: value for name, value in _inherited.items() if name not in environ}
    return missing | {"PYTHONPATH": handover.python_path(environ), handover.LINEAGE: _lineage(streams.draw("exec"))}


def _for_child(environ: Mapping[Any, Any]) -> dict[str, str]:
    decoded = {os.fsdecode(name): os.fsdecode(value) for name, value in environ.items()}
    return decoded | _additions(decoded)


def _with_own_environment(start: Callable[[], int]) -> int:
    """Start a child that inherits the process's environment, where C code may have set what os.environ lacks."""
    additions = _additions(os.environ)
    with _environ_lock:
        try:
            for name, value in additions.items():
                os.putenv(name, value)
            return start()
        finally:
            for name in additions:
                if name in os.environ:
                    os.putenv(name, os.environ[name])
                else:
                    os.unsetenv(name)


def _take_over_fork_exec(module: Any) -> None:
    wrap(module, "fork_exec", _fork_exec)
    if hasattr(sys.modules.get("subprocess"), "_fork_exec"):
        sys.modules["subprocess"]._fork_exec = module.fork_exec  # type: ignore[attr-defined]


def _fork_exec(fork_exec: Callable[..., int], *args: Any) -> int:
    if args[5] is None:
        return _with_own_environment(lambda: fork_exec(*args))
    given = dict(entry.partition(b"=")[::2] for entry in args[5])
    entries = [os.fsencode(f"{name}={value}") for name, value in _for_child(given).items()]
    return fork_exec(*args[:5], entries, *args[6:])


def _posix_spawn(spawn: Callable[..., int], path: Any, argv: Any, env: Any, /, **options: Any) -> int:
    if env is None:
        return _with_own_environment(lambda: spawn(path, argv, env, **options))
    return spawn(path, argv, _for_child(env), **options)


def _execve(execve: Callable[..., None], path: Any, argv: Any, env: Any) -> None:
    execve(path, argv, _for_child(env))


def _system(system: Callable[[str], int], command: Any) -> int:
    import shlex

    # The call lasts as long as the command, too long to hold the environment for it.
    exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in _additions(os.environ).items())
    return system(f"export {exports}; {os.fsdecode(command)}")


class _Key:
    """Takes effect when the child unpickles it, before any of the user's code runs there."""

    def __init__(self, key: int) -> None:
        self.key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return become, (self.key,)


def _preparation_data(original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
    # A fork server's children would otherwise be numbered in the order in which its requests happen to arrive.
    return original(*args, **kwargs) | {"samebits": _Key(streams.draw("spawn"))}


def _bootstrap(original: Callable[..., int], *args: Any, **kwargs: Any) -> int:
    try:
        return original(*args, **kwargs)
    finally:
        for action in before_worker_ends:
            action()
