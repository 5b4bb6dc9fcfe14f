"""Starts a check's runs as forks of a process that has imported torch, which takes ten times as long as a run.

A hash seed or a thread count can only be set at the start, so there is one such process for each environment. Unlike
in a fresh process, the hooks come after torch's import, and all runs of one environment have the same addresses.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

# Importing torch depends on none of these.
_READ_LATER = ("SAMEBITS_", "PYTHONPATH", "PYTEST_", "TMPDIR")
_SOURCE = str(Path(__file__).parents[2] / "src")


class Forks(ExitStack):
    def __init__(self):
        super().__init__()
        self._servers = {}

    def run(self, argv, environ, log):
        """Stands in for `samebits.sandbox.processes.run`."""
        assert argv[0] == sys.executable
        at_start = {name: value for name, value in environ.items() if not name.startswith(_READ_LATER)}
        key = frozenset(at_start.items())
        if key not in self._servers:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._servers[key] = self.enter_context(subprocess.Popen([argv[0], __file__], env=at_start, **pipes))
        # One that is interrupted is not used again, since its answer would pass for the next run's.
        server = self._servers.pop(key)
        print(json.dumps([argv[1:], environ, os.getcwd(), str(log)]), file=server.stdin, flush=True)
        child = int(server.stdout.readline())
        try:
            status = int(server.stdout.readline())
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)
        self._servers[key] = server
        return status


def _serve():
    """Returns only in a fork, with what that is to run."""
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def _become(argv, environ, folder, log):
    os.setsid()
    os.chdir(folder)
    with open(os.devnull) as nothing, open(log, "w") as output:
        for number, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), number)
    os.environ.update(environ)
    tempfile.tempdir = None
    sys.argv = argv
    sys.path[:1] = [os.path.dirname(argv[0]), *environ["PYTHONPATH"].split(os.pathsep)]
    sys.modules.pop("sitecustomize", None)
    __import__("sitecustomize")
    sys.modules["__main__"] = main = type(sys)("__main__")
    main.__file__ = argv[0]
    # As Python does. The recorder waits for it to rewrite the script.
    sys.audit("cpython.run_file", argv[0])
    with open(argv[0], "rb") as script:
        code = compile(script.read(), argv[0], "exec")
    exec(code, vars(main))


if __name__ == "__main__":
    import gc

    sys.path[0] = _SOURCE
    import samebits.ops  # noqa: F401

    # Or each fork's first collection copies all that was imported.
    gc.freeze()
    request, statuses, leave = _serve(), [], os._exit
    # So does tearing the modules down. The run's own exit handlers come before this one.
    atexit.register(lambda: statuses == [0] and (sys.stdout.flush(), leave(0)))
    try:
        _become(*request)
        statuses.append(0)
    except SystemExit as end:
        statuses.append(end.code)
        raise
