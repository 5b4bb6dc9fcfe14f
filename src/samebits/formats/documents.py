"""Reads and writes the JSON files that carry a format's name and version. It needs only the standard library."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from samebits.errors import FormatError

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 16
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"

_T = TypeVar("_T")


class JsonFormat(NamedTuple):
    name: str
    version: int
    # For messages: what the file is, and what to do about one that can't be used.
    title: str
    remedy: str

    def header(self) -> dict[str, Any]:
        return {"format": self.name, "format_version": self.version}

    def read(self, path: str | os.PathLike[str], convert: Callable[[dict[str, Any]], _T]) -> _T:
        """`convert` gets a document of this format and a known version, and raises `ValueError` to refuse it."""
        try:
            with open(path, "rb") as file:
                found = parse(file.read(MAX_BYTES + 1))
            if not isinstance(found, dict) or found.get("format") != self.name:
                raise ValueError(f'it lacks "format": "{self.name}".')
            check_version(found, self.version)
            return convert(found)
        except OSError as error:
            raise FormatError(f"Can't read {path} as {self.title}: {error.strerror}. {self.remedy}") from None
        except ValueError as error:
            raise FormatError(f"Can't use {path} as {self.title}: {error} {self.remedy}") from None


def parse(data: bytes) -> object:
    if len(data) > MAX_BYTES:
        raise ValueError(
            f"it is larger than the limit of {MAX_BYTES // 2**20} MiB. "
            "If an editor saved it as UTF-16, which doubles its size, save it again as UTF-8."
        )
    try:
        found = json.loads(data)
    except UnicodeDecodeError:
        raise ValueError("it isn't UTF-8 or UTF-16 text. If an editor saved it, save it again as UTF-8.") from None
    except ValueError as error:
        raise ValueError(f"it is cut short or isn't JSON ({error}).") from None
    except RecursionError:
        raise ValueError(f"it {TOO_DEEP}.") from None
    if is_too_deep(found):
        raise ValueError(f"it {TOO_DEEP}.")
    return found


def is_too_deep(document: object) -> bool:
    level = [document]
    for _ in range(MAX_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [item for items in members for item in items if isinstance(item, dict | list)]
        if not level:
            return False
    return True


def check_version(found: Mapping[str, object], newest: int) -> None:
    version = found.get("format_version")
    if type(version) is not int or version < 1:
        raise ValueError(f"its format_version is {version!r:.40}, which no samebits writes. Use an undamaged copy.")
    if version > newest:
        raise ValueError(f"its format_version is {version}, and this samebits reads up to {newest}. Upgrade samebits.")


def write(path: Path, document: Mapping[str, object]) -> None:
    """A reader, or a crash, finds the old file or the new one, whole."""
    scratch = path.with_name(f".{path.name}.{os.urandom(6).hex()}.tmp")
    try:
        with scratch.open("x", encoding="ascii", newline="\n") as file:
            json.dump(document, file, indent=2)
            file.write("\n")
            file.flush()
            os.fsync(file.fileno())
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def locked(directory: str | Path) -> Iterator[None]:
    """Wait for other processes that have locked the directory, where the file system has locks."""
    if os.name != "posix":
        yield
        return
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        # A child forked meanwhile shares the lock, so closing alone would not release it.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
