"""A trace's folder. A recording that is under way there is never disturbed, and an earlier one is moved aside.

Each recording locks one byte of a file in the folder. Such locks last through exec, and end with their process.
"""

import errno
import os
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from samebits.errors import SettingError
from samebits.formats import snapshot
from samebits.formats.trace.frames import SUFFIX
from samebits.formats.trace.reading import is_stream, stream_files
from samebits.mode.settings import rank_from_environment

_LOCKS = ".samebits.lock"
# Byte 0 is held while the folder is prepared. A byte for each rank's block follows, and then one for each command.
_SLOTS = 1 << 24
_BLOCKS, _COMMANDS = 1, 1 + _SLOTS
_SIZES = ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_SEVERAL_NODES = re.compile(r" --(nnodes|num[-_]machines|num[-_]nodes)[= ](?!1 )")
_NODE = re.compile(r" --(?:node|machine)[-_]rank[= ](\d+) ")


@contextmanager
def claimed_by_rank(path: str | os.PathLike[str], rank: int, ranks: int) -> Iterator[str]:
    """For a block of code. Ranks begin at different times, so each moves only its own stream out of the way."""
    with _writing(path):
        folder = _made(path)
        locks = os.open(folder / _LOCKS, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        with _writing(path), _preparing(locks):
            if _is_held(locks, _COMMANDS, _SLOTS) or not _lock(locks, "F_TLOCK", _BLOCKS + rank % _SLOTS, 1):
                raise _busy(path)
            own = folder / f"rank{rank}{SUFFIX}"
            if os.path.lexists(own) and not is_stream(own):
                raise SettingError(f"{str(own)!r} exists and is no part of a trace. Move it, or give another folder.")

            def is_of_this_job(file: Path) -> bool:
                other = re.fullmatch(r"rank(\d+)", file.stem)
                if other is None or file == own:
                    return False
                return int(other[1]) < max(ranks, rank) or _is_held(locks, _BLOCKS + int(other[1]) % _SLOTS, 1)

            _move_aside(folder, [file for file in stream_files(folder) if not is_of_this_job(file)])
        yield str(folder)
    finally:
        os.close(locks)


def claim_for_command(path: str | os.PathLike[str], argv: Sequence[str]) -> str:
    """Until this process ends. A job may run the command once for each rank or node, all with one path."""
    with _writing(path):
        folder = _made(path)
        locks = os.open(folder / _LOCKS, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        os.set_inheritable(locks, True)
        slot = _place_in_job(argv)
        with _preparing(locks):
            joining = _is_held(locks, _COMMANDS, _SLOTS)
            # The file lists those who have written to the trace. One that comes again belongs to the next job.
            again = joining and str(slot).encode() in os.pread(locks, os.fstat(locks).st_size, 0).split()
            span = (_COMMANDS, _SLOTS) if slot is None else (_COMMANDS + slot % _SLOTS, 1)
            if again or _is_held(locks, _BLOCKS, _SLOTS) or not _lock(locks, "F_TLOCK", *span):
                raise _busy(path)
            if not joining:
                _move_aside(folder, stream_files(folder))
                os.ftruncate(locks, 0)
            if slot is not None:
                os.write(locks, b"%d\n" % slot)
    return str(folder)


def ranks_in_environment() -> int:
    return next((int(size) for name in _SIZES if (size := os.environ.get(name, "")).isdecimal()), 1)


def _place_in_job(argv: Sequence[str]) -> int | None:
    """None if this command is the whole job."""
    line = f" {' '.join(argv)} "
    if _SEVERAL_NODES.search(line):
        node = _NODE.search(line)
        return int(node[1]) if node else zlib.crc32(f"{os.uname().nodename} {os.getpid()}".encode())
    if ranks_in_environment() > 1:
        return zlib.crc32(f"{os.environ.get('NODE_RANK')} {rank_from_environment()}".encode())
    return None


def _move_aside(folder: Path, streams: list[Path]) -> None:
    streams = [file for file in streams if is_stream(file)]
    if not streams:
        return
    earlier = (re.fullmatch(r"earlier-(\d+)", name) for name in os.listdir(folder))
    last = max((int(found[1]) for found in earlier if found), default=0)
    aside = folder / f"earlier-{last}"
    # Another rank may have begun to move this same trace.
    begun = aside.is_dir() and all(
        not (aside / file.name).exists() and file.stat().st_mtime_ns < aside.stat().st_mtime_ns for file in streams
    )
    if not begun:
        (aside := folder / f"earlier-{last + 1}").mkdir()
        print(f"samebits: the trace that was in {folder} is now in {aside}.", file=sys.stderr)
    stems = {file.stem for file in streams}
    for file in (*(path for _, path in snapshot.files_in(folder) if Path(path.stem).stem in stems), *streams):
        file.rename(aside / file.name)


def _made(path: str | os.PathLike[str]) -> Path:
    folder = Path(path).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(errno.EACCES, "Permission denied")
    return folder


@contextmanager
def _writing(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SettingError(
            f"Can't write a trace in {os.fspath(path)!r}: {error.strerror}. Give the path of a writable folder."
        ) from None


def _busy(path: str | os.PathLike[str]) -> SettingError:
    return SettingError(
        f"Another process is recording to {os.fspath(path)!r}. Give this run a folder of its own, or wait for that one."
    )


@contextmanager
def _preparing(locks: int) -> Iterator[None]:
    _lock(locks, "F_LOCK", 0, 1)
    try:
        yield
    finally:
        _lock(locks, "F_ULOCK", 0, 1)


def _is_held(locks: int, start: int, length: int) -> bool:
    return not _lock(locks, "F_TEST", start, length)


def _lock(locks: int, command: str, start: int, length: int) -> bool:
    """False if another process holds any of those bytes. Windows and some network file systems have no such locks."""
    try:
        if os.name == "posix":
            os.lseek(locks, start, os.SEEK_SET)
            os.lockf(locks, getattr(os, command), length)
    except OSError as error:
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True
