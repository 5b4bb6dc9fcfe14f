"""Keeps each file safe before its first change, in a folder that outlives a crash.

The folder's `entries` file lists what each path was. A file is saved under its inode: as a hard link (.link) before it
loses a name, and as a copy (.copy) before its bytes change. Where no link can be made it is copied, and marked (.gone).
An entry is written before a call that may yet fail, so it says what was there, and never what happened.
"""

import fcntl
import json
import os
import stat
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from samebits.formats.documents import locked
from samebits.tools._sandbox import files
from samebits.tools._sandbox.messages import Change

HEARTBEAT_SECONDS = 0.02


class Entry(NamedTuple):
    path: str
    # With the file's type. 0 if there was nothing.
    mode: int = 0
    inode: str = ""
    owner: tuple[int, int] = (0, 0)
    times: tuple[int, int] = (0, 0)
    # Where a symbolic link pointed.
    target: str = ""
    # The name that a folder was about to get.
    moved_to: str = ""
    swapped: bool = False


def inode_of(found: os.stat_result | None) -> str:
    return "" if found is None else f"{found.st_dev}-{found.st_ino}"


def is_inode(found: os.stat_result | None, inode: str) -> bool:
    """A file system's device number may change when the machine or the container starts again."""
    return found is not None and inode.endswith(f"-{found.st_ino}")


