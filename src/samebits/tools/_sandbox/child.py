"""The supervisor's fork, which enters the overlays and the filter and becomes the command."""

import json
import os
import signal
import socket
import sys
from typing import NoReturn

from samebits.tools._sandbox import linux, seccomp
from samebits.tools._sandbox.messages import Request
from samebits.tools._sandbox.overlay import Overlays

MOST_BYTES = 1 << 17


def become(request: Request, overlays: Overlays, line: socket.socket) -> NoReturn:
    def ask(what: str, value: object = None, descriptors: tuple[int, ...] = ()) -> None:
        socket.send_fds(line, [json.dumps([what, value]).encode() + b"\n"], descriptors)
        if not line.recv(1):
            os._exit(1)

    try:
        _take_streams(request)
        if request.overlay:
            overlays.mount(lambda: ask("ids"))
        if sys.platform == "linux":
            linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
        ask("ready", overlays.mounted, (seccomp.install(),) if request.seccomp else ())
        if request.argv is None:
            # Shows that the supervisor can read a call and let it go on.
            os.close(os.open(os.devnull, os.O_WRONLY))
            os._exit(0)
        # Python ignores these, and a program that isn't Python would inherit that.
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored, signal.SIG_DFL)
        os.execvpe(request.argv[0], request.argv, request.environ)
    except OSError as error:
        line.sendall(json.dumps(["error", error.strerror]).encode() + b"\n")
    finally:
        os._exit(127)


def _take_streams(request: Request) -> None:
    if request.logs is None:
        os.setpgid(0, request.group)
        return
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, log in enumerate(request.logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666), number)
