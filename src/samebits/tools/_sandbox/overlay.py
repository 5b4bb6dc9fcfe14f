"""Overlay mounts that only the run sees. What it writes lands in their upper folders, and the real files stay."""

import os
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from samebits.tools._sandbox import files, linux, mounts
from samebits.tools._sandbox.files import look, within
from samebits.tools._sandbox.messages import Change


def map_ids(pid: int) -> None:
    """Keep the ids in a new user namespace. Root may map them all, and a user only their own."""
    for table, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        try:
            with open(f"/proc/self/{table}") as ours:
                ranges = "".join(f"{first} {first} {count}\n" for first, _, count in map(str.split, ours))
            Path(f"/proc/{pid}/{table}").write_text(ranges)
        except PermissionError:
            Path(f"/proc/{pid}/setgroups").write_text("deny")
            Path(f"/proc/{pid}/{table}").write_text(f"{own} {own} 1")


class Overlays:
    def __init__(self, scratch: str, passing: Sequence[str], wanted: bool) -> None:
        needed = [os.path.realpath(path) for path in (os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir())]
        self.layout = mounts.layout(needed) if wanted else mounts.Layout({}, [], [])
        self.scratch, self.passing = scratch, passing
        self.mounted: list[str] = []
        self._memory = os.path.join(scratch, "memory")
        self._own_ids_only = False

    def _layer(self, folder: str) -> str:
        index = list(self.layout.folders).index(folder)
        return os.path.join(self._memory if self.layout.folders[folder] else self.scratch, str(index))

    def mount(self, ask_for_ids: Callable[[], object]) -> None:
        """Called in the process that will become the command."""
        cwd = os.getcwd()
        folders = [folder for folder in self.layout.folders if not within(folder, self.passing)]
        modes = {folder: _mode_for_us(folder) for folder in folders}
        try:
            # Without a user namespace if we may, since root would lose its privileges in one.
            linux.unshare(linux.CLONE_NEWNS)
        except PermissionError:
            linux.unshare(linux.CLONE_NEWNS | linux.CLONE_NEWUSER)
            ask_for_ids()
        # Or the mounts that follow would show outside.
        linux.mount("", "/", flags=linux.MS_REC | linux.MS_SLAVE)
        os.mkdir(self._memory)
        linux.mount("tmpfs", self._memory, "tmpfs")
        # Descriptors still lead to the real files once the overlays hide them.
        real = {}
        for path in [*self.passing, *mounts.sockets()]:
            with suppress(OSError):
                if within(path, folders):
                    real[path] = os.open(path, os.O_PATH)
        os.chdir(self.scratch)
        for folder in folders:
            with suppress(OSError):
                layer = os.path.relpath(self._layer(folder), self.scratch)
                os.makedirs(f"{layer}/work")
                os.mkdir(f"{layer}/upper")
                os.chmod(f"{layer}/upper", modes[folder])
                lower = os.open(folder, os.O_PATH)
                # Without "volatile", unmounting waits until the whole disk is synced.
                options = f"lowerdir=/proc/self/fd/{lower},upperdir={layer}/upper,workdir={layer}/work"
                linux.mount("overlay", folder, "overlay", options=f"{options},userxattr,volatile")
                self.mounted.append(folder)
        for path, descriptor in sorted(real.items()):
            try:
                linux.mount(f"/proc/self/fd/{descriptor}", path, flags=linux.MS_BIND | linux.MS_REC)
            except OSError:
                # A server may have gone meanwhile.
                if path in self.passing:
                    raise
        os.chdir(cwd)

    def attach(self, pid: int, mounted: list[str]) -> None:
        """Called in the supervisor, which stays outside the namespace."""
        self.mounted = mounted
        if mounted:
            # A descriptor keeps the tmpfs readable after the namespace has gone.
            self._memory = f"/proc/self/fd/{os.open(f'/proc/{pid}/root{self._memory}', os.O_PATH)}"
            with open(f"/proc/{pid}/uid_map") as ranges:
                self._own_ids_only = ranges.read().split()[2:] == ["1"]

    def covering(self, path: str) -> str | None:
        return None if within(path, self.passing) else within(path, self.mounted)

    def differs(self, change: Change) -> bool:
        """Whether the change would fail, or have another effect, because of the overlays."""
        action, path, to = change
        if not self.mounted:
            return False
        if to is not None:
            sides = {within(each, [*self.passing, *self.mounted]) for each in (path, to)}
            if len(sides) > 1 and len({within(each, self.layout.mount_points) for each in (path, to)}) == 1:
                return True
        for name in (path,) if to is None else (path, to):
            if (folder := self.covering(name)) is None:
                continue
            found = look(name)
            if action == "create" and found is not None:
                continue
            if self._own_ids_only and _has_other_owner(name, folder, action != "remove"):
                return True
            if found is None:
                continue
            if stat.S_ISDIR(found.st_mode):
                if action in ("move", "swap") or (action == "remove" and name == folder):
                    return True
            elif action == "remove":
                continue
            # An overlay writes to a copy, which the file's other hard links, or a pipe's reader, would not see.
            elif action == "link" or (action == "write" and (found.st_nlink > 1 or not stat.S_ISREG(found.st_mode))):
                return True
        return False

    def written(self, store: str) -> Iterator[tuple[str, str | None]]:
        """Each changed file, and where in `store` its new bytes are put. None for one that was removed."""
        for folder in self.mounted:
            yield from _written(f"{self._layer(folder)}/upper", folder, store, hidden=False)


def _mode_for_us(folder: str) -> int:
    """The top folder of an overlay is ours, and must allow only what the real one does."""
    rights = ((os.R_OK, stat.S_IRUSR), (os.W_OK, stat.S_IWUSR), (os.X_OK, stat.S_IXUSR))
    found = look(folder)
    others = 0 if found is None else stat.S_IMODE(found.st_mode) & ~stat.S_IRWXU
    return others | sum(bit for right, bit in rights if os.access(folder, right))


def _has_other_owner(path: str, top: str, itself: bool) -> bool:
    """The kernel can't copy a file or its folders up if the namespace lacks their owner or group."""
    nearest = True
    path = path if itself else os.path.dirname(path)
    while len(path) > len(top):
        if (found := look(path)) is not None:
            if nearest and not os.access(path, os.W_OK) and found.st_uid != os.geteuid():
                # It fails without the overlay too.
                return False
            if (found.st_uid, found.st_gid) != (os.geteuid(), os.getegid()):
                return True
            nearest = False
        path = os.path.dirname(path)
    return False


def _written(upper: str, real: str, store: str, hidden: bool) -> Iterator[tuple[str, str | None]]:
    """`hidden` says that the folder was removed and made anew, so that nothing real shows through it."""
    os.chmod(upper, 0o700)
    with suppress(OSError):
        hidden = hidden or os.getxattr(upper, "user.overlay.opaque") == b"y"
    entries = {entry.name: entry for entry in os.scandir(upper)}
    gone = os.listdir(real) if hidden and files.is_folder(real) else []
    for name in sorted({*entries, *gone}):
        path, entry = os.path.join(real, name), entries.get(name)
        if entry is not None and entry.is_file(follow_symlinks=False):
            if not (files.is_file(path) and files.untouched(entry.path, path)):
                files.link_or_copy(entry.path, store + path)
                yield path, store + path
        elif files.is_file(path):
            yield path, None
        if entry is not None and entry.is_dir(follow_symlinks=False):
            yield from _written(entry.path, path, store, hidden)
        else:
            yield from ((each, None) for each in files.below(path))
