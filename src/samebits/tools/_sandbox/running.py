"""The caller's side of the sandbox: chooses how to protect the files, and starts a supervisor for each run."""

import fcntl
import json
import os
import signal
import socket
import stat
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

from samebits.errors import SamebitsError, SettingError
from samebits.launcher import handover
from samebits.tools._sandbox import files, journal, processes, recovery
from samebits.tools._sandbox.bytecode import Bytecode
from samebits.tools._sandbox.messages import Answer, Request

WAY = "SAMEBITS_SANDBOX"
_WAYS = ("overlay", "journal", "python")
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; import samebits.tools._sandbox.supervisor as s; s.main(int(sys.argv[1]))"
)
_UNSEEN = (
    "Only what Python code, torch.save, safetensors, Parquet writers and sqlite3 write {} can be undone on this "
    "system. What other native code and other programs write there will stay."
)


class Finished(NamedTuple):
    # As `Popen.returncode`.
    status: int
    # Each regular file that the run created or changed, and where its bytes now are. None if it deleted the file.
    written: dict[str, Path | None]


class Sandbox:
    """Writes in `folder` and in the `passing` folders reach the real disk. All others are undone after each run.

    With `quiet`, a run that has no log prints to our stderr only.
    """

    def __init__(
        self, folder: str | os.PathLike[str], passing: Sequence[str | os.PathLike[str]] = (), quiet: bool = False
    ) -> None:
        self._quiet = quiet
        self._folder = os.path.realpath(folder)
        self._passing = [self._folder, *map(os.path.realpath, passing)]
        # Removing the overlays' folders takes as long as all the rest, and the next run need not wait for it.
        self._cleaner = ThreadPoolExecutor(1)
        self._mark = os.urandom(8).hex()
        self._overlay = self._seccomp = self._covers_cwd = False
        self._line: socket.socket | None = None
        # Sentences on what can't be protected on this system.
        self.unprotected: list[str] = []

    def __enter__(self) -> Self:
        way = os.environ.get(WAY) or _WAYS[0]
        if way not in _WAYS:
            raise SettingError(f"{WAY} is {way!r}; give one of {', '.join(_WAYS)}, or unset it.")
        recovery.recover()
        for folder in self._passing:
            os.makedirs(folder, exist_ok=True)
        where = "to files"
        # Whether to use overlays and seccomp, best first.
        trials = {"overlay": [(True, True), (False, True), (True, False)], "journal": [(False, True)], "python": []}
        for self._overlay, self._seccomp in trials[way] if sys.platform == "linux" else ():
            answer = self._ask(self._request(None, {}, Path(os.devnull), self._folder, {}))
            if not answer.status and not answer.problems and bool(answer.covered) == self._overlay:
                self._covers_cwd = files.within(os.getcwd(), answer.covered) is not None
                where = f"outside the overlays (in {', '.join(answer.gaps)})" if answer.gaps else ""
                break
        else:
            self._overlay = self._seccomp = False
        if where and not self._seccomp:
            self.unprotected = [_UNSEEN.format(where)]
        self._bytecode = Bytecode(tempfile.mkdtemp(prefix="bytecode-", dir=self._folder))
        return self

    def __exit__(self, *_: object) -> None:
        files.remove_tree(self._bytecode.folder)
        self._cleaner.shutdown()

    @property
    def way(self) -> str:
        return "overlay" if self._overlay else "journal" if self._seccomp else "python"

    def run(
        self,
        argv: Sequence[str],
        environ: Mapping[str, str],
        log: Path | None,
        store: Path,
        on_top_of: Mapping[str, Path | None] = {},
    ) -> Finished:
        """Run a command to its end, and undo what it did to files.

        Args:
            log: The file for its stdout. Its stderr goes beside it, with the suffix .err. None shares our streams.
            store: A new folder for the files that it writes.
            on_top_of: Changes of an earlier run to start from, which are then not listed again.
        """
        store.mkdir(parents=True, exist_ok=True)
        earlier = {path: None if file is None else os.path.abspath(file) for path, file in on_top_of.items()}
        # A run under overlays may have to start again, and piped input can't be read twice.
        if log is None and self._seccomp and _reads_a_stream():
            self._overlay = False
        if not self._seccomp:
            environ = {**environ, "PYTHONPATH": handover.python_path(environ)}
        store = store.resolve()
        while True:
            with self._turn():
                answer = self._ask(self._request(argv, environ, log, str(store), self._bytecode.carried | earlier))
            if answer.problems:
                raise SamebitsError("\n".join(answer.problems))
            if not answer.needs_journal:
                break
            self._overlay = False
            if log is None:
                print("samebits: starting again, since an overlay can't do what the script asks.", file=sys.stderr)
        written = answer.written
        for path, before in earlier.items():
            if path not in written:
                if before is not None and not files.is_file(path):
                    written[path] = None
            elif (after := written[path]) == before or (after and before and files.untouched(after, before)):
                _discard(written.pop(path), store)
        changed = {*written, *earlier}
        for path in [path for path in written if "/__pycache__/" in path]:
            self._bytecode.take(path, written[path], changed)
            _discard(written.pop(path), store)
        return Finished(answer.status, {path: Path(file) if file else None for path, file in sorted(written.items())})

    def send_signal(self, number: int) -> None:
        """Signal the command that is running, if any. For signal handlers."""
        if self._line is not None:
            with suppress(OSError):
                self._line.send(bytes([number]))

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Wait for other runs in this working folder. With no overlay on it, they would see each other's files."""
        # Inside another sandbox, the outer one holds the lock already.
        if (self._overlay and self._covers_cwd) or processes.MARK in os.environ:
            yield
            return
        here = os.stat(".")
        byte = hash((here.st_dev, here.st_ino)) % 2**31
        with open(f"{journal.home(lasting=False)}/turns", "ab") as turns:
            with suppress(OSError):
                try:
                    fcntl.lockf(turns, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
                except (BlockingIOError, PermissionError):
                    print("samebits: waiting for another command's run in this folder to end.", file=sys.stderr)
                    fcntl.lockf(turns, fcntl.LOCK_EX, 1, byte)
            recovery.recover()
            yield

    def _request(
        self,
        argv: Sequence[str] | None,
        environ: Mapping[str, str],
        log: Path | None,
        store: str,
        on_top_of: dict[str, str | None],
    ) -> Request:
        errors = log if log is None or argv is None else log.with_suffix(".err")
        return Request(
            argv=None if argv is None else [*map(os.fspath, argv)],
            environ={**environ, processes.MARK: self._mark},
            logs=None if log is None else (str(log), str(errors)),
            store=store,
            scratch=tempfile.mkdtemp(prefix="overlay-", dir=self._folder),
            passing=self._passing,
            on_top_of=on_top_of,
            overlay=self._overlay,
            seccomp=self._seccomp,
            mark=self._mark,
            group=0 if processes.foreground_group() is None else os.getpgrp(),
        )

    def _ask(self, request: Request) -> Answer:
        line, other_end = socket.socketpair()
        options = ["-I", "-S", "-X", f"utf8={sys.flags.utf8_mode}", *["-B"] * sys.dont_write_bytecode]
        # The working folder may hold a module with the name of one of Python's own.
        paths = [path for path in sys.path if path not in ("", os.getcwd())]
        search = [sysconfig.get_path("stdlib"), str(Path(__file__).parents[3]), *paths]
        with line, line.makefile("rb") as answers:
            with other_end:
                command = [sys.executable, *options, "-c", _START, str(other_end.fileno()), *search]
                supervisor = subprocess.Popen(command, stdout=2 if self._quiet else None, pass_fds=[other_end.fileno()])
            try:
                with suppress(ConnectionError):
                    line.sendall(json.dumps(request).encode() + b"\n")
                    self._line = line
                    if text := answers.readline():
                        return Answer(*json.loads(text))
            except BaseException:
                with processes.handling(signal.SIG_IGN), suppress(OSError, ValueError):
                    line.sendall(b"\0") if self._line else line.shutdown(socket.SHUT_WR)
                    for problem in Answer(*json.loads(answers.readline())).problems:
                        print(f"samebits: {problem}", file=sys.stderr)
                raise
            finally:
                self._line = None
                if supervisor.wait():
                    processes.kill_marked(self._mark)
                    recovery.recover()
                self._cleaner.submit(files.remove_tree, request.scratch)
        problem = f"The process that supervised the run ended with status {supervisor.returncode}."
        return Answer(supervisor.returncode, {}, [problem], [], [], False)


def _reads_a_stream() -> bool:
    with suppress(OSError):
        return not stat.S_ISCHR(os.fstat(0).st_mode)
    return False


def _discard(file: str | None, store: Path) -> None:
    with suppress(OSError):
        if file is not None:
            Path(file).unlink(missing_ok=True)
            for parent in Path(file).parents:
                if parent == store:
                    break
                parent.rmdir()
