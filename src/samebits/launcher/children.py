"""Gives each new thread and process a key of its own from its parent's streams, however it is started."""

import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from samebits._patching import Patcher
from samebits.launcher import global_generators, handover, lineage
from samebits.mode.rng import streams

# Called before a worker ends, or may be ended, with no exit handlers.
before_worker_ends: list[Callable[[], None]] = []

_forking = threading.local()
_environ_lock = threading.RLock()
_inherited: dict[str, str] = {}
_patch = Patcher("launcher", "give each new thread and process its own random numbers")


def install() -> None:
    for name in (handover.RUN, handover.RECORD, handover.AUDIT, "PYTHONHASHSEED"):
        if name in os.environ:
            _inherited[name] = os.environ[name]
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
    _patch.wrap(threading.Thread, "start", _start_thread)
    _patch.wrap(os, "system", _system)
    _patch.wrap(os, "execve", _execve)
    for name in ("posix_spawn", "posix_spawnp"):
        if hasattr(os, name):
            _patch.wrap(os, name, _posix_spawn)
    _patch.when_imported("_posixsubprocess", _patch_fork_exec)
    _patch.wrap("multiprocessing.spawn", "get_preparation_data", _preparation_data)
    _patch.wrap("multiprocessing.process", "BaseProcess._bootstrap", _bootstrap)


def become(key: int) -> None:
    """Make this process the child that `key` was drawn for. The global generators that are loaded keep their states."""
    streams.begin_process(lineage.process_key(key))
    global_generators.seed = streams.derive(lineage.process_key(key), "globals") % 2**63
    # For a program that this process becomes by exec, or that C code starts.
    os.environ[handover.LINEAGE] = lineage.of(streams.derive(key, "exec"), ()).dump()


def begin(key: int) -> None:
    """As `become`, for a process that stands for a new one, whatever it has done so far."""
    become(key)
    global_generators.reseed_all(global_generators.seed)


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


def _additions(environ: Mapping[str, str], argv: Sequence[Any]) -> dict[str, str]:
    """What a child needs on top of the environment that it was given, even one built from nothing."""
    missing = {name: value for name, value in _inherited.items() if name not in environ}
    descent = lineage.of(streams.draw("exec"), [os.fsdecode(word) for word in argv])
    return missing | {"PYTHONPATH": handover.python_path(environ), handover.LINEAGE: descent.dump()}


def _for_child(environ: Mapping[Any, Any], argv: Sequence[Any]) -> dict[str, str]:
    decoded = {os.fsdecode(name): os.fsdecode(value) for name, value in environ.items()}
    return decoded | _additions(decoded, argv)


def _with_own_environment(start: Callable[[], int], argv: Sequence[Any]) -> int:
    """Start a child that inherits the process's environment, where C code may have set what os.environ lacks."""
    additions = _additions(os.environ, argv)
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


def _patch_fork_exec(module: Any) -> None:
    _patch.wrap(module, "fork_exec", _fork_exec)
    if hasattr(sys.modules.get("subprocess"), "_fork_exec"):
        _patch.set(sys.modules["subprocess"], "_fork_exec", module.fork_exec)


def _fork_exec(fork_exec: Callable[..., int], *args: Any) -> int:
    if args[5] is None:
        return _with_own_environment(lambda: fork_exec(*args), args[0] or ())
    given = dict(entry.partition(b"=")[::2] for entry in args[5])
    entries = [os.fsencode(f"{name}={value}") for name, value in _for_child(given, args[0] or ()).items()]
    return fork_exec(*args[:5], entries, *args[6:])


def _posix_spawn(spawn: Callable[..., int], path: Any, argv: Any, env: Any, /, **options: Any) -> int:
    if env is None:
        return _with_own_environment(lambda: spawn(path, argv, env, **options), argv)
    return spawn(path, argv, _for_child(env, argv), **options)


def _execve(execve: Callable[..., None], path: Any, argv: Any, env: Any) -> None:
    execve(path, argv, _for_child(env, argv))


def _system(system: Callable[[str], int], command: Any) -> int:
    import shlex

    # The call lasts as long as the command, too long to hold the environment for it.
    additions = _additions(os.environ, ["sh", "-c", command])
    exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in additions.items())
    return system(f"export {exports}; {os.fsdecode(command)}")


def _become_spawned(key: int) -> None:
    become(key)
    global_generators.reseed_unclaimed(global_generators.seed)


class _Key:
    """Takes effect when the child unpickles it, before any of the user's code runs there."""

    def __init__(self, key: int) -> None:
        self.key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return _become_spawned, (self.key,)


def _preparation_data(original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
    # A fork server's children would otherwise be numbered in the order in which its requests happen to arrive.
    return original(*args, **kwargs) | {"samebits": _Key(streams.draw("spawn"))}


def _bootstrap(original: Callable[..., int], *args: Any, **kwargs: Any) -> int:
    try:
        return original(*args, **kwargs)
    finally:
        for action in before_worker_ends:
            action()
