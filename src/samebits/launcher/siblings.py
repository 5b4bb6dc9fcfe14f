"""Tells apart the Pythons that a shell, `xargs` or `make` starts, which all inherit one key.

Their arguments come first, since those don't depend on timing, nor on what a restarted loop skips. Processes whose
arguments count as the same are numbered in a file, in the order in which they were started. So a wrong guess about an
argument can cost repeatability, but never gives two processes of a run the same stream.
"""

import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from samebits.launcher import handover, lineage
from samebits.launcher.lineage import Lineage
from samebits.mode.rng import streams

# Parts of a path that are new in each run: a date, a time, a pid, a port, a hash, a temporary name.
_FLEETING = r"\d{5}|\d\d[-:_.]\d\d[-:_.]\d\d|[0-9a-f]{8}|^tmp"
_WAIT_SECONDS = 5
# A process that has had this many hundredths of a second is no longer on its way to becoming a Python.
_STARTING_TICKS = 50
_KEPT_SECONDS = 24 * 3600


def new_register() -> str:
    """The path of a run's register. The first process that needs it makes it."""
    folder = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
    return os.path.join(folder, f"samebits-runs-{os.getuid()}", f"{os.getpid()}-{os.urandom(8).hex()}")


def label(run: handover.Run, given: Lineage, key: int) -> tuple[object, ...]:
    """What sets this process apart from others with the same lineage. It is empty for the command itself."""
    if streams.derive(*sys.orig_argv) == given.command:
        return ()
    folder = run.folder
    # It may have been removed.
    with suppress(OSError):
        folder = os.getcwd()
    arguments = _describe(sys.orig_argv, folder, run, given)

    def is_twin(pid: str) -> bool:
        argv = os.fsdecode(_read(f"/proc/{pid}/cmdline")).split("\0")[:-1]
        is_python = os.readlink(f"/proc/{pid}/exe") == os.readlink("/proc/self/exe")
        return is_python and _describe(argv, os.readlink(f"/proc/{pid}/cwd"), run, given) == arguments

    try:
        _wait_for_elders(run.register, is_twin)
        number = _take_number(run.register, f"{streams.derive(lineage.process_key(key), arguments):x}")
    except OSError as error:
        print(
            f"samebits: can't write {run.register} ({error.strerror}), so this process gets random streams and won't "
            "repeat. Set TMPDIR to a folder that it can write.",
            file=sys.stderr,
        )
        return (os.urandom(16),)
    return (*arguments, number) if arguments or number else ()


def _describe(argv: Sequence[str], folder: str, run: handover.Run, given: Lineage) -> list[str]:
    """A Python's arguments and folder, without what would differ in a second run or a moved checkout."""
    words = lineage.split(argv[1:])
    inside = f"{folder}/".startswith(f"{run.folder}/") and folder != run.folder
    place = [_lasting(os.path.relpath(folder, run.folder), given)] if inside else []
    # As under `uv run` or `mpirun`, which only pass the command on.
    if [lineage.digest(word) for word in words] == given.words[len(given.words) - len(words) :]:
        return place
    return [*place, *("=".join(_lasting(part, given) for part in word.split("=")) for word in words)]


def _lasting(word: str, given: Lineage) -> str:
    parts = [os.path.basename(word.rstrip("/"))] if os.path.isabs(word) else word.split("/")
    for at in reversed(range(len(parts))):
        # What the user typed, such as an output folder, changes no stream of a script that is run directly either.
        if not parts[at].isdecimal() and (digest := lineage.digest(parts[at])) in given.words:
            parts[: at + 1] = [f"${given.words[::-1].index(digest)}"]
            break
    return "/".join("*" if re.search(_FLEETING, part) else part for part in parts)


def _take_number(register: str, name: str) -> int:
    import fcntl

    folder = os.path.dirname(register)
    os.makedirs(folder, 0o700, exist_ok=True)
    found = os.lstat(folder)
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise PermissionError(0, "its folder belongs to someone else")
    with open(register, "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        entries = file.read().split()
        file.write(f"{name} {os.getpid()}\n")
    if not entries:
        _remove_old_registers(folder)
    return entries.count(name)


def _remove_old_registers(folder: str) -> None:
    """The launcher has become the command, so nothing of ours is left to clean up when a run ends."""
    for name in os.listdir(folder):
        with suppress(OSError, ValueError):
            if os.stat(path := os.path.join(folder, name)).st_mtime < time.time() - _KEPT_SECONDS:
                try:
                    os.kill(int(name.partition("-")[0]), 0)
                except ProcessLookupError:
                    os.unlink(path)


def _wait_for_elders(register: str, is_twin: Callable[[str], bool]) -> None:
    """After `a & b &`, either may get here first. Linux lists children in the order of their forks."""

    def may_come_first(pid: str) -> bool:
        with suppress(OSError):
            if pid.encode() in _read(register).split():
                return False
        with suppress(OSError):
            state, *fields = _status(pid)
            is_starting = state in ("R", "D") and int(fields[10]) + int(fields[11]) < _STARTING_TICKS
            return is_starting or is_twin(pid) or any(map(may_come_first, _children(pid)))
        return False

    deadline = time.monotonic() + _WAIT_SECONDS
    with suppress(OSError, ValueError):
        for elder in _elders():
            while may_come_first(elder) and time.monotonic() < deadline:
                time.sleep(0.005)


def _elders() -> Iterator[str]:
    """The older siblings of this process and of its ancestors, as far up as they share its lineage."""
    mark = os.fsencode(f"{handover.LINEAGE}={os.environ.get(handover.LINEAGE)}")
    pid = str(os.getpid())
    while mark in _read(f"/proc/{(parent := _status(pid)[1])}/environ").split(b"\0"):
        family = _children(parent)
        yield from reversed(family[: family.index(pid)])
        pid = parent


def _status(pid: str) -> list[str]:
    """The fields of /proc/PID/stat, from the state on."""
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].decode().split()


def _children(pid: str) -> list[str]:
    return _read(f"/proc/{pid}/task/{pid}/children").decode().split()


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
