"""Runs a command to its end, and leaves none of its processes behind, even when interrupted."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from samebits.errors import SettingError
from samebits.mode.launch import handover

# In the environment of every process of a run, by which orphans are found.
MARK = "SAMEBITS_SANDBOX_MARK"
GRACE_SECONDS = 3
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hasattr(signal, "SIGHUP") else []))


def run(argv: Sequence[str], environ: Mapping[str, str], log: Path) -> int:
    """The command's exit status. All that it prints goes to `log`."""
    began = time.time()
    with log.open("wb") as output:
        try:
            child = subprocess.Popen(
                argv, env=environ, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            raise SettingError(f"Can't start {argv[0]!r}: {error.strerror}.") from None
    try:
        return child.wait()
    finally:
        with handling(signal.SIG_IGN):
            _end(child, environ[handover.RECORD], began)


def _end(child: "subprocess.Popen[bytes]", mark: str, began: float) -> None:
    for ending in (signal.SIGTERM, signal.SIGKILL):
        family = _family(child, mark, began)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, ending)
        for process in family:
            with suppress(psutil.Error):
                process.send_signal(ending)
        deadline = time.monotonic() + GRACE_SECONDS
        while any(map(_alive, family)) and time.monotonic() < deadline:
            time.sleep(0.02)
    child.wait()


def _family(child: "subprocess.Popen[bytes]", mark: str, began: float) -> list[psutil.Process]:
    """torchrun's ranks have sessions of their own, and orphans have no parent to be found by."""
    family = []
    with suppress(psutil.Error):
        if child.returncode is None:
            family = [parent := psutil.Process(child.pid), *parent.children(recursive=True)]
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            # Start times are counted from a boot time in whole seconds.
            if process.create_time() > began - 2 and process.environ().get(handover.RECORD) == mark:
                family.append(process)
    return family


def _alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


@contextmanager
def handling(handler: "signal._HANDLER") -> Iterator[None]:
    # One that is ignored, as under nohup, stays so.
    before = {
        each: signal.signal(each, handler) for each in _ENDING_SIGNALS if signal.getsignal(each) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for each, old in before.items():
            signal.signal(each, old)


@contextmanager
def interruptible() -> Iterator[None]:
    """Treat a request to end as Ctrl-C, so that the script's processes are ended first."""
    with handling(signal.default_int_handler):
        yield


def family(mark: str | None) -> list[psutil.Process]:
    """The living descendants of this process, and the processes that carry the mark."""
    found = {*psutil.Process().children(recursive=True), *(() if mark is None else _marked(mark))}
    return [process for process in found if _alive(process)]


def send(processes: Sequence[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _marked(mark: str) -> Iterator[psutil.Process]:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(MARK) == mark:
                yield process


def kill_marked(mark: str) -> set[str]:
    """End what is left of a run that has lost its supervisor. Returns the files that it still had open."""
    opened: set[str] = set()
    deadline = time.monotonic() + GRACE_SECONDS
    while (left := [*filter(_alive, _marked(mark))]) and time.monotonic() < deadline:
        for process in left:
            with suppress(psutil.Error):
                opened |= {file.path for file in process.open_files()}
        send(left, signal.SIGKILL)
        time.sleep(0.01)
    return opened


def foreground_group() -> int | None:
    """The process group that the terminal's keys signal. None without a terminal."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno())
    return None
