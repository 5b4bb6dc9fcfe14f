"""Finds and ends the processes of a run, and takes over the signals that would end this one."""

import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

import psutil

# In the environment of every process of a run, by which orphans are found.
MARK = "SAMEBITS_SANDBOX_MARK"
GRACE_SECONDS = 3
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


@contextmanager
def handling(handler: "signal._HANDLER") -> Iterator[None]:
    # One that is ignored, as under nohup, stays so.
    numbers = [each for each in _ENDING_SIGNALS if signal.getsignal(each) != signal.SIG_IGN]
    before = {each: signal.signal(each, handler) for each in numbers}
    try:
        yield
    finally:
        for each, old in before.items():
            signal.signal(each, old)


def interruptible() -> AbstractContextManager[None]:
    """Treat a request to end as Ctrl-C, so that the script's processes are ended first."""
    return handling(signal.default_int_handler)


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