def homes() -> list[str]:
    """Where journals may be. The second place is for users with no home folder."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return [os.path.realpath(os.path.join(state, "samebits")), os.path.realpath(f"/tmp/samebits-{os.geteuid()}")]


def is_ours(home: str) -> bool:
    found = files.look(home)
    return found is not None and found.st_uid == os.geteuid() and not found.st_mode & 0o022


def home(lasting: bool = True) -> str:
    for folder in homes() if lasting else reversed(homes()):
        with suppress(OSError):
            os.makedirs(folder, 0o700, exist_ok=True)
            if is_ours(folder) and os.access(folder, os.W_OK):
                return folder
    raise PermissionError(13, f"no journal can be kept in {homes()[0]}; set XDG_STATE_HOME to a writable folder")


def read(folder: str, offset: int = 0) -> Iterator[tuple[Entry, int]]:
    """Each whole entry, and the offset of its end."""
    with suppress(FileNotFoundError), open(f"{folder}/entries", "rb") as file:
        file.seek(offset)
        for line in file:
            try:
                entry = Entry._make(tuple(each) if isinstance(each, list) else each for each in json.loads(line))
            except ValueError:
                # Cut short by a crash, so its change was never let through.
                return
            offset += len(line)
            yield entry, offset


class Journal:
    def __init__(self, mark: str) -> None:
        """`mark` is the value of `processes.MARK` in this run's processes."""
        self.mark = mark
        # Made at the first change.
        self.folder: str | None = None
        # By inode, a descriptor of each hard-linked file. Its bytes must come back even if the run removes this name.
        self.held: dict[str, int] = {}
        # The paths in each folder that need no further entry.
        self._listed: dict[str, set[str]] = {}
        self._inodes: set[str] = set()
        # For each other run: how far its entries have been read, and the first for each path.
        self._others: dict[str, tuple[int, dict[str, Entry]]] = {}

    def is_threatened_by(self, change: Change) -> bool:
        """Whether the change would move or alter the journal itself."""
        if change.action in ("move", "swap") and files.within(self._open(), [change.path]):
            return True
        return self.folder is not None and any(files.within(path, [self.folder]) for path in change[1:] if path)

    def before(self, change: Change) -> None:
        """Save all that it takes to undo the change."""
        action, path, to = change
        found = files.look(path)
        must_be_writable = {"write": path, "remove": os.path.dirname(path), "move": os.path.dirname(path)}.get(action)
        if found is not None and must_be_writable is not None and not os.access(must_be_writable, os.W_OK):
            # The kernel will refuse it.
            return
        if to is None:
            may_succeed = action in ("write", "create") if found is None else action != "create"
            if may_succeed and (action != "write" or found is None or stat.S_ISREG(found.st_mode)):
                self._keep(path, name=action == "remove", contents=action == "write")
        elif action == "link":
            if found is not None:
                self._keep(path)
            self._keep(to)
        elif found is not None and path != to:
            if not stat.S_ISDIR(found.st_mode):
                self._keep(path, name=True)
            if not (action == "swap" and files.is_folder(to)):
                self._keep(to, name=True)
            for old, new in [(path, to), (to, path)][: 1 + (action == "swap")]:
                if files.is_folder(old):
                    inode = inode_of(files.look(old))
                    self._add(Entry(old, stat.S_IFDIR, inode, moved_to=new, swapped=action == "swap"), durable=True)
                    for each in [each for each in self._listed if files.within(each, (old, new))]:
                        del self._listed[each]
                    for each in (old, new):
                        self._listed.get(os.path.dirname(each), set()).discard(each)

    def close(self) -> None:
        for descriptor in [*self.held.values(), *([] if self.folder is None else [self._file])]:
            os.close(descriptor)

    def _keep(self, path: str, name: bool = False, contents: bool = False) -> None:
        """`name` says that the file is about to lose this name, and `contents` that its bytes may change."""
        if not files.is_folder(os.path.dirname(path)):
            # Unless another process makes the folder just now, the call fails, and a later one needs its own entry.
            self._add(Entry(path), durable=False)
            return
        folder, listed = self._open(), self._listed.setdefault(os.path.dirname(path), set())
        with locked(os.path.dirname(folder)):
            found = files.look(path)
            is_folder = found is not None and stat.S_ISDIR(found.st_mode)
            # Folders are listed each time, so that undoing in reverse finds every file's folder in place.
            if path not in listed or is_folder or (found is None and not name and not contents):
                entry = (None if path in listed or is_folder else self._from_other_run(path)) or _entry(path, found)
                self._add(entry, durable=stat.S_ISREG(entry.mode))
                if stat.S_ISREG(entry.mode):
                    self._inodes.add(entry.inode)
            (listed.discard if is_folder else listed.add)(path)
            if is_folder and name:
                self._listed.pop(path, None)
            if found is None or not stat.S_ISREG(found.st_mode) or (inode := inode_of(found)) not in self._inodes:
                return
            saved = f"{folder}/{inode}"
            unlinked = False
            if name and not os.path.exists(f"{saved}.link"):
                try:
                    os.link(path, f"{saved}.link")
                except OSError:
                    unlinked = True
            if contents or unlinked:
                self._share_saved(inode)
                if not os.path.exists(f"{saved}.copy"):
                    files.copy(path, f"{saved}.part", durable=True)
                    os.rename(f"{saved}.part", f"{saved}.copy")
                    _sync(folder)
                if contents and found.st_nlink > 1 and inode not in self.held:
                    self.held[inode] = os.open(path, os.O_RDONLY)
            if unlinked:
                os.close(os.open(f"{saved}.gone", os.O_CREAT, 0o600))

    def _share_saved(self, inode: str) -> None:
        """Link what other runs have saved of a file into this journal, since the file itself may hold their changes."""
        home, own = os.path.split(self._open())
        for name in self._others:
            for saved in (f"{inode}.{suffix}" for suffix in ("link", "copy", "gone")):
                if os.path.exists(f"{home}/{name}/{saved}") and not os.path.exists(f"{home}/{own}/{saved}"):
                    files.link_or_copy(f"{home}/{name}/{saved}", f"{home}/{own}/{saved}")

    def _from_other_run(self, path: str) -> Entry | None:
        """The entry of a run that is under way and changed this path first. Only that says how the user had it."""
        home, own = os.path.split(self._open())
        names = [name for name in os.listdir(home) if name.startswith("run-") and name != own]
        self._others = {name: self._others.get(name, (0, {})) for name in names}
        for name, (offset, first) in self._others.items():
            for entry, end in read(f"{home}/{name}", offset):
                first.setdefault(entry.path, entry)
                self._others[name] = end, first
            if path in first:
                self._share_saved(first[path].inode)
                return None if first[path].moved_to else first[path]
        return None

    def _open(self) -> str:
        if self.folder is None:
            with locked(parent := home()):
                folder = tempfile.mkdtemp(prefix="run-", dir=parent)
                self._file = os.open(f"{folder}/entries", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
                # Held until this process ends, which tells a run in progress from one that crashed.
                with suppress(OSError):
                    fcntl.flock(self._file, fcntl.LOCK_EX)
                with open(f"{folder}/run.json", "w") as file:
                    json.dump({"host": os.uname().nodename, "mark": self.mark}, file)
            self.folder = folder
            threading.Thread(target=_heartbeat, args=(f"{folder}/run.json",), daemon=True).start()
        return self.folder

    def _add(self, entry: Entry, durable: bool) -> None:
        self._open()
        line = json.dumps(entry).encode() + b"\n"
        while line:
            line = line[os.write(self._file, line) :]
        if durable:
            os.fsync(self._file)


def _entry(path: str, found: os.stat_result | None) -> Entry:
    if found is None:
        return Entry(path)
    target = os.readlink(path) if stat.S_ISLNK(found.st_mode) else ""
    times = found.st_atime_ns, found.st_mtime_ns
    return Entry(path, found.st_mode, inode_of(found), (found.st_uid, found.st_gid), times, target)


def _sync(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):
        os.fsync(descriptor)
    os.close(descriptor)


def _heartbeat(path: str) -> None:
    """After a crash, this file's time tells the run's changes from the user's later ones."""
    with suppress(FileNotFoundError):
        while True:
            os.utime(path)
            time.sleep(HEARTBEAT_SECONDS)
