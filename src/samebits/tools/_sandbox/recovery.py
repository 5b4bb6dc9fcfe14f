"""Undoes the runs whose supervisor died before it could, as when the whole machine or container went down."""

import fcntl
import json
import os
import stat
import sys
import time

from samebits.formats.documents import locked
from samebits.tools._sandbox import files, journal, processes, rollback

# How long after the last heartbeat a change still counts as the run's.
_SLACK_SECONDS = 5 * journal.HEARTBEAT_SECONDS
# Locks may not reach another host that shares the home folder. Its run counts as dead after this long a silence.
_SILENT_SECONDS = 300


def recover() -> None:
    if processes.MARK in os.environ:
        # From inside a sandbox, neither the real files nor their locks can be seen.
        return
    for home in filter(journal.is_ours, journal.homes()):
        for folder in (os.path.join(home, name) for name in os.listdir(home) if name.startswith("run-")):
            try:
                with locked(home):
                    lines = _recover(folder)
            except OSError as error:
                lines = [f"Can't undo an interrupted run, whose journal is {folder}: {error}."]
            for line in lines:
                print(f"samebits: {line}", file=sys.stderr)


def _recover(folder: str) -> list[str]:
    try:
        with open(f"{folder}/run.json") as file:
            run, last_beat = json.load(file), os.fstat(file.fileno()).st_mtime
        with open(f"{folder}/entries", "r+b") as entries:
            try:
                fcntl.flock(entries, fcntl.LOCK_EX | fcntl.LOCK_NB)
                surely_dead = run["host"] == os.uname().nodename
            except BlockingIOError:
                return []
            except OSError:
                surely_dead = False
    except (FileNotFoundError, ValueError):
        # Just finished, or never begun.
        return []
    if not surely_dead and time.time() - last_beat < _SILENT_SECONDS:
        return []
    time.sleep(max(min(last_beat - time.time(), 0) + _SLACK_SECONDS, 0))
    if os.stat(f"{folder}/run.json").st_mtime != last_beat:
        return []
    still_writing = processes.kill_marked(run["mark"])
    paths = {entry.path for entry, _ in journal.read(folder)}
    later = {path for path in paths - still_writing if _changed_after(path, last_beat + _SLACK_SECONDS)}
    aside = f"{rollback.kept_folder(folder)}/after"

    def set_aside(path: str) -> None:
        # The times suggest that the run wrote these bytes, but it may have been the user.
        if files.is_file(path):
            os.makedirs(os.path.dirname(aside + path), exist_ok=True)
            files.copy(path, aside + path)

    left = rollback.retire(folder, rollback.undo(folder, leave=later, set_aside=set_aside))
    where = f" What it wrote is in {aside}." if os.path.isdir(aside) else ""
    return [f"A run was interrupted before its changes to files were undone. They are undone now.{where}", *left]


def _changed_after(path: str, moment: float) -> bool:
    found = files.look(path)
    return found is not None and not stat.S_ISDIR(found.st_mode) and found.st_ctime > moment
