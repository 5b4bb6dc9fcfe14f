"""Random changes, told to the journal directly, since a process for each series would allow only a few."""

import ctypes
import errno
import os
import random
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from samebits.tools._sandbox import files, journal, rollback
from samebits.tools._sandbox.messages import Change
from samebits.tools._sandbox.syscalls import resolve
from tests.tools.sandbox.places import snapshot

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and /dev/shm")

NAMES = ["file", "link", "old", "old/a", "old/sub", "old/sub/c", "new", "new/a", "new/sub", "new/c", "new/sub/c"]
ACTIONS = ["write", "write", "remove", "mkdir", "mkdir", "move", "move", "move", "swap", "link", "symlink", "chmod"]


def act(kept, action, name, other):
    def path(name, follow=False):
        return resolve(os.path.abspath(name), follow, os.getpid())

    def swap():
        ctypes.CDLL(None).renameat2(-100, name.encode(), -100, other.encode(), 2)

    is_folder = files.is_folder(name)
    for inside in sorted(os.listdir(name)) if action == "remove" and is_folder else ():
        act(kept, action, f"{name}/{inside}", other)
    change, call = {
        "write": (Change("write", path(name, True)), lambda: Path(name).write_text(os.urandom(4).hex())),
        "remove": (Change("remove", path(name)), lambda: (os.rmdir if is_folder else os.unlink)(name)),
        "mkdir": (Change("create", path(name)), lambda: os.mkdir(name)),
        "move": (Change("move", path(name), path(other)), lambda: os.rename(name, other)),
        "swap": (Change("swap", path(name), path(other)), swap),
        "link": (Change("link", path(name), path(other)), lambda: os.link(name, other, follow_symlinks=False)),
        "symlink": (Change("create", path(other)), lambda: os.symlink(name, other)),
        "chmod": (Change("attributes", path(name, True)), lambda: os.chmod(name, 0o750)),
    }[action]
    kept.before(change)
    with suppress(OSError):
        call()


def contents(work):
    return {path: Path(path).read_text() for path in files.below(str(work))}


@pytest.fixture(params=["same file system", "other file system"])
def series(request, monkeypatch):
    """Yields the working folder, its first state and the journal, after each series of changes."""
    link = os.link

    def link_outside_journal(old, new, **options):
        if "/state/" in new:
            raise OSError(errno.EXDEV, "")
        link(old, new, **options)

    if request.param == "other file system":
        monkeypatch.setattr(os, "link", link_outside_journal)

    def generate():
        for seed in range(int(os.environ.get("SANDBOX_SEEDS", 60))):
            with tempfile.TemporaryDirectory(dir="/dev/shm") as top:
                monkeypatch.setenv("XDG_STATE_HOME", f"{top}/state")
                (work := Path(top, "work")).joinpath("old/sub").mkdir(parents=True)
                monkeypatch.chdir(work)
                for name in ("file", "target", "old/a", "old/sub/c", "../outside.txt"):
                    Path(name).write_text(name)
                    os.utime(name, (1, 1))
                os.symlink("target", "link")
                before, kept, draw = snapshot(work), journal.Journal("mark"), random.Random(seed)
                steps = [(draw.choice(ACTIONS), *draw.sample(NAMES, 2)) for _ in range(draw.choice([10, 30, 80]))]
                for step in [*steps, ("write", "target", "")]:
                    act(kept, *step)
                yield work, before, kept, seed
                kept.close()

    return generate()


def test_every_series_is_listed_and_undone(series):
    for work, before, kept, seed in series:
        after = contents(work)
        written, problems = rollback.finish(kept, f"{work.parent}/store")
        assert not problems and snapshot(work) == before, seed
        listed = contents(work) | {path: file and Path(file).read_text() for path, file in written.items()}
        assert {path: text for path, text in listed.items() if text is not None} == after, seed


def test_a_rollback_that_is_cut_short_can_be_made_again(series, monkeypatch):
    restore = rollback._restore

    def interrupted(*arguments):
        if draw.random() < 0.1:
            raise KeyboardInterrupt
        restore(*arguments)

    for work, before, kept, seed in series:
        draw = random.Random(seed)
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(rollback, "_restore", interrupted)
            rollback.undo(kept.folder)
        assert not rollback.retire(kept.folder, rollback.undo(kept.folder)) and snapshot(work) == before, seed
