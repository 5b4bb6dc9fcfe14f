"""Starts recorded runs as forks of a process that has imported torch, which takes ten times as long as a run.

A hash seed or a thread count can only be set at the start, so there is one such process for each environment. Unlike
in a fresh process, the hooks come after torch's import, and all runs of one environment have the same addresses.
"""

import atexit
import functools
import importlib
import io
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

# Importing torch depends on none of these.
_READ_LATER = ("SAMEBITS_", "PYTHONPATH", "PYTEST_", "TMPDIR")
# Nor on what the launcher sets for libraries on a GPU.
_READ_LATER += ("CUBLAS_", "NCCL_", "NVTE_", "FLASH_ATTENTION_")
# What each run would import. None of them places a hook as it is imported.
_PRELOADED = (
    *("samebits.distributed.launched", "samebits.mode.data", "numpy.random"),
    *("samebits.mode.stack", "samebits.launcher.start", "samebits.formats.results.formats"),
    *(f"samebits.tools.record.{name}" for name in ("start", "recording", "watch.training", "watch.kernels")),
)


class Forks(ExitStack):
    def __init__(self, *modules):
        """`modules` are other slow imports that the runs will make."""
        super().__init__()
        self._servers, self._modules = {}, modules

    def check(self, *words, **variables):
        """The result of `samebits check` in the working folder."""
        from click.testing import CliRunner

        from samebits.cli import main

        # Runs still get different hash seeds, but every check the same few. The first is also the launcher's.
        with (
            mock.patch("samebits.tools._sandbox.running.Sandbox", self._sandbox),
            mock.patch("samebits.tools.check.checking._new_hash_seed", itertools.count().__next__),
        ):
            variables = {"PYTHONHASHSEED": None} | variables
            return CliRunner().invoke(main, ["check", *map(str, words)], env=variables, catch_exceptions=False)

    def _sandbox(self, _):
        """Replaces `Sandbox`, which can't hold a fork of an older process. It guards the working folder alone."""
        return nullcontext(SimpleNamespace(unprotected=[], run=self._undone))

    def _undone(self, argv, environ, log, store, on_top_of):
        before, folders = _files(), set(Path.cwd().rglob("*/"))
        _lay(before | {Path(path): file and file.read_bytes() for path, file in on_top_of.items()})
        start = _files()
        status = self.run(argv, environ, log)
        end = _files()
        _lay(dict.fromkeys(end) | before)
        for folder in sorted(set(Path.cwd().rglob("*/")) - folders, reverse=True):
            folder.rmdir()
        changed = {str(path): store / path.relative_to("/") for path in end if end[path] != start.get(path)}
        _lay({stored: end[Path(path)] for path, stored in changed.items()})
        return SimpleNamespace(status=status, written=changed | dict.fromkeys(map(str, start.keys() - end.keys())))

    def run(self, argv, environ, log):
        assert argv[0] == sys.executable
        at_start = {name: value for name, value in environ.items() if not name.startswith(_READ_LATER)}
        key = frozenset(at_start.items())
        if key not in self._servers:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            command = [argv[0], __file__, Path(find_spec("samebits").origin).parents[1], *self._modules]
            self._servers[key] = self.enter_context(subprocess.Popen(command, env=at_start, **pipes))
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


def _files():
    return {path: path.read_bytes() for path in Path.cwd().rglob("*") if path.is_file()}


def _lay(files):
    for path, data in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True) if data is None else path.write_bytes(data)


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
    with open(os.devnull) as nothing, open(log, "w") as output, open(Path(log).with_suffix(".err"), "w") as errors:
        for number, file in enumerate((nothing, output, errors)):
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


def _do_once_for_all_runs():
    """What each run would find out in the same way, and would take longer over than over its script."""
    from samebits._patching import Patcher
    from samebits.mode import machine
    from samebits.ops._core import registry
    from samebits.tools.record import places, source

    machine.packages = functools.cache(machine.packages)
    machine.packages()
    registry.overrides()
    for script in Path(__file__).parent.glob("scripts/*.py"):
        source.marks(str(script))

    loaded = [vars(module) for module in list(sys.modules.values()) if isinstance(module, ModuleType)]
    is_users = places.is_users
    others = {file for names in loaded if not is_users(file := str(names.get("__file__")))}
    places.is_users = lambda file: file not in others and is_users(file)

    # Looking through a module's names makes a fork copy the memory of all that they stand for.
    rebind, patched = Patcher.rebind, (io, os, time)
    functions = {id(value) for module in patched for value in vars(module).values() if callable(value)}
    clear = {names.get("__name__") for names in loaded if functions.isdisjoint(map(id, names.values()))}

    def rebind_where_bound(self, module, names, where=bool):
        skipped = clear if module in patched else ()
        rebind(self, module, names, lambda each: each.get("__name__") not in skipped and where(each))

    Patcher.rebind = rebind_where_bound


if __name__ == "__main__":
    import gc

    sys.path[0] = sys.argv[1]
    for name in (*_PRELOADED, *sys.argv[2:]):
        importlib.import_module(name)
    _do_once_for_all_runs()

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
