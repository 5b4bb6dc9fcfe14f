"""Copies, compares and removes files. Holes in sparse files are never read or filled."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress

_CHUNK = 1 << 20


def look(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def is_file(path: str) -> bool:
    """Whether it is a regular file, reached through no symbolic link."""
    found = look(path)
    return found is not None and stat.S_ISREG(found.st_mode) and os.path.realpath(path) == path


def is_folder(path: str) -> bool:
    found = look(path)
    return found is not None and stat.S_ISDIR(found.st_mode)


def within(path: str, folders: Iterable[str]) -> str | None:
    """The one of `folders` that is or holds `path`."""
    return next((folder for folder in folders if f"{path}/".startswith(f"{folder.rstrip('/')}/")), None)


def below(folder: str) -> Iterator[str]:
    """The regular files under a folder."""
    if is_folder(folder) and os.path.realpath(folder) == folder:
        for parent, _, names in os.walk(folder):
            for name in names:
                found = look(path := os.path.join(parent, name))
                if found is not None and stat.S_ISREG(found.st_mode):
                    yield path


def _chunks(file: int) -> Iterator[tuple[int, int]]:
    """The offset and length of each piece that is no hole."""
    at, size = 0, os.fstat(file).st_size
    while at < size:
        try:
            at = os.lseek(file, at, os.SEEK_DATA)
            end = os.lseek(file, at, os.SEEK_HOLE)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            # This file system doesn't tell.
            end = size
        yield from ((start, min(_CHUNK, end - start)) for start in range(at, end, _CHUNK))
        at = end


def copy(source: str, target: str, durable: bool = False) -> None:
    """With mode and times. A target that exists keeps its inode, and so its owner and its other names."""
    with open(source, "rb", buffering=0) as old, open(target, "wb") as new:
        found = os.fstat(old.fileno())
        # The target may be another user's file, which we can write to but not chmod.
        with suppress(PermissionError):
            os.chmod(target, stat.S_IMODE(found.st_mode) | stat.S_IRUSR)
        for at, length in _chunks(old.fileno()):
            new.seek(at)
            new.write(os.pread(old.fileno(), length, at))
        new.truncate(found.st_size)
        new.flush()
        with suppress(PermissionError):
            os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))
        if durable:
            os.fsync(new.fileno())


def link_or_copy(source: str, target: str) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        copy(source, target)


def same_bytes(first: str, second: str) -> bool:
    with open(first, "rb", buffering=0) as one, open(second, "rb", buffering=0) as other:
        a, b = one.fileno(), other.fileno()
        return os.fstat(a).st_size == os.fstat(b).st_size and all(
            os.pread(a, length, at) == os.pread(b, length, at) for at, length in sorted({*_chunks(a), *_chunks(b)})
        )


def untouched(now: str, before: str) -> bool:
    """Whether nothing wrote to the file. Writing the same bytes again counts, and only opening it does not."""
    try:
        # A write through a memory map may leave the time as it is.
        return os.stat(now).st_mtime_ns == os.stat(before).st_mtime_ns and same_bytes(now, before)
    except OSError:
        return False


def remove_tree(folder: str) -> None:
    """Unlike `shutil.rmtree`, it also removes folders with no permissions, which overlayfs and scripts leave."""
    with suppress(OSError):
        os.chmod(folder, 0o700)
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                remove_tree(entry.path)
            else:
                os.unlink(entry.path)
        os.rmdir(folder)
