"""Builds C and C++ sources into shared libraries with the system's compiler, and keeps them on disk.

A build's folder in the cache is named after all that goes into it. Its library is named after its own checksum, and
the file `latest` holds that name. Both are put in place by renaming, so builds need no lock, and a damaged library is
built again. A builder in the background runs this file, so it needs only the standard library.
"""

import ctypes
import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from samebits.errors import SamebitsError
from samebits.formats.trace.caches import build_caches

# `#include "ops/_core/cpu/kernel.h"` starts from here, if the file is not beside the one that names it.
_PACKAGE = Path(__file__).parents[1]
_INCLUDE = re.compile(rb'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)
_MOST_SECONDS = 600
_RETRY_AFTER_SECONDS = 24 * 3600
# By this file's path, since importing its package would import torch.
_IN_BACKGROUND = "import runpy, sys; sys.path.append(sys.argv[1]); runpy.run_path(sys.argv[2])['_main'](sys.argv[3])"
# In `samebits check` and `record`, which end a run's processes with it and undo what it wrote.
_SANDBOXED = "SAMEBITS_SANDBOX_MARK"

# Entered around our work on the cache. The recorder adds one, so as not to take that work for the script's.
surroundings: list[Callable[[], AbstractContextManager[object]]] = []


class BuildError(SamebitsError):
    """A library can't be built or loaded on this system."""


class Build(NamedTuple):
    """source: the path of a .c or .cpp file, built with $CC or $CXX.
    flags: for the compiler and the linker. They must name the instruction set, so no `-march=native`.
    key: what else the library depends on, such as the release of headers that are included with <>.
    generated: the names and texts of headers that exist only for this build.
    """

    source: str
    flags: tuple[str, ...] = ()
    key: tuple[str, ...] = ()
    generated: tuple[tuple[str, str], ...] = ()


def load(build: Build) -> ctypes.CDLL:
    """The library, built first if the cache lacks it. Calls of its functions release the GIL."""
    with _own_work():
        name = _name(build)
        for cache in _caches():
            # The disk may be full or read-only, or forbid running what is on it.
            with suppress(OSError):
                return ctypes.CDLL(_find(cache / name) or _compile(build, cache / name))
        try:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                return ctypes.CDLL(_compile(build, Path(folder)))
        except OSError as error:
            raise BuildError(f"no library can be stored and loaded ({error}); set XDG_CACHE_HOME") from error


class Background:
    """A build that nobody waits for. One detached process makes it, however many ask, and outlasts them."""

    def __init__(self, build: Build) -> None:
        self._build, self._folder = build, None
        with _own_work(), suppress(BuildError):
            name = _name(build)
            self._folder = next((cache / name for cache in _caches() if os.access(cache, os.W_OK)), None)

    def ready(self) -> str | None:
        """The path of the library, once it is whole. Until then, this costs one failed `open`."""
        with _own_work():
            return None if self._folder is None else _find(self._folder)

    def failure(self) -> str | None:
        """Why there will be no library."""
        if self._folder is None:
            return "there is no compiler, or no cache that can be written"
        with _own_work(), suppress(OSError):
            if time.time() - (note := self._folder / "failed").stat().st_mtime < _RETRY_AFTER_SECONDS:
                return note.read_text(errors="replace")
        return None

    def start(self) -> None:
        """Returns at once, and never raises or prints."""
        if _SANDBOXED in os.environ or not sys.executable or self.ready() or self.failure():
            return
        job = json.dumps([str(self._folder), self._build])
        command = [sys.executable, "-I", "-S", "-c", _IN_BACKGROUND, str(_PACKAGE.parent), __file__, job]
        with _own_work(), suppress(OSError):
            nowhere = subprocess.DEVNULL
            subprocess.run(command, stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True)


def _main(job: str) -> None:
    import fcntl

    # The asking process reaps this one now, and so is left with no child.
    if os.fork():
        os._exit(0)
    os.nice(10)
    place, (source, flags, key, generated) = json.loads(job)
    (folder := Path(place)).mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        # Raises if another builder is at work.
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            _find(folder) or _compile(Build(source, flags, key, generated), folder)
        except BuildError as error:
            (folder / "failed").write_text(str(error))


@contextmanager
def _own_work() -> Iterator[None]:
    with ExitStack() as stack:
        for surround in surroundings:
            stack.enter_context(surround())
        yield


def _caches() -> Iterator[Path]:
    """Best first. We run what is in them, so nobody else may be able to write there."""
    for cache in map(Path, build_caches()):
        try:
            cache.mkdir(0o700, parents=True, exist_ok=True)
            found = cache.lstat()
        except OSError:
            continue
        if found.st_uid == os.geteuid() and not found.st_mode & 0o022 and not cache.is_symlink():
            yield cache


def _compiler(build: Build) -> list[str]:
    variable, usual = ("CC", "cc") if build.source.endswith(".c") else ("CXX", "c++")
    named = os.environ.get(variable, "").strip() or usual
    with suppress(ValueError):
        program, *options = shlex.split(named)
        if os.name == "posix" and (path := shutil.which(program)):
            return [os.path.abspath(path), *options]
    raise BuildError(f"there is no compiler {named!r}; install GCC or Clang, or name one in {variable}")


def _name(build: Build) -> str:
    compiler = _compiler(build)
    program = os.stat(compiler[0])
    system = sys.platform, platform.machine(), platform.libc_ver(), compiler, program.st_size, program.st_mtime
    texts: dict[Path, bytes] = {}
    _read_with_headers(Path(build.source), texts)
    parts = system, [*texts.values()], build.flags, build.key, build.generated
    return f"{Path(build.source).stem}-{_checksum(repr(parts).encode())}"


def _read_with_headers(path: Path, texts: dict[Path, bytes]) -> None:
    texts[path] = path.read_bytes()
    for name in map(os.fsdecode, _INCLUDE.findall(texts[path])):
        header = next((x.resolve() for x in (path.parent / name, _PACKAGE / name) if x.is_file()), None)
        if header is not None and header not in texts:
            _read_with_headers(header, texts)


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _find(folder: Path) -> str | None:
    """None for a damaged library too, since loading one may crash."""
    with suppress(OSError, ValueError):
        library = folder / (folder / "latest").read_text()
        if _checksum(library.read_bytes()) == library.stem:
            return str(library)
    return None


def _compile(build: Build, folder: Path) -> str:
    """Raises OSError where another folder may do better."""
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        for name, text in build.generated:
            Path(scratch, name).write_text(text)
        made, latest = Path(scratch, "library.so"), Path(scratch, "latest")
        paths = "-iquote", scratch, "-iquote", str(_PACKAGE), "-o", str(made)
        _run([*_compiler(build), "-shared", "-fPIC", *paths, build.source, *build.flags], scratch)
        if not made.exists():
            raise BuildError(f"{_compiler(build)[0]} made nothing of {build.source}")
        library = made.replace(folder / f"{_checksum(made.read_bytes())}.so")
        latest.write_text(library.name)
        latest.replace(folder / "latest")
    return str(library)


def _run(command: list[str], scratch: str) -> None:
    environ = os.environ | {"TMPDIR": scratch, "LC_ALL": "C"}
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=environ, timeout=_MOST_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"{command[0]} can't be run ({error})") from error
    said = done.stderr.decode(errors="replace").strip()
    if done.returncode and re.search("No space left|quota exceeded", said):
        raise OSError(said)
    if done.returncode:
        raise BuildError(f"{command[0]} failed with status {done.returncode}: {said[:2000]}")
