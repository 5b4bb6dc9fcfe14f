"""A child process to run workloads in, so that a crash or a broken CUDA context costs one row and not the run."""

import multiprocessing
import os
import signal
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pkgutil import resolve_name
from typing import Any

from samebits.errors import SamebitsError


class Worker:
    """Starts on the first call, and again on the first call after it has died or been stopped."""

    def __init__(self) -> None:
        self._child: tuple[BaseProcess, Connection] | None = None

    def call(self, function: str, *args: object) -> Any:
        """Calls "module:function" in the child. By name, so that this process need not import it."""
        if self._child is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            self._child = context.Process(target=_serve, args=(theirs,)), ours
            self._child[0].start()
            theirs.close()
        process, pipe = self._child
        try:
            pipe.send((function, args))
            value, error = pipe.recv()
        except (EOFError, OSError):
            self.stop()
            raise SamebitsError(f"the worker process died with status {process.exitcode}") from None
        except KeyboardInterrupt:
            process.kill()
            raise
        if error is not None:
            raise SamebitsError(error)
        return value

    def stop(self) -> None:
        if self._child is not None:
            (process, pipe), self._child = self._child, None
            pipe.close()
            process.join(timeout=10)
            process.kill()
            process.join()


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    os.dup2(2, 1)  # What libraries print must stay out of the table and the JSON.
    reply: tuple[object, str | None]
    with suppress(EOFError, OSError):
        while True:
            function, args = pipe.recv()
            try:
                reply = resolve_name(function)(*args), None
            except Exception as error:
                reply = None, str(error) if isinstance(error, SamebitsError) else f"{type(error).__name__}: {error}"
            pipe.send(reply)
