"""A working folder to damage, and ways to look at it."""

import os
import stat
import subprocess
import sys
import time
from pathlib import Path

import psutil

WAYS = ("overlay", "journal", "python")
CALLER = """
import os, pathlib, sys
from samebits.tools._sandbox.running import Sandbox
folder = pathlib.Path(sys.argv[1])
with Sandbox(folder) as sandbox:
    done = sandbox.run(["sh", "-c", sys.argv[2]], os.environ, folder / "log.out", folder / str(os.getpid()))
    print(sandbox.way, done.status, *map(os.path.relpath, done.written))
"""


def python(code):
    return [sys.executable, "-c", code]


def caller(way, script, cwd=None):
    command = [*python(CALLER), Path.cwd().parent / "folder", script]
    environ = os.environ | {"SAMEBITS_SANDBOX": way}
    return subprocess.Popen(command, env=environ, cwd=cwd, stderr=subprocess.PIPE, text=True, start_new_session=True)


def snapshot(work):
    paths = [Path(parent, name) for parent, folders, names in os.walk(work) for name in folders + names]
    return {str(path.relative_to(work.parent)): _state(path) for path in [*paths, work.parent / "outside.txt"]}


def _state(path):
    found = path.lstat()
    if stat.S_ISREG(found.st_mode):
        return found.st_mode, found.st_mtime_ns, found.st_nlink, path.read_bytes()
    return found.st_mode, path.is_symlink() and os.readlink(path)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def alive(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
